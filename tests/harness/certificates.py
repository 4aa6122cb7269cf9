"""A throwaway certificate authority, with one server and one client."""

import ssl
from pathlib import Path

import trustme

from harness.process import HOST


class Certificates:
    """PEM files in `folder`. The server's certificate is good for localhost and its addresses."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        self.ca = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        self.server_cert, self.server_key = _write(
            authority.issue_cert("localhost", HOST, "::1"), folder / "server"
        )
        self.client_cert, self.client_key = _write(authority.issue_cert("client.test"), folder / "client")

    @property
    def flags(self) -> list[str]:
        """memcached's flags for serving TLS."""
        return ["-Z", "-o", f"ssl_chain_cert={self.server_cert},ssl_key={self.server_key}"]

    def context(self, *, client_certificate: bool = False) -> ssl.SSLContext:
        """A client's context that trusts this authority alone."""
        context = ssl.create_default_context(cafile=self.ca)
        if client_certificate:
            context.load_cert_chain(self.client_cert, self.client_key)
        return context


def _write(leaf: trustme.LeafCert, stem: Path) -> tuple[Path, Path]:
    certificate, key = stem.with_suffix(".pem"), stem.with_suffix(".key")
    leaf.cert_chain_pems[0].write_to_path(certificate)
    leaf.private_key_pem.write_to_path(key)
    return certificate, key
