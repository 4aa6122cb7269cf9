"""Real servers on loopback, in temporary folders, for the tests, benchmarks and example.

Every server starts when it is constructed and is a context manager that ends it.
"""

from harness.caches import Larder, Memcached, larder_binary, run_larder
from harness.certificates import Certificates
from harness.crowd import Crowd
from harness.databases import Database, MariaDB, MySQL, SqlServer, start_sql_server
from harness.process import HOST, ROOT, Missing, Server, environment, find_program, free_port
from harness.proxy import Fault, Proxy
from harness.s3 import Bucket, MinIO, Moto, S3Server, SeaweedFS, aws_client, start_s3_server
from harness.waiting import eventually
from harness.wire import Wire

__all__ = [
    "HOST",
    "ROOT",
    "Bucket",
    "Certificates",
    "Crowd",
    "Database",
    "Fault",
    "Larder",
    "MariaDB",
    "Memcached",
    "MinIO",
    "Missing",
    "Moto",
    "MySQL",
    "Proxy",
    "S3Server",
    "SeaweedFS",
    "Server",
    "SqlServer",
    "Wire",
    "aws_client",
    "environment",
    "eventually",
    "find_program",
    "free_port",
    "larder_binary",
    "run_larder",
    "start_s3_server",
    "start_sql_server",
]
