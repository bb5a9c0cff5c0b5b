#!/usr/bin/env bash
# usage: nix/promises.sh [NIX FLAG]...
#
# Shows what each kind of edit rebuilds, by comparing derivation paths in a copy of the checkout, and
# that another flake can consume this one. It builds nothing, but needs the flake's inputs.
set -euo pipefail
flags=("$@")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/ninfer" "$work/consumer"
cd "$(dirname "$0")/.."
git ls-files -z | tar c --null -T - | tar x -C "$work/ninfer"
cd "$work/ninfer"
git init -q
git add -A

# Every derivation that these outputs need.
graph() {
  nix path-info --derivation --recursive --quiet --quiet "${flags[@]}" "${@/#/.#}" | grep '\.drv$' | sort
}

# The names of those that are not in the graph $1, but for source trees, which compile nothing.
new_since() {
  comm -13 "$1" - | sed -E 's/^[^-]*-//; s/(-[0-9]+\.[0-9]+\.[0-9]+)?\.drv$//; /^source$/d' |
    LC_ALL=C sort | xargs
}

expect() {
  printf '%-24s %s\n' "$1:" "${2:-nothing}"
  [[ $2 == "$3" ]] || { echo "error: expected ${3:-nothing}" >&2; exit 1; }
}

# edit WHAT FILE REBUILT: a line more in FILE rebuilds just those, of what $outputs need.
edit() {
  local rebuilt
  graph "${outputs[@]}" >"$work/before"
  echo >>"$2"
  rebuilt=$(graph "${outputs[@]}" | new_since "$work/before")
  expect "$1" "$rebuilt" "$3"
}

system=x86_64-linux
# units FUNCTION SM: what that Nix function makes of the SM's units.
units() {
  nix eval --raw --impure --expr \
    "toString ($1 ((import ./nix/manifest.nix).unitsFor (import ./nix/targets.nix).rows.sm$2.capabilities))"
}
unit=$(units '(units: (builtins.head units).name)' 120a)
source=$(units '(units: (builtins.head units).source)' 120a)
checks=$(nix eval --raw --quiet --quiet "${flags[@]}" ".#checks.$system" \
  --apply "checks: toString (map (name: \"checks.$system.\${name}\") (builtins.attrNames checks))")

read -ra outputs <<<"$checks devShells.$system.default"
edit "the README" README.md ""

outputs=("packages.$system.ninfer-cpu" "packages.$system.ninfer-sm120a")
edit "a test" crates/plan/tests/matrix.rs ""
edit "the program" crates/ninfer/src/main.rs "ninfer-cpu ninfer-sm120a"
edit "a library crate" crates/program/src/lib.rs "ninfer-cpu ninfer-libraries-build ninfer-sm120a"
edit "a WGSL kernel" kernels/wgsl/norm.wgsl "ninfer-cpu ninfer-libraries-build ninfer-sm120a"
edit "a kernel" "kernels/$source" "kernel-$unit-sm120a kernels-sm120a ninfer-sm120a"

graph "packages.$system.ninfer-sm120a" >"$work/before"
rebuilt=$(graph "packages.$system.ninfer-sm86" | new_since "$work/before")
kernels=$(units 'map (unit: "kernel-" + unit.name + "-sm86")' 86 | xargs -n 1 | LC_ALL=C sort | xargs)
expect "a second SM" "$rebuilt" "$kernels kernels-sm86 ninfer-sm86"

graph "packages.$system.release-sm86-linux-x86_64" "packages.$system.release-cpu-windows-x86_64" >"$work/before"
rebuilt=$(graph "packages.$system.release-sm86-windows-x86_64" | new_since "$work/before")
expect "a second OS" "$rebuilt" release-sm86-windows-x86_64

# cudarc is a free Rust crate, and needs no toolkit.
cuda=$(graph "packages.$system.ninfer-cpu" "packages.$system.image-cpu" | sed -En '/-cudarc-/d; /-(cuda|nvcc)[^/]*$/p')
expect "CUDA in the CPU package" "$cuda" ""

printf '[sm100a]\nplatforms = ["linux-x86_64", "windows-x86_64"]\nsm = "100a"\ncuda = "13.1"\n' >>nix/targets.toml
rebuilt=$(graph "packages.$system."{ninfer-sm100a,image-sm100a,release} | new_since /dev/null)
expect "a new row" "$(grep -oE '(ninfer|release|image-root)-sm100a[^ ]*' <<<"$rebuilt" | uniq | xargs)" \
  "image-root-sm100a ninfer-sm100a release-sm100a-linux-x86_64 release-sm100a-windows-x86_64"

cat >"$work/consumer/flake.nix" <<EOF
{
  inputs.ninfer.url = "git+file://$work/ninfer";
  inputs.nixpkgs.follows = "ninfer/nixpkgs";
  outputs = { nixpkgs, ninfer, ... }:
    let
      pkgs = import nixpkgs { system = "$system"; overlays = [ ninfer.overlays.default ]; };
      own = ninfer.lib.mkNinfer { system = "$system"; sm = "80"; cuda = "12.8"; };
    in
    { names = toString (map (it: builtins.seq it.drvPath it.pname) [ pkgs.ninfer-cpu pkgs.ninfer-sm89 own ]); };
}
EOF
# The consumer reaches this flake's inputs by another name.
for i in "${!flags[@]}"; do
  [[ ${flags[i]} != --override-input ]] || flags[i + 1]=ninfer/${flags[i + 1]}
done
names=$(nix eval --raw --quiet --quiet "${flags[@]}" "path:$work/consumer#names")
expect "another flake" "$names" "ninfer-cpu ninfer-sm89 ninfer-sm80"
