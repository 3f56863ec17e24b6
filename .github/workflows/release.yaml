name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/release check "$GITHUB_REF_NAME"
      - if: vars.REGISTRY_HOST == ''
        run: echo "::error::Set the variable REGISTRY_HOST, as CONTRIBUTING.md says." && exit 1

  ci:
    needs: version
    uses: ./.github/workflows/ci.yaml

  binary:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # Debian 12, so that the binary needs no glibc newer than 2.36.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/release binary
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error

  publish:
    needs: [ci, binary]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
      # The signatures name this workflow, so there is no key to keep.
      id-token: write
    env:
      REGISTRY_HOST: ${{ vars.REGISTRY_HOST }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: binary-*
          merge-multiple: true
          path: dist
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/release sbom
      - name: Log in to the registry
        env:
          TOKEN: ${{ github.token }}
        run: docker login "$REGISTRY_HOST" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: scripts/release push "$REGISTRY_HOST/$GITHUB_REPOSITORY"
        env:
          SOURCE_URL: ${{ github.server_url }}/${{ github.repository }}
      - run: scripts/release sign
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: scripts/release notes | gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file -
