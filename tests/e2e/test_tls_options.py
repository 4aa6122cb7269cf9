"""Each of memcached's `ssl_*` options does what it says, against OpenSSL as the client."""

import ssl

import pytest

from harness import HOST, Certificates, Wire, free_port, run_larder


def served(larder, context):
    try:
        with larder.connect(context) as wire:
            return wire.ask("mn") == b"MN"
    except (OSError, EOFError):
        return False


@pytest.mark.parametrize(("mode", "expected"), [(0, "yyy"), (1, "yyn"), (2, "nyn"), (3, "nyn")])
def test_verify_mode_decides_on_no_certificate_a_good_one_and_a_strangers(
    start_larder, certificates, tmp_path, mode, expected
):
    larder = start_larder(*certificates.flags, "-o", f"ssl_verify_mode={mode},ssl_ca_cert={certificates.ca}")
    other, stranger = Certificates(tmp_path), certificates.context()
    stranger.load_cert_chain(other.client_cert, other.client_key)
    clients = [certificates.context(), certificates.context(client_certificate=True), stranger]
    assert "".join("y" if served(larder, client) else "n" for client in clients) == expected


def test_versions_and_ciphers_can_be_narrowed(start_larder, certificates):
    def tls12(ciphers):
        context = certificates.context()
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(ciphers)
        return context

    larder = start_larder(*certificates.flags, "-o", "ssl_ciphers=HIGH:!aNULL:!AES128")
    assert served(larder, tls12("AES256")) and not served(larder, tls12("AES128"))
    larder = start_larder(*certificates.flags, "-o", "ssl_min_version=3")
    assert served(larder, certificates.context()) and not served(larder, tls12("AES256"))


@pytest.mark.parametrize("cache", [False, True])
def test_sessions_resume_only_with_the_session_cache(start_larder, certificates, cache):
    larder = start_larder(*certificates.flags, *["-o", "ssl_session_cache"] * cache)
    context = certificates.context()
    first = larder.connect(context)
    assert first.ask("mn") == b"MN"
    plain = larder.connect()
    with context.wrap_socket(
        plain.socket, server_hostname="localhost", session=first.socket.session
    ) as again:
        assert again.session_reused == cache


def test_the_key_may_be_in_the_chain_or_in_der(start_larder, certificates, tmp_path):
    both, der = tmp_path / "both.pem", tmp_path / "key.der"
    key = certificates.server_key.read_text()
    both.write_text(key + certificates.server_cert.read_text())
    assert served(start_larder("-Z", "-o", f"ssl_chain_cert={both}"), certificates.context())
    body = "".join(key.strip().splitlines()[1:-1])
    der.write_bytes(ssl.PEM_cert_to_DER_cert(f"{ssl.PEM_HEADER}\n{body}\n{ssl.PEM_FOOTER}"))
    larder = start_larder(*certificates.flags, "-o", f"ssl_key={der},ssl_keyformat=DER")
    assert served(larder, certificates.context())


def test_a_notls_listener_serves_beside_tls(start_larder, certificates):
    plain = free_port()
    larder = start_larder(*certificates.flags, "-l", f"notls:{HOST}:{plain},{HOST}")
    assert larder.connect(certificates.context()).set("k", "v") == b"STORED"
    assert Wire((HOST, plain)).get("k") == b"v"
    assert not served(larder, None)


def test_unusable_files_stop_the_start(certificates):
    for option, cause in [
        (f"ssl_key={certificates.client_key}", "cannot use the certificate"),
        (f"ssl_key={certificates.ca}", "no unencrypted PEM private key"),
        (f"ssl_chain_cert={certificates.server_key}", "no PEM certificate"),
        ("ssl_verify_mode=2", "ssl_ca_cert"),
        ("ssl_ciphers=RC4", "allows none"),
    ]:
        result = run_larder("-p", free_port(), *certificates.flags, "-o", option)
        assert result.returncode == 1 and cause in result.stderr, option
