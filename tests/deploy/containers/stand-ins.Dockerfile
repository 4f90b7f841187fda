# Debian's programs, under the users, folders and commands of the images that they stand in for.

FROM debian:12-slim AS redis
RUN useradd --system --uid 999 redis && apt-get update && apt-get install -y --no-install-recommends redis-tools \
    && ln -s redis-check-rdb /usr/bin/redis-server && install --directory --owner 999 --group 999 /data
VOLUME /data
WORKDIR /data

FROM debian:12-slim AS prometheus
RUN apt-get update && cd /tmp && apt-get download prometheus && dpkg-deb --extract prometheus_*.deb . \
    && mv usr/bin/prom* /usr/bin && rm -r /tmp/* && install --directory --owner nobody /prometheus
USER nobody
WORKDIR /prometheus
ENTRYPOINT ["prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]

FROM debian:12-slim AS pause
USER 65535:65535
ENTRYPOINT ["sleep", "infinity"]
