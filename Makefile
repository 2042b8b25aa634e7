PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
# Two workers with a thread each beat one with two, and stay within a laptop's memory.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: lab check test test-slow lint notebooks recordings matrix release bench

lab: .venv/.lab  ## set up, and open the notebooks in JupyterLab
	$(BIN)/mmlab lab notebooks

check: lint  ## the linters and the unit tests, offline
	HF_HUB_OFFLINE=1 $(PYTEST) --dist load tests/unit

test: .venv/.dev  ## set up, and run the tests, every notebook among them
	$(PYTEST) --no-loadscope-reorder

test-slow: .venv/.dev  ## random requests, random commands and every family on real vLLM; triage on Gemma 270M
	$(PYTEST) --dist load -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.dev  ## refresh the outputs stored in the notebooks, and the README's pictures
	$(BIN)/python scripts/notebooks.py
	$(BIN)/python -m scripts.screenshots

recordings: .venv/.dev  ## remake the recorded run, the bisect and the example reports in data/
	$(BIN)/python scripts/record_lab.py
	$(BIN)/python scripts/record_pages.py
	$(BIN)/python scripts/record_reports.py
	$(BIN)/python -m tests.support.scheduler_server

matrix: .venv/.dev  ## rerun the release matrix on real vLLM, into data/matrix.json
	$(BIN)/python scripts/record_matrix.py

release: .venv/.dev  ## make release V=0.37.0: record a new vLLM release, and print what changed
	$(BIN)/python scripts/add_release.py $(V)

bench: .venv/.dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mmlab needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[lab,transformers]'
	$(BIN)/python -m compileall -q mmlab
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[lab,transformers,dev]'
	$(BIN)/python -m compileall -q mmlab
	touch $@ .venv/.lab
