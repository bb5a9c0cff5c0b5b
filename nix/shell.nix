# A shell in which plain cargo works, and its tests find software drivers.
# With a toolkit it has nvcc, and with an SM it sets NINFER_SM.
{
  lib,
  toolchain,
  workspace,
  drivers,
}:
row:
let
  toolkit = toolchain.toolkit row.cuda;
  # `./dev kernels` looks for nvdisasm beside nvcc.
  compilers = toolchain.runCommand "cuda-compilers" { } ''
    mkdir -p $out/bin
    cp ${lib.getExe' toolkit.nvcc "nvcc"} $out/bin
    ln -s ${lib.getExe' toolkit.nvdisasm "nvdisasm"} $out/bin
  '';
  stdenv = if row ? cuda then toolkit.stdenv else toolchain.stdenv;
in
(toolchain.mkShell.override { inherit stdenv; }) {
  inherit (workspace.common) buildInputs;
  packages = workspace.common.nativeBuildInputs ++ toolchain.rust ++ lib.optional (row ? cuda) compilers;
  # As in the kernels' derivations, so that the cubins are the same.
  hardeningDisable = [ "all" ];
  shellHook = drivers.useSoftware;
  env =
    lib.optionalAttrs (row ? cuda) { NINFER_NVCC = "${compilers}/bin/nvcc"; }
    // lib.optionalAttrs (row ? sm) { NINFER_SM = row.sm; };
}
