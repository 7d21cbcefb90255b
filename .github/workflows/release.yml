name: release

on:
  push:
    tags: ["release-*"]

permissions: {}

concurrency:
  group: release

env:
  TOOLKIT: ${{ vars.TOOLKIT }}

jobs:
  gate:
    name: Build and gate
    strategy:
      matrix:
        # GPU_RUNNER is the label of a runner that has a GPU, if the repository has one.
        runner: ${{ fromJSON(vars.GPU_RUNNER && format('["ubuntu-24.04", "{0}"]', vars.GPU_RUNNER) || '["ubuntu-24.04"]') }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 300
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/prepare engine
      - if: ${{ matrix.runner == vars.GPU_RUNNER }}
        run: nvidia-smi # Or the gate would fall back on the CPU testbed.
      - run: vllm-fork gate
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        if: ${{ !cancelled() }}
        with:
          name: gate-${{ strategy.job-index }}
          path: dist/gate
          if-no-files-found: ignore

  publish:
    name: Attest and publish
    needs: gate
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      attestations: write # To store the attestation.
      contents: write # To create the release.
      id-token: write # To sign the attestation.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # The tags tell which release numbers are used.
          persist-credentials: false
      - run: bash .github/prepare
      # Built again where none of upstream's code has run. The verdicts name these very bytes.
      - run: vllm-fork build
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: gate-*
          merge-multiple: true
          path: dist/gate
      - run: vllm-fork release --github --tag "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/attest-build-provenance@4d101475d8b20a2381f78447822ac1eab6504dd8 # v4.2.2
        with:
          subject-path: dist/release/release-*/*.whl
      - run: gh release create "$GITHUB_REF_NAME" dist/release/release-*/* --verify-tag --notes-file dist/release/release-*/NOTES.md
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          path: dist/release/simple

  index:
    name: Put the index on GitHub Pages
    if: ${{ vars.PUBLISH_INDEX == 'true' }}
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: github-pages
    permissions:
      id-token: write # Pages checks where a deployment comes from.
      pages: write # To deploy.
    steps:
      - uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
