PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
CONSTRAINTS := .ci/constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
MEMBERS := core $(wildcard plugins/*)
DEMO_MEMBERS := core plugins/checkpoint plugins/console plugins/csv
METADATA := pyproject.toml $(CONSTRAINTS) $(MEMBERS:=/pyproject.toml)

.PHONY: demo help check test lint format docs dist bench chaos gpu dali slurm constraints

demo: .venv/has-demo  ## Train on digits, kill the run, resume it and compare the weights (the default)
	$(BIN)/python docs/examples/kill_and_resume.py

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "%-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# tests/end_to_end is all slow, and is not named here because even collecting it takes seconds.
check: lint  ## Lint, and run the tests that are not marked slow; ARGS goes to pytest
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal -m "not slow" tests/core tests/plugins $(ARGS)

test: .venv/has-dev  ## Run every test, after downloading a small model and a Visdom server
	$(BIN)/hf download --quiet distilbert/distilgpt2 --include "model.safetensors" --include "*.json" --include merges.txt --exclude "*/*" || echo "No model, so its test will skip."
	.ci/install-visdom 0.2.4 || echo "No Visdom server, so its tests will skip."
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal

lint: .venv/has-dev  ## Check the style, the layering of imports and the types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy --strict $(MEMBERS:=/src) docs/examples/core-plugin-mlflow/src

format: .venv/has-dev  ## Fix the style
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: .venv/has-dev  ## Regenerate docs/api.md, docs/hooks.md and the list of the public interface
	$(BIN)/python tests/support/api_reference.py
	$(BIN)/python tests/support/hook_reference.py
	$(BIN)/python tests/support/public_interface.py

dist: .venv/has-build  ## Build every wheel and sdist into dist/
	rm -rf dist
	set -e; for member in $(MEMBERS); do $(BIN)/python -m build --no-isolation --outdir dist $$member; done

bench: .venv/has-bench  ## Run the benchmarks; ONLY=steps picks a group
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/has-dev  ## Kill runs at random moments, and check each resume
	PYTHONPATH=tests $(BIN)/python -c "from benchmarks import chaos; chaos.main()"

# It builds no .venv, since a machine with a GPU may have no network.
gpu:  ## Run the CUDA tests and benchmarks, in under ten minutes and with no network
	@$(GPU_PYTHON) -P tests/support/gpu_check.py $(ARGS)

dali:  ## Install NVIDIA DALI with micromamba, and run its example
	.ci/run-dali

slurm: .venv/has-dev  ## Try the manual's batch script on a SLURM cluster of one node; needs root
	.ci/run-slurm $(ARGS)

# A local version such as +cpu is one machine's choice, so it is cut off.
constraints: .venv/has-bench  ## Pin what .venv holds in .ci/constraints.txt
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
