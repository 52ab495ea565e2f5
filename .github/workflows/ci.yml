name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # .ci/run needs both on PATH. The last one is `python3`.
          python-version: |
            3.12
            3.11
      - run: .ci/run
