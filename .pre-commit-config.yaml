repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, shellcheck, import-linter and mypy
        entry: .ci/lint
        language: script
        pass_filenames: false
