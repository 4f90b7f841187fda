# From the repository's root: docker build --file deploy/Dockerfile --tag bonsaiq:0.1.0 .
# One image serves every CPU of its architecture, since the kernels are chosen at start.

FROM debian:12-slim AS python
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make python3-dev python3-pip python3-venv
# The environment gets no pip of its own, which nothing would use.
RUN python3 -m venv --without-pip /opt/bonsaiq
ENV PIP_PYTHON=/opt/bonsaiq/bin/python PIP_NO_CACHE_DIR=1
WORKDIR /source
# The dependencies come first, so that a change to the source does not fetch them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    >requirements.txt && pip install --constraint constraints.txt --requirement requirements.txt
COPY README.md ./
COPY api api
COPY bonsaiq bonsaiq
COPY native native
COPY worker worker
RUN pip install --no-deps .
# Bytecode stays, since a read-only container could not write it. Libraries that wheels relocate break when stripped.
RUN cd /opt/bonsaiq/lib/python3*/site-packages \
    && find numpy -name tests -prune -exec rm -r {} + \
    && find . \( -name '*.pyi' -o -name '*.pyx' -o -name '*.c' -o -name '*.h' -o -name '*.a' \) -delete \
    && find . -name '*.so' -not -path './numpy*' -not -path './PIL/*' -not -path '*.libs/*' -exec strip --strip-debug {} +

FROM python
COPY --from=build /opt/bonsaiq /opt/bonsaiq
COPY deploy/healthcheck.py /opt/bonsaiq/
RUN install --directory --owner 10001 --group 10001 /models /data
ENV PATH=/opt/bonsaiq/bin:/usr/bin:/bin BONSAIQ_DATA_DIR=/data
ENV HOME=/models HF_HOME=/models/huggingface XDG_CACHE_HOME=/models/cache HF_HUB_DISABLE_TELEMETRY=1
USER 10001:10001
WORKDIR /models
VOLUME /data
EXPOSE 8080 9100
# A first start downloads the model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python3", "-IS", "/opt/bonsaiq/healthcheck.py"]
# As process 1, bonsaiq would ignore a SIGTERM that came during a download or a load.
ENTRYPOINT ["tini", "-s", "--", "bonsaiq"]
CMD ["--help"]

ARG REVISION SOURCE
LABEL org.opencontainers.image.title="bonsaiq" \
      org.opencontainers.image.description="A fair, queue-backed language-model service for CPUs" \
      org.opencontainers.image.version="0.1.0" \
      org.opencontainers.image.base.name="docker.io/library/debian:12-slim" \
      org.opencontainers.image.revision="$REVISION" \
      org.opencontainers.image.source="$SOURCE"
