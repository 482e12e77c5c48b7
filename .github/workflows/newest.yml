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
      - uses: ./.github/actions/caches
      - run: sudo apt-get update -qq && sudo apt-get install -qqy ccache
      - run: pip install -e '.[test]'
        env:
          CMAKE_CXX_COMPILER_LAUNCHER: ccache
          SKBUILD_BUILD_DIR: build/ci
      # pip reports the broken bound, and installs them all the same.
      - run: pip install --upgrade jax jaxlib flax
      - run: portakern info
      - run: portakern generate "What is the capital of France?" | grep Paris
      - run: pytest -n auto -m "not compiles"
        env:
          JAX_COMPILATION_CACHE_DIR: /home/runner/.cache/portakern-ci
          JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS: "0"
