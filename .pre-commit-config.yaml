# The hooks run the tools of the `dev` extra, so they have the same versions as CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: unsupported
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^keras_maxout.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: import contracts
        entry: lint-imports
        language: unsupported
        files: ^(keras_maxout.*\.py|setup\.cfg)$
        pass_filenames: false
