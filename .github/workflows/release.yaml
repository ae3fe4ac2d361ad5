# Builds the packages and the container images for a tag like v0.1.0, and attaches them to a draft
# release. This workflow has not been run on GitHub. actionlint checks it, and `make test-packages` runs
# its scripts on x86-64.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  packages:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # Programs that are built on Debian 12 run on it, on anything newer, and in the images' base.
    container: rust:1.95-bookworm
    steps:
    - uses: actions/checkout@v5
    - run: scripts/release/check-tag "$GITHUB_REF_NAME"
    - run: scripts/release/fetch-envoy .tools/bin/envoy
    - run: make package
    - uses: actions/upload-artifact@v5
      with:
        name: packages-${{ matrix.runner }}
        if-no-files-found: error
        path: |
          dist/rouse-*.tar.gz*
          dist/rouse_*.deb*
    # The Wasm module is the same on every machine, so the release has one image of it.
    - if: matrix.runner == 'ubuntu-24.04'
      uses: actions/upload-artifact@v5
      with:
        name: filter
        if-no-files-found: error
        path: dist/rouse_filter.oci.tar*

  images:
    needs: packages
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
    - uses: actions/checkout@v5
    - uses: actions/download-artifact@v6
      with:
        name: packages-${{ matrix.runner }}
        path: dist
    - run: scripts/release/images dist/rouse-*.tar.gz dist/images
    - uses: actions/upload-artifact@v5
      with:
        name: images-${{ matrix.runner }}
        if-no-files-found: error
        path: dist/images

  draft:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
    - uses: actions/checkout@v5
    - uses: actions/download-artifact@v6
      with:
        merge-multiple: true
        path: dist
    - run: scripts/release/publish "$GITHUB_REF_NAME" dist
      env:
        GH_TOKEN: ${{ github.token }}
