name: Check

on:
  push:
    branches: ["**"]
  pull_request:
  # The release workflow calls this one for a tag.
  workflow_call:

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

jobs:
  flake:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
        with:
          cache-url: ${{ vars.NIX_CACHE_URL }}
          cache-key: ${{ vars.NIX_CACHE_PUBLIC_KEY }}
      - run: nix flake check --keep-going --print-build-logs
      - name: What each edit rebuilds, and use from another flake
        run: nix/promises.sh

  metal:
    # A release has no archive for macOS, so it does not wait for a runner's virtual GPU.
    if: github.ref_type != 'tag'
    runs-on: macos-15
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: OpenSSL, which curl's bindings link
        run: brew list openssl@3 >/dev/null || brew install openssl@3
      - run: cargo build --locked --release -p ninfer --no-default-features --features metal
      - run: target/release/ninfer doctor --self-test --backend metal

  policy:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
      - name: Licences and sources
        run: nix shell --inputs-from . nixpkgs#cargo nixpkgs#rustc nixpkgs#cargo-deny -c cargo deny --locked check licenses sources bans
      - name: Workflows
        run: nix run --inputs-from . nixpkgs#actionlint
