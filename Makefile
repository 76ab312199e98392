PYTHON ?= python3
BIN := .venv/bin
CONSTRAINTS := .ci/constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
MEMBERS := core $(wildcard plugins/*)
DEMO_MEMBERS := core plugins/checkpoint plugins/console plugins/csv
METADATA := pyproject.toml $(CONSTRAINTS) $(MEMBERS:=/pyproject.toml)

.PHONY: demo test lint format dist bench chaos dali constraints

demo: .venv/has-demo
	$(BIN)/python docs/examples/kill_and_resume.py

test: .venv/has-dev
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include "model.safetensors" --include "*.json" --include merges.txt --exclude "*/*" || echo "No model, so its test will skip."
	.ci/install-visdom 0.2.4 || echo "No Visdom server, so its tests will skip."
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict $(MEMBERS:=/src) docs/examples/core-plugin-mlflow/src

format: .venv/has-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

dist: .venv/has-build
	rm -rf dist
	set -e; for member in $(MEMBERS); do $(BIN)/python -m build --no-isolation --outdir dist $$member; done

bench: .venv/has-bench
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/has-dev
	PYTHONPATH=tests $(BIN)/python -c "from benchmarks import chaos; chaos.main()"

dali:
	.ci/run-dali

# Pins what the environment holds now. A local version such as +cpu is this machine's choice.
constraints: .venv/has-bench
	$(BIN)/python -m pip freeze --all --exclude-editable | sed 's/+.*//' > $(CONSTRAINTS)

.venv/has-pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	touch $@

.venv/has-build: .venv/has-pip $(METADATA)
	$(INSTALL) build editables hatchling
	touch $@

.venv/has-demo: .venv/has-build
	$(INSTALL) --no-build-isolation --group demo $(DEMO_MEMBERS:%=--editable %)
	touch $@

.venv/has-dev: .venv/has-demo
	$(INSTALL) --no-build-isolation --group dev $(MEMBERS:%=--editable %)
	touch $@

.venv/has-bench: .venv/has-dev
	$(INSTALL) --group bench
	touch $@
