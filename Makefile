PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/snugfit train examples/tickets.csv --model sentence-transformers/all-MiniLM-L6-v2 \
		--out demo-model --ram 1GiB --overwrite
	$(BIN)/snugfit predict demo-model examples/new_tickets.csv --keep text

# The tests start over a hundred processes, and Python may have been told to save no bytecode.
test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
