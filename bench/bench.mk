.PHONY: bench bench-peers

# Every speed workload, then the figures of docs/performance.md. `make bench ARGS=smollm` runs one and only prints.
bench: .venv/.dev build bench-peers
	$(BIN)/python -m bench.speed $(or $(ARGS),--publish)

bench-peers: build/peers/venv/bin/python build/peers/llama/bin/llama-server

# pip compiles llama.cpp for this CPU, which takes some minutes.
build/peers/venv/bin/python:
	$(PYTHON) -m venv build/peers/venv
	build/peers/venv/bin/pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 \
	    || { rm -rf build/peers/venv; exit 1; }

build/peers/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { \
	    echo "micromamba is missing, and llama-server comes from conda-forge. Install micromamba, or put" >&2; \
	    echo "llama-server and llama-quantize from any build of llama.cpp in build/peers/llama/bin." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/peers/llama" --channel conda-forge 'llama.cpp=9222=cpu*'
