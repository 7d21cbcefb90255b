name: nightly

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: nightly

env:
  SOURCE_HOST: ${{ vars.SOURCE_HOST }}
  TOOLKIT: ${{ vars.TOOLKIT }}

jobs:
  try:
    name: Rebase, build, check types and gate
    runs-on: ${{ vars.GATE_RUNNER || vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 300
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # The tags tell which release numbers are used.
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/prepare engine
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - run: bash .github/with-secrets vllm-fork nightly rebase
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      # Upstream's code runs from here on, so no step gets a secret.
      - run: vllm-fork nightly test
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: nightly
          path: dist/nightly
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: gate
          path: dist/gate
          if-no-files-found: ignore

  publish:
    name: Open or update the pull request or the issue
    needs: try
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 20
    permissions:
      actions: write # To start ci on the pull request.
      contents: write # To push its branch.
      issues: write # To report a conflict or a failed check.
      pull-requests: write # To propose the rebase.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/prepare
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          name: nightly
          path: dist/nightly
      - run: bash .github/with-secrets vllm-fork nightly publish
        env:
          GH_TOKEN: ${{ github.token }}
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
