"""`larder check`: the file, then each route against a real origin."""

import json

import pytest

from harness import HOST, ROOT, Fault, aws_client, eventually, run_larder
from objects import directory


@pytest.fixture
def check(tmp_path):
    def run(config, *more):
        (tmp_path / "larder.toml").write_text(config)
        return run_larder("check", "--config", tmp_path / "larder.toml", *more)

    return run


def route(name, **keys):
    keys = {"key": name + ":{id:int}", "backend": "db", "ttl": "1m", **keys}
    return f"[route.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def test_the_demo_passes():
    result = run_larder("check", ROOT / "config/demo.toml")
    assert result.returncode == 0 and "2 of 2 routes work" in result.stdout


def test_a_mistake_in_the_file_is_located(check):
    result = check('memory = "1GiB"\nevicton = "lru"\n')
    assert (
        result.returncode == 1
        and "larder.toml:2: evicton: unknown key; did you mean `eviction`?" in result.stderr
    )
    report = json.loads(check("memory = 5", "--json").stdout)
    assert not report["ok"] and "larder.toml:1" in report["errors"][0]


def test_the_servers_flags_count(check):
    config = '[backend.db]\ntype = "directory"\npath = "."\n' + route("r", reserve="100MiB")
    assert check(config).returncode == 1
    assert check(config, "-m", 128).returncode == 0
    assert "cannot read" in check(config, "-m", 128, "-Y", "/nonexistent").stderr


def test_each_route_is_tried_and_told_its_fix(check, database):
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, age INT, password TEXT)")
    config = database.backend() + route("good", table="users", select="password", watch=True)
    config += route("column", table="users", select="pasword")
    config += route("query", query="SELECT password FROM nowhere WHERE id = :id")
    config += route("slow", key="age:{age:int}", table="users", select="password")
    result = check(config, "--json")
    routes = {found["route"]: found for found in json.loads(result.stdout)["routes"]}

    assert result.returncode == 1 and routes["good"]["errors"] == []
    assert "pasword" in routes["column"]["errors"][0]
    assert "nowhere" in routes["query"]["errors"][0]
    assert routes["slow"]["errors"] == [] and "index" in " ".join(routes["slow"]["warnings"]).lower()
    assert "2 of 4 routes work" in check(config).stdout
    assert f":{database.server.PASSWORD}@" not in result.stdout


def test_the_documented_grants_are_enough_and_a_missing_one_is_named(check, each_database):
    database, user = each_database, f"'{each_database.name}'@'%'"
    database.execute("CREATE TABLE users (email TEXT, id INT PRIMARY KEY, password TEXT)")
    database.execute(f"CREATE USER {user} IDENTIFIED BY 'secret'")
    database.execute(f"GRANT SELECT (id, password) ON users TO {user}")
    url = f"mysql://{database.name}:secret@{database.server.hostport}/{database.name}"
    config = f'[backend.db]\ntype = "mysql"\nurl = "{url}"\n' + route(
        "users", table="users", select="password"
    )
    assert check(config).stdout.splitlines()[1:] == ["1 of 1 routes work"]

    result = check(config + "watch = true")
    assert result.returncode == 1 and "GRANT REPLICATION" in result.stdout
    database.execute(f"GRANT SELECT ON users TO {user}")
    database.execute(f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}")
    assert check(config + "watch = true").returncode == 0


def test_an_event_queue_is_tried_and_keeps_its_messages(check, moto_server):
    sqs = aws_client("sqs", moto_server.endpoint)
    queue = sqs.create_queue(QueueName="checked")["QueueUrl"]
    sqs.send_message(QueueUrl=queue, MessageBody="event")
    config = moto_server.create_bucket().backend() + f'events_queue = "{queue}"\n'
    config += route("posters", backend="media", watch=True)

    assert check(config).returncode == 0
    assert eventually(lambda: sqs.receive_message(QueueUrl=queue).get("Messages"))[0]["Body"] == "event"
    result = check(config.replace("/checked", "/misspelt"))
    assert result.returncode == 1 and "check events_queue" in result.stdout


def test_the_sidecar_manifests_file_passes(tmp_path, database):
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, password TEXT)")
    manifest = (ROOT / "deploy/kubernetes.yaml").read_text()
    (tmp_path / "larder.toml").write_text(manifest.split("larder.toml: |")[1].split("---")[0])
    for address in (HOST, "::1"):
        env = {"POD_IP": address, "MYSQL_URL": database.url(), "LARDER_CONTAINER": "1"}
        assert "1 of 1 routes work" in run_larder("check", tmp_path / "larder.toml", env=env).stdout


def test_a_missing_bucket_and_a_silent_origin_fail(check, bucket, start_proxy):
    posters = route("posters", backend="media")
    assert check(bucket.backend() + posters).returncode == 0
    missing = check(bucket.backend().replace(bucket.name, "no-such-bucket") + posters)
    assert missing.returncode == 1 and "NoSuchBucket" in missing.stdout

    proxy = start_proxy(bucket.server.port)
    proxy.fail(Fault.HANG)
    silent = check(bucket.backend(port=proxy.port) + 'timeout = "300ms"\n' + posters)
    assert silent.returncode == 1 and "no answer within 300ms" in silent.stdout


def warnings(check, config, megabytes):
    """Those about the whole file, and those of each route."""
    report = json.loads(check(config, "--json", "-m", megabytes).stdout)
    assert report["ok"] and not any("preload" in note for r in report["routes"] for note in r["notes"])
    return report["warnings"], {found["route"]: found["warnings"] for found in report["routes"]}


def test_a_table_that_cannot_be_preloaded_is_a_warning(check, each_database):
    each_database.execute("CREATE TABLE t (id INT PRIMARY KEY, small TEXT, large TEXT, unset TEXT)")
    each_database.insert("t", ((n, "x", "x" * 1000, None) for n in range(5000)))
    selections = {"small": "small", "unset": "unset", "large": "large", "both": ["unset", "large"]}
    config = each_database.backend() + route("lazy", table="t", select="large")
    config += route("oversized", table="t", select="large", preload=True, max_size=999)
    config += "".join(route(name, table="t", select=it, preload=True) for name, it in selections.items())

    overall, routes = warnings(check, config, 4)
    assert (overall, [name for name, said in routes.items() if said]) == ([], ["large", "both"])
    assert "the preload cannot fit" in routes["large"][0] and "the memory is 4.00 MiB" in routes["large"][0]

    (overall,), routes = warnings(check, config, 8)
    assert "cannot fit together" in overall and not any(routes.values())
    assert warnings(check, config, 16)[0] == []


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_objects_that_cannot_be_preloaded_are_a_warning(check, request, tmp_path, kind):
    if kind == "s3":
        bucket = request.getfixturevalue("bucket")
        backend, put = bucket.backend(), bucket.put
    else:
        backend, put = directory(tmp_path), lambda name, data: (tmp_path / name).write_bytes(data)
    for n in range(10):
        put(f"r:{n}", bytes(500_000))
    put("r:oversized", bytes(5_000_000))
    put("unrelated", bytes(1_000_000))
    config = backend + route("r", key="r:{name}", backend="media", preload=True)

    (warning,) = warnings(check, config, 4)[1]["r"]
    assert "its first 10 keys take 4.77 MiB" in warning
    assert "unless compression" in warnings(check, config + "compress = true", 4)[1]["r"][0]
    assert warnings(check, config, 5) == ([], {"r": []})
