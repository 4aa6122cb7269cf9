# The movie example, with Larder as its sidecar, beside MySQL and SeaweedFS:
#
#   docker compose up --build     then open http://localhost:8000
#
# The passwords are samples. Every port is published on loopback only.
name: larder-movies

x-s3-account: &s3-account
  AWS_ACCESS_KEY_ID: dummyuser
  AWS_SECRET_ACCESS_KEY: dummysecret

x-origins: &origins
  <<: *s3-account
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  S3_ENDPOINT: http://s3:8333
  MYSQL_URL: mysql://movies_cache:sample-cache-password@mysql:3306/movies

services:
  mysql:
    image: mysql:9
    command: [--server-id=1, --log-bin=binlog, --gtid-mode=ON, --enforce-gtid-consistency=ON]
    environment:
      MYSQL_ROOT_PASSWORD: sample-root-password
    healthcheck:
      test: [CMD, mysqladmin, ping, --host=127.0.0.1, --silent]
      interval: 2s
      retries: 60

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -ip=s3, -ip.bind=0.0.0.0, -master.telemetry=false, -master.volumeSizeLimitMB=64]
    environment: *s3-account
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  seed:
    build: examples/movies
    command: [python, -m, movies.seed]
    environment:
      <<: *origins
      MYSQL_ADMIN_URL: mysql://root:sample-root-password@mysql:3306
    depends_on:
      mysql: { condition: service_healthy }
      s3: { condition: service_healthy }

  larder:
    build: .
    command: [--config, /etc/larder/movies.toml, -l, 0.0.0.0, --http, "0.0.0.0:9150", --gateway, "0.0.0.0:8080"]
    environment:
      <<: *origins
      SITE_ORIGIN: http://localhost:8000
    volumes:
      - ./config/movies.toml:/etc/larder/movies.toml:ro
    ports:
      - 127.0.0.1:11211:11211 # the cache
      - 127.0.0.1:9150:9150 # the status page
      - 127.0.0.1:8080:8080 # the gateway
      - 127.0.0.1:8000:8000 # the application, which shares this network
    depends_on:
      seed: { condition: service_completed_successfully }

  app:
    build: examples/movies
    command: [waitress-serve, --listen, "0.0.0.0:8000", --call, "movies.app:create_app"]
    # As in a Kubernetes pod, the application finds its cache on localhost.
    network_mode: service:larder
    environment:
      CACHE_ADDRESS: localhost:11211
      GATEWAY_URL: http://localhost:8080
    depends_on:
      larder: { condition: service_healthy }
