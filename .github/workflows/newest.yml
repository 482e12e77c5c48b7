# Tries the newest jax and Flax, past the bound in pyproject.toml. See CONTRIBUTING.md.
name: Newest releases

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      - run: pip install -e '.[test]'
      # pip reports the broken bound, and installs them all the same.
      - run: pip install --upgrade jax jaxlib flax
      - run: portakern info
      - run: portakern generate "What is the capital of France?" | grep Paris
      - run: pytest -n auto -m "not compiles"
