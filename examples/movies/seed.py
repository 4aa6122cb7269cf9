"""Fills MySQL and S3 with sample data, and makes Larder's MySQL account. It can be run again."""

import contextlib
import json
import os
import random
from urllib.parse import urlsplit

import boto3
import pymysql
from botocore.config import Config
from werkzeug.security import generate_password_hash

from movies import artwork

MEMBERS = range(1, 13)
PASSWORD = "popcorn"
BUCKET = "movies"
FRIENDS_EACH = 3
VIEWINGS_EACH = 4
TABLES = [
    "users (id BIGINT PRIMARY KEY, password VARCHAR(255) NOT NULL)",
    # The index on `friend` lets Larder find the members whose page a new viewing belongs on.
    "follows (viewer BIGINT, friend BIGINT, PRIMARY KEY (viewer, friend), KEY (friend))",
    "viewings (id INT AUTO_INCREMENT PRIMARY KEY, viewer BIGINT, film VARCHAR(100) NOT NULL, KEY (viewer))",
]


def seed_members(admin_url: str, cache_url: str) -> None:
    admin, cache = urlsplit(admin_url), urlsplit(cache_url)
    connection = pymysql.connect(
        host=admin.hostname,
        port=admin.port or 3306,
        user=admin.username,
        password=admin.password or "",
        autocommit=True,
    )
    with connection, connection.cursor() as sql:
        sql.execute("CREATE DATABASE IF NOT EXISTS movies")
        for table in TABLES:
            sql.execute(f"CREATE TABLE IF NOT EXISTS movies.{table}")
        rows = [(member, generate_password_hash(PASSWORD)) for member in MEMBERS]
        sql.executemany("REPLACE INTO movies.users VALUES (%s, %s)", rows)
        follows = [(m, (m + n) % len(MEMBERS) + 1) for m in MEMBERS for n in range(FRIENDS_EACH)]
        sql.executemany("REPLACE INTO movies.follows VALUES (%s, %s)", follows)
        films = random.Random(0).sample(artwork.films(), VIEWINGS_EACH * len(MEMBERS))
        viewings = [(n + 1, MEMBERS[n % len(MEMBERS)], film) for n, film in enumerate(films)]
        sql.executemany("REPLACE INTO movies.viewings VALUES (%s, %s, %s)", viewings)

        # Larder reads the tables, and follows the binlog to learn of changes to them.
        sql.execute("CREATE USER IF NOT EXISTS %s IDENTIFIED BY %s", (cache.username, cache.password))
        sql.execute("GRANT SELECT ON movies.* TO %s", (cache.username,))
        sql.execute("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO %s", (cache.username,))


def seed_media(endpoint: str) -> None:
    # A server that has only just started may refuse its first writes.
    s3 = boto3.client("s3", endpoint_url=endpoint, config=Config(retries={"max_attempts": 10}))
    with contextlib.suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
        s3.create_bucket(Bucket=BUCKET)

    films = artwork.films()
    for number, film in enumerate(films):
        jpeg = artwork.poster(film, large=number % artwork.LARGE_EVERY == 0)
        s3.put_object(Bucket=BUCKET, Key=f"posters/{film}.jpg", Body=jpeg)

    new = films[::11]
    older = [film for film in films if film not in new]
    for member in MEMBERS:
        picks = random.Random(member).sample(older, 20)
        recs = {
            "rows": ["Top picks for you", "Because you liked long walks", "What's new this week"],
            "posters": [f"{film}.jpg" for film in picks + new],
        }
        s3.put_object(Bucket=BUCKET, Key=f"recs/{member}.json", Body=json.dumps(recs))


if __name__ == "__main__":
    seed_members(os.environ["MYSQL_ADMIN_URL"], os.environ["MYSQL_URL"])
    seed_media(os.environ["S3_ENDPOINT"])
