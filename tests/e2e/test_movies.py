"""The movie example, config/movies.toml and docker-compose.yml, on local servers."""

import json
import statistics
import subprocess
import urllib.request
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect
from werkzeug.security import check_password_hash, generate_password_hash

import harness
from harness import HOST, Fault, eventually
from movies import local, seed

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def media():
    """SeaweedFS, as under Compose, where it is installed."""
    try:
        server = harness.SeaweedFS()
    except harness.Missing:
        server = harness.Moto()
    with server:
        yield server


@pytest.fixture(scope="module")
def origins(sql_server, media):
    return local.seed_origins(sql_server, media)


@pytest.fixture
def site(origins, browser, cleanup, start_proxy):
    """The example in a new browser profile, which reaches the gateway through a proxy."""
    port = harness.free_port()
    cache = cleanup(local.start_cache(origins, port))
    cache.wait_until_ready()
    gateway = start_proxy(cache.gateway_port)
    cleanup(local.start_site(port, cache.port, f"http://{HOST}:{gateway.port}"))
    page = cleanup(browser.new_context(base_url=f"http://{HOST}:{port}")).new_page()
    return SimpleNamespace(page=page, cache=cache, gateway=gateway)


def sign_in(page, member, password=seed.PASSWORD):
    page.goto("/")
    page.get_by_label("Member number").fill(str(member))
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()


def expect_posters(page, source):
    expect(page.get_by_role("status")).to_have_text(f"Posters: 30 {source}.")
    assert [row.locator("img").count() for row in page.locator(".row").all()] == [10, 10, 10]
    page.wait_for_function("[...document.images].every(image => image.naturalWidth >= 600)")


def test_a_second_visit_downloads_no_poster(site):
    sign_in(site.page, 7)
    expect_posters(site.page, "up to date")
    assert site.gateway.count(b"GET /posters/") == 30
    downloaded = site.gateway.bytes_from_origin

    site.page.goto("about:blank")
    site.page.goto("/")
    expect_posters(site.page, "up to date")
    assert (site.gateway.count(b"GET /posters/"), site.gateway.bytes_from_origin) == (30, downloaded)


def test_posters_come_from_indexeddb_when_the_gateway_is_unreachable(site):
    sign_in(site.page, 3)
    expect_posters(site.page, "up to date")

    site.gateway.fail(Fault.REFUSE)
    site.page.context.new_cdp_session(site.page).send("Network.clearBrowserCache")
    site.page.goto("/")
    expect_posters(site.page, "from the offline copy")


def test_only_the_right_password_signs_in(site):
    for member, password in [
        (7, "nachos"),
        (999, seed.PASSWORD),
        ("7 OR 1", seed.PASSWORD),
        ("9" * 300, "x"),
    ]:
        sign_in(site.page, member, password)
        expect(site.page.get_by_role("alert")).to_have_text("Wrong member number or password.")

    site.cache.kill()
    sign_in(site.page, 7)
    expect(site.page.get_by_role("alert")).to_contain_text("out of reach")


def test_a_changed_password_takes_effect(site, sql_server):
    client = site.cache.client()
    assert check_password_hash(client.get("user:12").decode(), seed.PASSWORD)
    changed = generate_password_hash("nachos")
    sql_server.execute("UPDATE movies.users SET password = %s WHERE id = 12", (changed,))
    eventually(lambda: client.get("user:12") == changed.encode())

    sign_in(site.page, 12)
    expect(site.page.get_by_role("alert")).to_be_visible()
    sign_in(site.page, 12, "nachos")
    expect_posters(site.page, "up to date")


def test_the_friends_page_follows_both_tables_of_its_join(site, sql_server):
    page, cache, client = site.page, site.cache, site.cache.client()
    eventually(lambda: cache.route_stats("friends")["feed_state"] == "live")
    sign_in(page, 7)
    page.get_by_role("link", name="Friends").click()
    newest = page.get_by_role("figure").first
    expect(page.get_by_role("figure")).to_have_count(10)
    expect(newest.get_by_role("img")).not_to_have_attribute("alt", "The Golden Voyage")
    strangers = client.get("friends:1")

    sql_server.execute(page.locator("pre").inner_text())
    expect(newest.get_by_role("img")).to_have_attribute("alt", "The Golden Voyage")
    page.wait_for_function("[...document.images].every(image => image.naturalWidth >= 600)")
    assert client.get("friends:1") == strangers
    assert cache.route_stat("friends", "loads") == 3, "member 7's list twice, and member 1's once"

    sql_server.execute("DELETE FROM movies.follows WHERE viewer = 7")
    expect(page.get_by_text("Nothing yet.")).to_be_visible()


