# Stands in for the official memcached image: the same user, port, arguments and program name.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo install --locked --path . --root /out

FROM debian:bookworm-slim
# Health checks written for memcached:alpine pipe into BusyBox's nc, which ends when its input does.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends busybox ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && ln -s /bin/busybox /usr/local/bin/nc \
    && ln -s larder /usr/local/bin/memcached \
    && groupadd --gid 11211 memcache \
    && useradd --uid 11211 --gid memcache --create-home memcache
COPY --from=build /out/bin/larder /usr/local/bin/
COPY deploy/docker/docker-entrypoint.sh deploy/docker/larder-healthcheck /usr/local/bin/
COPY config /usr/share/larder
COPY LICENSE /usr/share/doc/larder/

# LARDER_CONTAINER: listen on every address unless there are routes.
# LARDER_ADDRESS_FILE: how the health check finds the server. /dev/shm is writable even under --read-only.
ENV LARDER_CONTAINER=1 LARDER_ADDRESS_FILE=/dev/shm/larder.address
USER 11211:11211
EXPOSE 11211
HEALTHCHECK --interval=5s --timeout=5s --start-period=5m CMD ["larder-healthcheck"]
ENTRYPOINT ["docker-entrypoint.sh"]
CMD ["larder"]
