# These need Debian, micromamba and root. They unpack their programs into build/tools, so no service is installed.
.PHONY: test-deploy test-packages test-containers test-sandboxed

TOOLS := build/tools
CONDA_CREATE = rm -rf $(@D) && micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/$(@D)"
UNPACK_DEBS = rm -rf $(@D) && mkdir -p $(@D) && cd $(@D) \
    && { apt-get download -qq $(1) || { apt-get update -qq && apt-get download -qq $(1); }; } \
    && for deb in *.deb; do dpkg-deb --extract $$deb . && rm $$deb || exit; done

# The manifests before a real API server, the dashboards before Grafana's schema, and queries before a real Prometheus.
test-deploy: .venv/.dev build $(TOOLS)/kubernetes/.made $(TOOLS)/prometheus/.made $(TOOLS)/grafana/.made
	$(BIN)/pytest tests/deploy --ignore tests/deploy/test_packages.py --ignore tests/deploy/containers $(ARGS)

# The image and Compose on your Docker Engine, which needs neither Debian nor root. Without one, test-sandboxed.
test-containers: .venv/.dev build
	if docker info >/dev/null 2>&1; then $(BIN)/pytest tests/deploy/containers $(ARGS); else $(MAKE) test-sandboxed; fi

# The same and a cluster of one node, on Debian's Docker and containerd, in namespaces of their own.
# A failure leaves its folder, which has the logs. Otherwise the node's images and volumes go, once nothing mounts them.
test-sandboxed: .venv/.dev build $(TOOLS)/node/.made $(TOOLS)/engine/.made $(TOOLS)/kubernetes/.made
	folder=$$(mktemp -d) \
	    && $(BIN)/python -m tests.deploy.containers.sandbox $(BIN)/pytest tests/deploy/containers --basetemp=$$folder $(ARGS) \
	    && rm -rf $$folder

# A wheel, an sdist, a git URL and a clone, each installed afresh.
test-packages: .venv/.dev build $(TOOLS)/python/.made
	$(INSTALL) uv
	$(BIN)/pytest tests/deploy/test_packages.py $(ARGS)

$(TOOLS)/kubernetes/.made:
	$(CONDA_CREATE) kubernetes-server kubernetes-client etcd kustomize docker-compose=2
	@touch $@

$(TOOLS)/python/.made:
	$(CONDA_CREATE) python
	@touch $@

$(TOOLS)/node/.made:
	$(CONDA_CREATE) kubernetes-node coredns
	@touch $@

$(TOOLS)/engine/.made:
	$(call UNPACK_DEBS,docker.io containerd runc containernetworking-plugins)
	@touch $@

$(TOOLS)/prometheus/.made:
	$(call UNPACK_DEBS,prometheus)
	@touch $@

$(TOOLS)/grafana/.made:
	npm install --silent --no-audit --prefix $(@D) @grafana/schema@12.1.0 typescript@5.9.3
	@touch $@
