#!/usr/bin/env bash
# usage: cubin.sh NVCC SM NAME SOURCE OUT [FLAG]...
#
# Compiles one unit, whose files are in the current folder, to OUT/NAME.{cubin,ptx,log}.
# crates/plan/src/nvcc.rs explains the steps. A test holds the two to the same bytes, since a
# derivation that ran Rust code here would be rebuilt by a Rust edit.
set -euo pipefail
nvcc=$1 sm=$2 name=$3 source=$4 out=$5
shift 5

mkdir -p "$out"
"$nvcc" "$@" -ptx "-arch=compute_$sm" "-Xcicc=--orig_src_path_name=$source" "$source" \
  "-o=$name.ptx" 2>&1 | tee "$out/$name.log"
sed -E '/^\s*\.file/ s#".*/(cuda|include)/#"\1/#' "$name.ptx" >"$out/$name.ptx"
cd "$out"
"$nvcc" "$@" -cubin "-gencode=arch=compute_$sm,code=sm_$sm" "$name.ptx" \
  "-o=$name.cubin" 2>&1 | tee -a "$name.log"
