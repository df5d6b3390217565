PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo docs test benchmark

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto

docs: .venv/installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir .sphinx_cache docs site
	@echo "Open site/index.html"

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks $(OPTIONS)

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[$*]'
	touch $@
