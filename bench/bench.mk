.PHONY: bench bench-peers

# Every speed workload, then the figures of docs/performance.md. `make bench ARGS=smollm` runs one and only prints.
# `ARGS="--llama-bench PATH"` adds the workloads beside that program.
bench: .venv/.dev build bench-peers
	$(BIN)/python -m bench.speed $(or $(ARGS),--publish)

bench-peers: build/peers/venv/bin/python build/peers/llama/bin/llama-server
ifneq ($(shell grep -s -m1 avx512_vnni /proc/cpuinfo),)
bench-peers: build/peers/avx2/bin/python
endif

# pip compiles llama.cpp, which takes some minutes: for this CPU and, if that has AVX-512, again for AVX2 alone.
build/peers/avx2/bin/python: PEER_FLAGS := -DGGML_NATIVE=OFF $(foreach set,SSE42 AVX AVX2 BMI2 FMA F16C,-DGGML_$(set)=ON)
build/peers/%/bin/python:
	$(PYTHON) -m venv build/peers/$*
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $(PEER_FLAGS)" build/peers/$*/bin/pip install --no-cache-dir \
	    --no-binary llama-cpp-python llama-cpp-python==0.3.38 || { rm -rf build/peers/$*; exit 1; }

build/peers/llama/bin/llama-server:
	@command -v micromamba >/dev/null || { \
	    echo "micromamba is missing, and llama-server comes from conda-forge. Install micromamba, or put" >&2; \
	    echo "llama-server and llama-quantize from any build of llama.cpp in build/peers/llama/bin." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/build/peers/llama" --channel conda-forge 'llama.cpp=9222=cpu*'
