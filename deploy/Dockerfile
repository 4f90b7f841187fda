# From the repository's root: docker build --file deploy/Dockerfile --tag bonsaiq:0.1.0 .
# One image serves every CPU of its architecture, since the kernels are chosen at start.

FROM debian:12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential ca-certificates python3-dev python3-venv
RUN python3 -m venv /opt/bonsaiq
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY api api
COPY bonsaiq bonsaiq
COPY native native
COPY worker worker
RUN /opt/bonsaiq/bin/pip install --constraint constraints.txt .

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 tini && rm -rf /var/lib/apt/lists
COPY --from=build /opt/bonsaiq /opt/bonsaiq
RUN install --directory --owner 10001 --group 10001 /models /data
ENV PATH=/opt/bonsaiq/bin:/usr/bin:/bin
ENV HOME=/models HF_HOME=/models/huggingface XDG_CACHE_HOME=/models/cache HF_HUB_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /models
EXPOSE 8080 9100
# As process 1, bonsaiq would ignore a SIGTERM that came during a download or a load.
ENTRYPOINT ["tini", "-s", "--", "bonsaiq"]
CMD ["--help"]
