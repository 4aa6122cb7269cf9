"""What docker-compose.yml runs, as local processes on loopback."""

import contextlib
import signal
import subprocess
import sys

import harness
from movies import seed

PYTHON_PATH = {"PYTHONPATH": str(harness.ROOT / "examples")}


def seed_origins(sql: harness.SqlServer, s3: harness.S3Server) -> dict[str, str]:
    """Loads the sample data, and returns the variables that lead Larder to it."""
    origins = {
        "MYSQL_URL": f"mysql://movies_cache:sample-cache-password@{sql.hostport}/movies",
        "S3_ENDPOINT": s3.endpoint,
    }
    env = harness.environment(origins | PYTHON_PATH | {"MYSQL_ADMIN_URL": f"mysql://root@{sql.hostport}"})
    subprocess.run([sys.executable, "-m", "movies.seed"], env=env, check=True)
    return origins


def start_cache(origins: dict[str, str], site_port: int) -> harness.Larder:
    env = origins | {"SITE_ORIGIN": f"http://{harness.HOST}:{site_port}"}
    return harness.Larder(config=harness.ROOT / "config/movies.toml", env=env, http=True, gateway=True)


def start_site(port: int, cache_port: int, gateway_url: str) -> harness.Server:
    site = harness.Server(port)
    return site.launch(
        [sys.executable, "-m", "waitress", "--listen", site.hostport, "--call", "movies.app:create_app"],
        PYTHON_PATH | {"CACHE_ADDRESS": f"localhost:{cache_port}", "GATEWAY_URL": gateway_url},
    )


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        print("Starting a database and an S3 server, and drawing the posters", flush=True)
        sql = stack.enter_context(harness.start_sql_server())
        s3 = stack.enter_context(harness.start_s3_server())
        port = harness.free_port()
        cache = stack.enter_context(start_cache(seed_origins(sql, s3), port))
        site = stack.enter_context(start_site(port, cache.port, cache.gateway_url))
        print(
            f"Site         http://{site.hostport}",
            f"Sign in as   member 1 to {seed.MEMBERS[-1]}, password {seed.PASSWORD}",
            f"Status page  {cache.http_url}",
            f"Cache        {cache.hostport}",
            f"Database     mysql -h {harness.HOST} -P {sql.port} -u root",
            "Ctrl-C stops it all.",
            sep="\n",
            flush=True,
        )
        signal.pause()


if __name__ == "__main__":
    main()
