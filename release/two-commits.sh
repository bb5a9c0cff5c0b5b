#!/usr/bin/env bash
# Tests that ./dev release does not list an earlier commit's archive under a later commit.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo '{ "commit": "earlier" }' >"$work/manifest.json"
touch "$work"/ninfer-1-{cpu-linux-x86_64.tar.xz,cpu-windows-x86_64.zip}

said=$(NINFER_COMMIT=later "$(dirname "$0")/../dev" release cpu-linux-x86_64 --out "$work" 2>&1) || true
[[ $said == *"another commit's ninfer-1-cpu-windows-x86_64.zip;"* ]] ||
  { echo "error: a folder of two commits should be refused, and ./dev said: $said" >&2; exit 1; }
