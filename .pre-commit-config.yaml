# Run ./build.sh harness first. These are CI's own pinned tools, and none parses code with the Python that runs it:
# ruff takes its target version from pyproject.toml. Hooks such as check-ast would pass on one machine and fail on another.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check --force-exclude
        language: system
        types: [python]
      - id: shellcheck
        name: shellcheck
        entry: .venv/bin/shellcheck
        language: system
        types: [shell]
