PYTHON ?= python3
BIN := .venv/bin
COUNT ?= 100000
FIRST ?= 0
PROCESSES ?= 1

.PHONY: demo console test test-live simulate proofs diagrams reference bench

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/python -m devtools.demo

console: .venv/installed
	$(BIN)/python -m devtools.console

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal --timeout 300 --every-row

test-live: .venv/installed
	$(BIN)/pytest --verbose -m live

simulate: .venv/installed
	$(BIN)/python -m devtools.simulation --count $(COUNT) --first $(FIRST) --processes $(PROCESSES)

proofs: .venv/installed
	$(BIN)/python -m devtools.proofs.faults
	$(BIN)/python -m devtools.proofs --first $(FIRST)

diagrams: .venv/installed
	$(BIN)/python -m devtools.diagrams

reference: .venv/installed
	$(BIN)/python -m devtools.reference
	$(BIN)/python -m devtools.line_table

bench: .venv/installed
	$(BIN)/python -m benchmarks $(PARTS)
