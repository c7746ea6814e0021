# The default tests on every supported system, and on the oldest and newest Python and dependencies.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, ${{ matrix.resolution }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.14"]
        resolution: [highest]
        include:
          - { os: ubuntu-24.04, python: "3.10", resolution: lowest-direct }
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep line endings as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: |
          python -m pip install uv
          uv pip install --system --resolution ${{ matrix.resolution }} -e ".[constrain,server]"
          uv pip install --system -e ".[test]"
      - run: python -m pytest -n auto

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[test,lint]"
      - run: ruff check . && ruff format --check . && mypy
