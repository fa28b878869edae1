# Every target sets up what it needs in .venv. Only Rust, a C compiler and Python 3.11+ must exist.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python compiles the few modules that it imports far sooner than pip compiles all of them.
INSTALL ?= $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PYO3_PYTHON := $(CURDIR)/$(BIN)/python
# Many tests wait for processes or servers, so there are more at once than a small machine has cores.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
OLDEST_PILLOW := $(VENV)/pillow-11.0.0
SKIPPED := target/skipped-tests.txt
data = $(if $(DATA),"$(DATA)")

.PHONY: demo test test-rest test-all soak lint fuzz bench peers develop develop-release generate format wheel clean
.NOTPARALLEL:

demo: develop $(VENV)/has-demo
	$(BIN)/python examples/demo.py $(data)

test: lint develop
	FEEDLINE_CACHE_DIR=$(CURDIR)/target/tmp/cache cargo test --locked --profile quick --workspace
	rm -f $(SKIPPED)
	$(PYTEST) --log-skipped=$(SKIPPED) --hypothesis-profile=quick --frameworks=without
	$(PYTEST) --log-skipped=$(SKIPPED) --hypothesis-profile=quick --frameworks=with
	$(PYTEST) -n 0 -m alone

# The tests marked `heavy` (slow ones, frameworks, servers, Ray, the browser, the benchmarks), those
# that `make test` has skipped, and the property tests with four times as many examples.
test-rest: develop $(VENV)/has-frameworks $(OLDEST_PILLOW)
	$(PYTEST) --dist loadgroup -m 'not alone' --heavy-and=$(SKIPPED) --frameworks=without
	$(PYTEST) --dist loadgroup -m 'not alone' --heavy-and=$(SKIPPED) --frameworks=with
	PYTHONPATH=$(OLDEST_PILLOW) $(PYTEST) -n 0 tests/test_deferred_pillow.py

test-all: test test-rest

# Twenty minutes of training under faults, or as many as ARGS="--minutes 60" says.
soak: develop $(VENV)/has-test
	$(BIN)/python tests/soak.py $(ARGS)

lint: $(VENV)/has-test
	cargo fmt --all --check
	cargo clippy --locked --profile quick --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# Needs cargo-fuzz and a C++ compiler. The parsers are safe Rust, so no sanitizer slows them.
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 600
fuzz: develop $(VENV)/has-test
	$(BIN)/python fuzz/seeds.py
	for target in $(FUZZ_TARGETS); do fuzz/run $$target $(FUZZ_SECONDS) || exit 1; done

# Runs beside whichever peers are installed; `make peers` installs them all.
bench: develop-release $(VENV)/has-bench
	$(BIN)/python benches/run.py $(data) $(ARGS)

peers: $(VENV)/has-peers

develop: $(VENV)/has-build
	$(BIN)/maturin develop --locked --profile quick

develop-release: $(VENV)/has-build
	$(BIN)/maturin develop --locked --release

generate: develop $(VENV)/has-frameworks
	$(BIN)/python tools/generate_ops.py
	$(BIN)/python tools/surface.py

format: $(VENV)/has-test
	cargo fmt --all
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

wheel: $(VENV)/has-build
	$(BIN)/maturin build --locked --release --out dist

clean:
	rm -rf target dist $(VENV) python/feedline/*.so

$(VENV)/ready:
	@command -v cargo >/dev/null || { echo "Rust is missing: see https://rustup.rs"; exit 2; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is older than 3.11: run make PYTHON=/path/to/a/newer/python"; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	@touch $@

# The oldest version that worker processes accelerate. The newest is in the `test` group.
$(VENV)/pillow-%: | $(VENV)/ready
	$(INSTALL) --quiet --target $@ pillow==$*

# A dependency group of pyproject.toml.
$(VENV)/has-%: pyproject.toml $(VENV)/ready
	$(INSTALL) --quiet --group build --group $*
	@touch $@
