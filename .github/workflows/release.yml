name: release

on:
  push:
    tags: ["release-*"]

permissions: {}

concurrency:
  group: release

env:
  SOURCE_HOST: ${{ vars.SOURCE_HOST }}
  TOOLKIT: ${{ vars.TOOLKIT }}

jobs:
  plan:
    name: List the wheels to gate
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      gates: ${{ steps.plan.outputs.gates }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/prepare
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - id: plan
        run: |
          gates=$(vllm-fork release --plan --github --tag "$GITHUB_REF_NAME" --runner "$DEFAULT" ${GPU:+--runner "$GPU"})
          echo "gates=$gates" >>"$GITHUB_OUTPUT"
        env:
          DEFAULT: ${{ vars.GATE_RUNNER || vars.RUNNER || 'ubuntu-24.04' }}
          GPU: ${{ vars.GPU_RUNNER }}

  gate:
    name: Build and gate ${{ matrix.options }} on ${{ matrix.runner }}
    needs: plan
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.gates) }}
    runs-on: ${{ matrix.runner }}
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
      - if: ${{ matrix.runner == vars.GPU_RUNNER }}
        run: nvidia-smi # Or the gate would fall back on the CPU testbed.
      - run: bash .github/with-secrets xargs vllm-fork prefetch <<<"$OPTIONS"
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          OPTIONS: ${{ matrix.options }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      # Upstream's code runs from here on, so no step gets a secret.
      - run: xargs vllm-fork gate <<<"$OPTIONS"
        env:
          OPTIONS: ${{ matrix.options }}
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        if: ${{ !cancelled() }}
        with:
          name: gate-${{ strategy.job-index }}
          path: dist/gate
          if-no-files-found: ignore

  publish:
    name: Publish
    needs: gate
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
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
      - run: bash .github/with-secrets bash .github/prepare
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: gate-*
          merge-multiple: true
          path: dist/gate
      # Built again where none of upstream's code has run. The verdicts name these very bytes.
      - run: bash .github/with-secrets vllm-fork release --build --github --tag "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      # A private repository can attest only on Enterprise Cloud.
      - if: ${{ vars.ATTEST == 'true' || (vars.ATTEST != 'false' && !github.event.repository.private) }}
        uses: actions/attest-build-provenance@4d101475d8b20a2381f78447822ac1eab6504dd8 # v4.2.2
        with:
          subject-path: dist/release/*/vllm-*
      - run: |
          folder=dist/release/$GITHUB_REF_NAME
          bash .github/with-secrets gh release create "$GITHUB_REF_NAME" "$folder"/* --verify-tag --notes-file "$folder/NOTES.md"
        env:
          GH_TOKEN: ${{ github.token }}
      - if: ${{ vars.PUBLISH_INDEX == 'true' && !github.event.repository.private }}
        uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          path: dist/release/simple

  upload:
    name: Upload the wheels to a package index
    if: ${{ vars.UPLOAD_URL != '' }}
    needs: publish
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: bash .github/with-secrets bash .github/prepare
        env:
          INDEX_URL: ${{ secrets.INDEX_URL }}
          SOURCE_TOKEN: ${{ secrets.SOURCE_TOKEN }}
      - run: bash .github/with-secrets gh release download "$GITHUB_REF_NAME" --pattern '*.whl' --dir dist/upload
        env:
          GH_TOKEN: ${{ github.token }}
      # A company's index takes a password.
      - run: uv publish --trusted-publishing never dist/upload/*.whl # zizmor: ignore[use-trusted-publishing]
        env:
          UV_PUBLISH_PASSWORD: ${{ secrets.UPLOAD_PASSWORD }}
          UV_PUBLISH_URL: ${{ vars.UPLOAD_URL }}
          UV_PUBLISH_USERNAME: ${{ secrets.UPLOAD_USERNAME }}

  index:
    name: Put the index on GitHub Pages
    # A private repository's site would be public, and pip could not follow its links.
    if: ${{ vars.PUBLISH_INDEX == 'true' && !github.event.repository.private }}
    needs: publish
    runs-on: ${{ vars.RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 10
    environment: github-pages
    permissions:
      id-token: write # Pages checks where a deployment comes from.
      pages: write # To deploy.
    steps:
      - uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
