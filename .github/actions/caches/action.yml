name: Caches
description: Keeps downloads, C++ objects and the tests' XLA programs between runs of a job.

runs:
  using: composite
  steps:
    # Restoring a cache makes every file look used, so each month starts afresh.
    - id: month
      run: echo "name=$(date -u +%Y-%m)" >>"$GITHUB_OUTPUT"
      shell: bash
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/pip
          ~/.cache/huggingface
        key: downloads-${{ github.job }}-${{ steps.month.outputs.name }}-${{ hashFiles('pyproject.toml') }}
        restore-keys: downloads-${{ github.job }}-${{ steps.month.outputs.name }}-
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/ccache
          ~/.cache/portakern-ci
        key: builds-${{ github.job }}-${{ steps.month.outputs.name }}-${{ github.run_id }}
        restore-keys: builds-${{ github.job }}-${{ steps.month.outputs.name }}-
