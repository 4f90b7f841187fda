MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
INSTALL_PROJECT := PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) --no-build-isolation
# A file's tests share their servers, so they stay in one process.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
NATIVE_SOURCES := $(shell find native/src native/include native/tools -type f -not -name '*.pyc') native/CMakeLists.txt
C_FILES := $(shell find native tests bench -name '*.[ch]')
NPM_TOOLS := build/npm/.made
NPM_BIN := build/npm/node_modules/.bin
PRETTIER := $(NPM_BIN)/prettier --log-level warn --print-width 120 --object-wrap collapse "api/web/**/*.{js,ts}"

.PHONY: run build test test-slow test-sanitizers lint format clean

run: build
	@exec $(BIN)/bonsaiq serve --model "$(MODEL)" $(ARGS)

build: .venv/.built

test: .venv/.dev build
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.dev build
	$(PYTEST) -m slow $(ARGS)

# The C tests, once under ASan with UBSan and once under TSan.
test-sanitizers: .venv/.tools
	set -e; export PATH="$(CURDIR)/$(BIN):$$PATH"; for sanitizer in address,undefined thread; do \
	    folder=build/sanitize-$${sanitizer%,*}; \
	    cmake -S native -B $$folder -G Ninja -DBONSAIQ_TESTS=ON -DBONSAIQ_SANITIZE=$$sanitizer --log-level=WARNING; \
	    cmake --build $$folder; \
	    ctest --test-dir $$folder --output-on-failure --no-tests=error; \
	done

lint: .venv/.dev build $(NPM_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	luacheck --quiet bonsaiq/queue/lua
	NODE_PATH=build/npm/node_modules $(NPM_BIN)/eslint api/web
	$(PRETTIER) --check
	$(NPM_BIN)/tsc
	$(BIN)/mypy -p bonsaiq
	$(BIN)/lint-imports --no-logo

format: .venv/.dev $(NPM_TOOLS)
	$(PRETTIER) --write
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(C_FILES)

-include bench/bench.mk tests/*.mk

clean:
	rm -rf .venv build

$(NPM_TOOLS): Makefile
	npm install --silent --no-audit --prefix $(@D) \
	    eslint@9.39.1 @eslint/js@9.39.1 globals@16.5.0 prettier@3.6.2 typescript@5.9.3 axe-core@4.11.0
	@touch $@

.venv/.tools: constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) scikit-build-core cffi setuptools cmake ninja
	@touch $@

.venv/.built: .venv/.tools pyproject.toml $(NATIVE_SOURCES)
	@echo "Building bonsaiq..."
	@$(INSTALL_PROJECT) --editable .
	@touch $@

.venv/.dev: .venv/.tools pyproject.toml
	$(INSTALL_PROJECT) --editable '.[dev]'
	@touch $@
