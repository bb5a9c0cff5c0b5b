# docs/releasing.md says what this needs and what it publishes.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    uses: ./.github/workflows/check.yml

  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.matrix.outputs.json }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
        with:
          cache-url: ${{ vars.NIX_CACHE_URL }}
          cache-key: ${{ vars.NIX_CACHE_PUBLIC_KEY }}
      - run: nix build .#ninfer-release --out-link tool
      - name: The tag is the version
        run: test "$(tool/bin/ninfer-release --version)" = "ninfer-release ${GITHUB_REF_NAME#v}"
      - name: A job for each target of nix/targets.toml
        id: matrix
        run: |
          json=$(tool/bin/ninfer-release matrix)
          echo "json=$json" >>"$GITHUB_OUTPUT"

  # Each archive is built on two machines, and neither takes anything of ours from a cache.
  archive:
    needs: plan
    name: ${{ matrix.archive.target }}, ${{ matrix.copy }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        archive: ${{ fromJSON(needs.plan.outputs.matrix).archives }}
        copy: [first, second]
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
      - name: Build
        env:
          PACKAGE: ${{ matrix.archive.package }}
          # Nix builds in /build, unless it is told otherwise.
          FOLDER: ${{ matrix.copy == 'first' && '/build' || '/another-folder' }}
        run: |
          nix build ".#$PACKAGE" --option sandbox-build-dir "$FOLDER" --print-build-logs
          cp -rL --no-preserve=mode result out
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ matrix.copy }}-${{ matrix.archive.target }}
          path: out/ninfer-*
          if-no-files-found: error
          compression-level: 0

  publish:
    needs: [check, archive]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
        with:
          cache-url: ${{ vars.NIX_CACHE_URL }}
          cache-key: ${{ vars.NIX_CACHE_PUBLIC_KEY }}
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: first-*
          merge-multiple: true
          path: ${{ runner.temp }}/first
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: second-*
          merge-multiple: true
          path: ${{ runner.temp }}/second
      - name: Build the tool
        run: echo "$(nix build .#ninfer-release --no-link --print-out-paths)/bin" >>"$GITHUB_PATH"
      - name: Compare the two builds
        run: ninfer-release compare "$RUNNER_TEMP/first" "$RUNNER_TEMP/second"
      - name: Add the sources that the LGPL asks for, and list everything
        run: |
          nix build .#ffmpeg-source --out-link ffmpeg
          cp -L --no-preserve=mode ffmpeg/* "$RUNNER_TEMP/first"
          git archive --prefix "ninfer-${GITHUB_REF_NAME#v}/" -o "$RUNNER_TEMP/first/ninfer-${GITHUB_REF_NAME#v}-source.tar.gz" HEAD
          ninfer-release manifest "$RUNNER_TEMP/first" --commit "$(git rev-parse HEAD)" --report release/reports
      - name: Sign, and verify with the key that users have
        env:
          SECRET_KEY: ${{ secrets.MINISIGN_SECRET_KEY }}
          NINFER_SIGNING_PASSWORD: ${{ secrets.MINISIGN_PASSWORD }}
          PUBLIC_KEY: ${{ vars.MINISIGN_PUBLIC_KEY }}
        run: |
          ninfer-release sign "$RUNNER_TEMP/first" --key <(printf '%s\n' "$SECRET_KEY")
          ninfer-release verify "$RUNNER_TEMP/first" --key "$PUBLIC_KEY"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RUNNER_TEMP"/first/*

  image:
    needs: [plan, publish]
    name: ${{ matrix.image.package }}, ${{ matrix.image.platform }}
    runs-on: ${{ matrix.image.runner }}
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        image: ${{ fromJSON(needs.plan.outputs.matrix).images }}
    env:
      PACKAGE: ${{ matrix.image.package }}
      ROW: ${{ matrix.image.row }}
      PLATFORM: ${{ matrix.image.platform }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/nix
        with:
          cache-url: ${{ vars.NIX_CACHE_URL }}
          cache-key: ${{ vars.NIX_CACHE_PUBLIC_KEY }}
      - name: Build and start
        run: |
          nix build ".#$PACKAGE" --print-build-logs
          docker load --input result
          docker run --rm "ninfer:${GITHUB_REF_NAME#v}-$ROW" doctor --self-test --backend cpu
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          name="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ROW-$PLATFORM"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag "ninfer:${GITHUB_REF_NAME#v}-$ROW" "$name"
          docker push "$name"
