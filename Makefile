PYTHON ?= python3
VENV ?= .venv
TIME ?= 45m
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: run measure test test-all lint notebook setup

run: setup
	$(VENV)/bin/tune fmha --hd 64 --seq 4096

measure: setup
	$(VENV)/bin/tune qualify --time $(TIME) --out qualify.tar.gz

# Each test process has a core, so torch must start no threads of its own.
test test-all: export OMP_NUM_THREADS = 1

test: setup
	$(VENV)/bin/pytest --numprocesses auto --dist worksteal -m "not slow"

test-all: setup
	$(VENV)/bin/pytest --numprocesses auto --dist worksteal

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

notebook: setup
	$(PIP) --editable '.[notebook]'
	$(VENV)/bin/jupyter lab dashboards/results.ipynb

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[dev,fa4]'
	touch $@
