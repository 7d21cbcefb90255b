name: ci

on:
  pull_request:
  workflow_dispatch: # The nightly starts it this way for its own pull request.

permissions: {}

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

env:
  SOURCE_HOST: ${{ vars.SOURCE_HOST }}
  TOOLKIT: ${{ vars.TOOLKIT }}

jobs:
  # GitHub shows a dispatched run on no pull request, so this job and the last give it a status.
  announce:
    name: Show the run on its pull request
    if: ${{ github.event_name == 'workflow_dispatch' }}
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 10
    permissions:
      contents: read
      statuses: write # To mark the commit as being tested.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/commit-status pending
        env:
          GH_TOKEN: ${{ github.token }}

  test:
    name: Lint, types and tests
    runs-on: ${{ vars.GATE_RUNNER || vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 300
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/prepare engine
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - run: bash .github/with-secrets vllm-fork prefetch
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      # Upstream's code runs from here on, so no step gets a secret.
      - run: if [ -f .ci/run ]; then .ci/run; else vllm-fork sync --check && vllm-fork gate; fi
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: dist/gate
          if-no-files-found: ignore

  report:
    name: Show the result on its pull request
    if: ${{ always() && github.event_name == 'workflow_dispatch' }}
    needs: [announce, test]
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 10
    permissions:
      contents: read
      statuses: write # To mark the commit as passed or failed.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/commit-status "$RESULT"
        env:
          GH_TOKEN: ${{ github.token }}
          RESULT: ${{ needs.test.result }}
