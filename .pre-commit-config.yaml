# The hooks use the tools in .venv, so they need no network and match `make lint`.
# To turn them on: `make lint`, which builds .venv, and then `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: /src/.*\.py$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: sh -c '.venv/bin/mypy --strict core/src plugins/*/src docs/examples/*/src'
        language: system
        files: /src/.*\.py$
        pass_filenames: false
