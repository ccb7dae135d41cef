# Each target makes its own virtual environment. Choose the interpreter with PYTHON=python3.15.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
RUN := .venv-run-$(VERSION)
DEV := .venv-dev-$(VERSION)

.PHONY: run test notebooks benchmark

run: $(RUN)/ready
	$(RUN)/bin/mcjax train blackjack

test: $(DEV)/ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/pytest -q -n 2 --dist loadfile

notebooks: $(DEV)/ready
	$(DEV)/bin/python notebooks/execute.py

benchmark: $(DEV)/ready
	$(DEV)/bin/pip install -q -e ".[benchmark]"
	$(DEV)/bin/python -m benchmarks.speed

$(RUN)/ready: pyproject.toml
	$(PYTHON) -m venv $(RUN)
	$(RUN)/bin/pip install -q -e .
	touch $@

# Only the data file of icu-sepsis is read, so its dependencies are left out.
$(DEV)/ready: pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -q -e ".[dev]"
	$(DEV)/bin/pip install -q --no-deps icu-sepsis==2.0.1
	touch $@
