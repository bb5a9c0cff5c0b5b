# A row's cubins: one derivation per (source, SM), gathered in the layout that crates/nvcc reads.
{ lib, toolchain }:
{ sm, cuda, ... }:
let
  inherit (toolchain) runCommand;
  toolkit = toolchain.toolkit cuda;
  nvcc = lib.getExe' toolkit.nvcc "nvcc";

  compile =
    unit:
    toolkit.stdenv.mkDerivation {
      name = "kernel-${unit.name}-sm${sm}";
      src = lib.fileset.toSource {
        root = ../kernels;
        fileset = lib.fileset.unions (map (lib.path.append ../kernels) unit.files);
      };
      # Hardening flags are for host code, and would change what the device compiler is given.
      hardeningDisable = [ "all" ];
      dontFixup = true;
      installPhase = ''
        bash ${./cubin.sh} ${nvcc} ${lib.escapeShellArgs [ sm unit.name unit.source ]} "$out" \
          ${lib.escapeShellArgs unit.flags}
      '';
    };

  units = map compile ((import ./manifest.nix).unitsFor sm);

  kernels = runCommand "kernels-sm${sm}" { inherit units; passthru.tests = { inherit spills; }; } ''
    mkdir -p $out/sm${sm}
    ${nvcc} --version > $out/sm${sm}/nvcc-version
    for unit in $units; do ln -s $unit/* $out/sm${sm}; done
  '';

  spills = runCommand "spills-sm${sm}" { } ''
    if grep -R --include='*.log' . ${kernels}; then
      echo "kernels must compile without spills or other warnings" >&2
      exit 1
    fi
    touch $out
  '';
in
kernels
