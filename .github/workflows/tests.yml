name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  test:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: Linux x64, runner: ubuntu-24.04, python: "3.11" }
          - { system: Linux ARM64, runner: ubuntu-24.04-arm, python: "3.12" }
          - { system: macOS ARM64, runner: macos-15, python: "3.13" }
          - { system: Windows x64, runner: windows-2025, python: "3.12" }
    env:
      ORT_DISABLE_TELEMETRY: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --no-cache-dir torch==2.13.0 --editable ".[test]"
      - run: python -m tilewright info
      - run: python -m pytest -n auto
