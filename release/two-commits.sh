#!/usr/bin/env bash
# usage: release/two-commits.sh VERSION
#
# Tests that ./dev release does not list an earlier commit's archive under a later commit, and that
# ./dev reproduce wants the archives that it is to compare. Each is refused before anything is built.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/.."
version=$1

# refused WORDS ARGUMENT...
refused() {
  local said
  said=$(NINFER_COMMIT=later ./dev "${@:2}" 2>&1) || true
  [[ $said == *"$1"* ]] || { echo "error: ./dev ${*:2} should say \"$1\", and said: $said" >&2; exit 1; }
}

touch "$work/ninfer-$version-"{cpu-linux-x86_64.tar.xz,cpu-windows-x86_64.zip}
# A run that was cut short leaves no manifest.
refused "made ninfer-$version-cpu-windows-x86_64.zip;" release cpu-linux-x86_64 --out "$work"
echo '{ "commit": "earlier" }' >"$work/manifest.json"
refused "made ninfer-$version-cpu-windows-x86_64.zip;" release cpu-linux-x86_64 --out "$work"
touch "$work/ninfer-0.0.0-cpu-linux-x86_64.tar.xz"
refused "made ninfer-0.0.0-cpu-linux-x86_64.tar.xz;" release cpu-{linux,windows}-x86_64 --out "$work"
refused "has no ninfer-$version-sm86-windows-x86_64.zip" reproduce sm86-windows-x86_64 --against "$work"
