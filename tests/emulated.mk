# The C tests on instruction sets and systems that this machine may lack. Needs Debian's libsimde-dev,
# gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user, on x86-64.
.PHONY: test-emulated test-simde test-arm test-old-x86

CMAKE_TESTS := PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S native -G Ninja -DBONSAIQ_TESTS=ON --log-level=WARNING
# The probe only times things, which takes long and means nothing in an emulator.
BUILD_AND_TEST = export PATH="$(CURDIR)/$(BIN):$$PATH"; cmake --build build/$@ && \
    EXPECTED_SETS="$(1)" ctest --test-dir build/$@ --parallel 2 --output-on-failure --no-tests=error -E test_probe

test-emulated: test-simde test-arm test-old-x86

# Every x86 path in portable C, with the POSIX form of the system calls.
test-simde: .venv/.tools
	$(CMAKE_TESTS) -B build/$@ -DCMAKE_C_FLAGS=-O1 -DBONSAIQ_SIMDE=ON -DBONSAIQ_POSIX=ON
	$(call BUILD_AND_TEST,avx512 avx-vnni avx2 scalar)

# NEON with smmla, and then Arm CPUs without that and without the dot instruction.
test-arm: .venv/.tools
	$(CMAKE_TESTS) -B build/$@ -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_EXE_LINKER_FLAGS=-static \
	    -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-cpu;max"
	$(call BUILD_AND_TEST,neon neon-i8mm scalar)
	qemu-aarch64 -cpu neoverse-n1 build/$@/tests/test_logit_bits
	qemu-aarch64 -cpu cortex-a53 build/$@/tests/test_logit_bits

# The build that ships, on this CPU and on one without AVX.
test-old-x86: .venv/.tools
	$(CMAKE_TESTS) -B build/$@ -DCMAKE_BUILD_TYPE=Release
	export PATH="$(CURDIR)/$(BIN):$$PATH"; cmake --build build/$@ && ctest --test-dir build/$@ --output-on-failure -E test_probe
	qemu-x86_64 -cpu Nehalem build/$@/tests/test_logit_bits
