PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE  # Without bytecode, every start takes seconds longer.

.PHONY: demo test test-fast test-bounds kafka bench lint format type check pin

demo: .venv/.runs
	$(BIN)/driftband demo

test: .venv/.develops
	$(BIN)/pytest

test-fast: .venv/.develops
	$(BIN)/pytest -m "not servers and not torch"

# A cached kernel has no bounds checks, so the cache must start empty.
test-bounds: .venv/.develops
	cache=$$(mktemp -d) && trap 'rm -rf $$cache' EXIT && \
		NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$$cache $(BIN)/pytest -q -p no:cacheprovider \
		--basetemp=$$cache/tests -m "not servers and not torch" tests/conformal tests/test_auto.py \
		tests/models tests/streams/engine tests/streams/codecs tests/streams/checkpoint

kafka:
	@exec $(PYTHON) tools/broker.py

bench: .venv/.develops
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks $(ONLY)

lint: .venv/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: .venv/.develops
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

type: .venv/.develops
	$(BIN)/pyright

check: lint type test

pin: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --group peers \
		--upgrade --universal --no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.runs: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/.develops: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable ".[torch,spci]" --group dev
	touch $@
