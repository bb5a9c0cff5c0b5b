#!/usr/bin/env bash
# usage: release/new-row.sh PROGRAMS NIX_INSTANTIATE [FLAG]...
#
# Adds a row to a copy of the table, touches nothing else, and looks for it in the flake's packages,
# the workflow's jobs and the targets of ./dev. Nix and Rust must read the same capabilities in it.
# PROGRAMS is the folder with ninfer-release and ninfer-plan. nix/promises.sh goes on to instantiate the packages.
set -euo pipefail
programs=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/.."
cp -r dev nix release "$work"
ln -s "$PWD"/{Cargo.toml,Cargo.lock,crates,tests} "$work"
cd "$work"
# In the freer forms that TOML allows.
cat >>nix/targets.toml <<'ROW'

[sm100a] # B200
platforms = [
  "linux-x86_64", # not "linux-aarch64"
  'windows-x86_64',
]
sm="100a"
cuda = "13.1"
[sm100a.capabilities]
fp8 = true
dependent_launch = true
ROW

# expect WHAT NAMES: the words of the input that name the new row are just these.
expect() {
  local found
  found=$({ grep -oE '[a-z-]*sm100a[a-z0-9_-]*' || true; } | LC_ALL=C sort -u | xargs)
  [[ $found == "$2" ]] || { echo "error: a new row's $1 should be $2, and are ${found:-missing}" >&2; exit 1; }
}

archives="release-sm100a-linux-x86_64 release-sm100a-windows-x86_64"
"${@:2}" --eval --strict --json --expr 'builtins.attrNames ((import ./nix/targets.nix).packagesFor "x86_64-linux" {
    mkEngine = null; mkKernels = null; mkArchive = null; mkImage = null;
  })' | expect packages "image-sm100a kernels-sm100a ninfer-sm100a $archives"
"$programs/ninfer-release" matrix | grep -oE '"package": ?"[^"]*"' | expect jobs "image-sm100a $archives"
{ ./dev release 2>&1 || true; } | expect targets "${archives//release-/}"

for sm in 86 100a; do
  by_nix=$("${@:2}" --eval --expr "with import ./nix/targets.nix; switchWords rows.sm$sm.capabilities")
  by_rust=$("$programs/ninfer-plan" capabilities "$sm")
  [[ $by_nix == "\"$by_rust\"" ]] || { echo "error: for sm_$sm, Nix has $by_nix and Rust $by_rust" >&2; exit 1; }
done
