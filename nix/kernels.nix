# A row's cubins: one derivation per (source, SM), gathered in the layout that crates/nvcc reads.
{ lib, toolchain }:
{
  sm,
  cuda,
  capabilities,
  ...
}:
let
  inherit (toolchain) runCommand;
  toolkit = toolchain.toolkit cuda;
  nvcc = lib.getExe' toolkit.nvcc "nvcc";
  switches = (import ./targets.nix).switchWords capabilities;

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
        bash ${./cubin.sh} ${nvcc} ${lib.escapeShellArgs [ sm switches unit.name unit.source ]} "$out" \
          ${lib.escapeShellArgs unit.flags}
      '';
    };

  units = map compile ((import ./manifest.nix).unitsFor capabilities);

  # The program is told its capabilities by this file, so it cannot differ from its kernels.
  capabilitiesToml = lib.concatLines (
    lib.mapAttrsToList (name: value: "${name} = ${builtins.toJSON value}") capabilities
  );

  kernels = runCommand "kernels-sm${sm}" { inherit units; passthru.tests = { inherit spills; }; } ''
    mkdir -p $out/sm${sm}
    ${nvcc} --version > $out/sm${sm}/nvcc-version
    printf %s ${lib.escapeShellArg capabilitiesToml} > $out/sm${sm}/capabilities.toml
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
