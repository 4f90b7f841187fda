# Both targets need Debian, micromamba and root. They unpack their programs into build/tools, so no service is installed.
.PHONY: test-deploy test-packages

TOOLS := build/tools
CONDA_CREATE = rm -rf $(@D) && micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$(CURDIR)/$(@D)"

# The manifests before a real API server and as processes, and the dashboards and alerts before a real Prometheus.
test-deploy: .venv/.dev build $(TOOLS)/kubernetes/.made $(TOOLS)/prometheus/.made
	$(BIN)/pytest tests/deploy --ignore tests/deploy/test_packages.py $(ARGS)

# A wheel, an sdist, a git URL and a clone, each installed afresh.
test-packages: .venv/.dev build $(TOOLS)/python/.made
	$(INSTALL) uv
	$(BIN)/pytest tests/deploy/test_packages.py $(ARGS)

$(TOOLS)/kubernetes/.made:
	$(CONDA_CREATE) kubernetes-server kubernetes-client etcd kustomize docker-compose
	@touch $@

$(TOOLS)/python/.made:
	$(CONDA_CREATE) python
	@touch $@

$(TOOLS)/prometheus/.made:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && { apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; }
	cd $(@D) && dpkg-deb --extract prometheus_*.deb . && rm prometheus_*.deb
	@touch $@
