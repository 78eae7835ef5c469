name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The CPU build of torch is gigabytes smaller.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: bash .ci/run
      - run: make demo
      - run: make install-check

  elsewhere:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: newest torch, os: ubuntu-latest, python: "3.13", packages: --upgrade torch}
          - {name: macOS on Arm, os: macos-latest, python: "3.12", packages: torch}
          - {name: Windows, os: windows-latest, python: "3.12", packages: torch}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ${{ matrix.packages }} ".[dev]"
      - run: python -m pytest -q

  # The suites that need no other framework, since those have higher floors of their own.
  floors:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: python -m pip install uv
      - run: uv pip install --system --resolution lowest-direct --torch-backend cpu ".[scipy]"
      - run: python -m pip install hypothesis pytest
      - run: python -m pytest -q tests/kernels tests/layers tests/storage tests/diagnostics/test_summary.py
