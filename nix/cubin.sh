#!/usr/bin/env bash
# usage: cubin.sh NVCC SM CAPABILITIES NAME SOURCE OUT [FLAG]...
#
# Compiles one unit, whose files are in the current folder, to OUT/NAME.{cubin,ptx,log}.
# CAPABILITIES is one argument, such as "fp8=1 wgmma=0", which `ninfer-plan capabilities SM` prints.
# crates/plan/src/nvcc.rs explains the steps. A test holds the two to the same bytes, since a
# derivation that ran Rust code here would be rebuilt by a Rust edit.
set -euo pipefail
nvcc=$1 sm=$2 name=$4 source=$5 out=$6
read -ra capabilities <<<"${3^^}"
shift 6

mkdir -p "$out"
"$nvcc" "$@" "${capabilities[@]/#/-DHAS_}" -ptx "-arch=compute_$sm" \
  "-Xcicc=--orig_src_path_name=$source" "$source" "-o=$name.ptx" 2>&1 | tee "$out/$name.log"
sed -E '/^\s*\.file/ s#".*/(cuda|include)/#"\1/#' "$name.ptx" >"$out/$name.ptx"
cd "$out"
"$nvcc" "$@" -cubin "-gencode=arch=compute_$sm,code=sm_$sm" "$name.ptx" \
  "-o=$name.cubin" 2>&1 | tee -a "$name.log"