def test_the_friends_page_is_for_members(site):
    site.page.goto("/friends")
    expect(site.page.get_by_role("button", name="Sign in")).to_be_visible()


def test_the_sample_data_is_like_the_real_thing(origins, sql_server, media):
    hashes = sql_server.execute("SELECT password FROM movies.users")
    assert len(set(hashes)) == len(seed.MEMBERS), "one password, so only the salts tell them apart"
    sizes = [
        item["Size"] for item in media.client.list_objects_v2(Bucket="movies", Prefix="posters/")["Contents"]
    ]
    assert (len(sizes), sum(size > 1 << 20 for size in sizes)) == (100, 4)
    assert 150_000 < statistics.median(sizes) < 210_000


def test_the_script_runs_it_without_docker_and_leaves_nothing_behind():
    env = harness.environment({"LARDER_BIN": harness.larder_binary()})
    with subprocess.Popen(
        [harness.ROOT / "examples/movies/run"], env=env, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            url = next(line.split()[1] for line in run.stdout if line.startswith("Site"))
            visitor = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
            with visitor.open(f"{url}/login", f"member=1&password={seed.PASSWORD}".encode()) as home:
                assert home.read().count(b"<img ") == 30
            # A subshell that the script outlived is a zombie until init reaps it, and is no server.
            children = psutil.Process(run.pid).children(recursive=True)
            servers = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        finally:
            run.terminate()
        assert run.wait() == 0
    assert len(servers) >= 3 and not any(server.is_running() for server in servers)


@pytest.fixture(scope="module")
def services():
    command = [harness.find_program("docker-compose"), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=harness.ROOT))["services"]


def test_compose_publishes_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["target"] for port in ports} == {11211, 9150, 8080, 8000}
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert services["app"]["network_mode"] == "service:larder"


def test_composes_seed_and_larder_work_against_local_servers(
    services, origins, sql_server, media, start_larder
):
    http, gateway = harness.free_port(), harness.free_port()
    (mount,) = services["larder"]["volumes"]
    here = {
        "root:sample-root-password": "root",
        "mysql:3306": sql_server.hostport,
        "s3:8333": media.hostport,
        ":9150": f":{http}",
        ":8080": f":{gateway}",
        "0.0.0.0": HOST,
        mount["target"]: mount["source"],
    }

    def localised(service):
        text = json.dumps(services[service])
        for theirs, ours in here.items():
            text = text.replace(theirs, ours)
        return json.loads(text)

    seeder, cache = localised("seed"), localised("larder")
    env = harness.environment(seeder["environment"] | local.PYTHON_PATH)
    subprocess.run(seeder["command"], env=env, check=True)
    check = harness.run_larder("check", "--config", mount["source"], env=cache["environment"])
    assert check.returncode == 0, check.stdout + check.stderr

    larder = start_larder(*cache["command"], env=cache["environment"])
    larder.wait_until_ready()
    client = larder.client()
    assert check_password_hash(client.get("user:7").decode(), seed.PASSWORD)
    eventually(lambda: larder.route_stat("posters", "items") == 30, what="the page to be prefetched")

    bucket = harness.Bucket(media, seed.BUCKET)
    keys = [f"posters/{name}" for name in json.loads(client.get("recs:7"))["posters"]]
    assert client.get_many(keys) == {key: bucket.get(key) for key in keys}
    assert larder.route_stat("posters", "misses") == 0
    with urllib.request.urlopen(f"http://{HOST}:{gateway}/{keys[0]}") as response:
        assert (response.headers["Content-Type"], response.read()) == ("image/jpeg", bucket.get(keys[0]))
