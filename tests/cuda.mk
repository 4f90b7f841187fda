# The CUDA back end; see docs/gpu.md.
.PHONY: build-cuda test-cuda compile-cuda gpu-check

CUDA_KERNELS := native/src/backends/cuda/kernels
CUDA_SOURCES := $(wildcard $(CUDA_KERNELS)/*.cu $(CUDA_KERNELS)/*.cuh)
SHIM_SOURCES := $(wildcard tests/cuda/shim/*)
C_FILES += $(CUDA_SOURCES) $(filter %.cpp,$(SHIM_SOURCES))

ENGINE_TESTS := $(foreach name,parity promise limits,tests/native/test_engine_$(name).py)
SHIM := build/cuda-shim
SHIM_CXX := $(CXX) -std=c++20 -g1 -march=native -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno \
    -fno-strict-aliasing -Wall -Wextra -Werror -Wno-unknown-pragmas -Itests/cuda/shim -Inative/include -Inative/src
# The kernels are built twice: under ASan, and with hooks for tests/cuda/shim/races.cpp.
SHIM_CHECKS_memory := -fsanitize=address,alignment,bounds -fno-sanitize-recover=all
SHIM_CHECKS_races := -fsanitize=thread --param=tsan-instrument-func-entry-exit=0
SHIM_OBJECTS := $(foreach name,threads runtime races,$(SHIM)/$(name).o)
# Python is not built with ASan, so its runtime is preloaded. Fibres and ASan's fake stacks do not mix.
UNDER_SHIM = BONSAIQ_CUDA_LIBRARY=$(CURDIR)/$(SHIM)/memory.so \
    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0

# Installs the package with its CUDA library. Later builds keep the library only while BONSAIQ_CUDA=ON is set.
build-cuda: .venv/.tools
	BONSAIQ_CUDA=ON $(INSTALL_PROJECT) --editable .
	@touch .venv/.built

# The kernels' own source on the CPU. Needs no GPU, and compiles for one if nvcc is at hand.
test-cuda: .venv/.dev build $(SHIM)/memory.so $(SHIM)/races.so $(if $(shell command -v nvcc),compile-cuda)
	$(UNDER_SHIM) $(BIN)/pytest tests/cuda --capture=sys
	BONSAIQ_CUDA_LIBRARY=$(CURDIR)/$(SHIM)/races.so $(BIN)/pytest tests/cuda/test_same_bits.py --capture=sys
	BONSAIQ_TEST_DEVICE=cuda $(UNDER_SHIM) $(BIN)/pytest $(ENGINE_TESTS) --capture=sys \
	    -k "(sapling or pins or bad_step or their_pools) and not (thread or instruction_set or (promise and f16))"

# For sm_80 and sm_90. A register spill, or an array in local memory, is an error in any kernel.
compile-cuda: .venv/.tools
	export PATH="$(CURDIR)/$(BIN):$$PATH"; \
	cmake -S $(CUDA_KERNELS) -B build/cuda -G Ninja --log-level=WARNING \
	    -DBONSAIQ_NVCC_FLAGS="-Werror=all-warnings;-Xptxas=--warn-on-local-memory-usage,--warning-as-error" && \
	cmake --build build/cuda

gpu-check: .venv/.dev build-cuda
	$(BIN)/python -m tests.cuda.gpu_check $(ARGS)

$(SHIM)/kernels-%.o: $(CUDA_SOURCES) tests/cuda/shim/cuda_runtime.h native/src/backends/cuda/driver.h \
    $(wildcard native/include/* native/src/model/*.h)
	@mkdir -p $(@D)
	$(SHIM_CXX) -O2 $(SHIM_CHECKS_$*) -c -x c++ $(CUDA_KERNELS)/driver.cu -o $@

$(SHIM)/%.o: tests/cuda/shim/%.cpp tests/cuda/shim/cuda_runtime.h
	@mkdir -p $(@D)
	$(SHIM_CXX) -O3 -fcf-protection=none -c $< -o $@

$(SHIM)/memory.so: $(SHIM)/kernels-memory.o $(SHIM_OBJECTS)
	$(CXX) -shared $(SHIM_CHECKS_memory) $^ -o $@

$(SHIM)/races.so: $(SHIM)/kernels-races.o $(SHIM_OBJECTS)
	$(CXX) -shared $^ -o $@
