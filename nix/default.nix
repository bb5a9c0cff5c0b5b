# The flake's outputs for one system.
{
  nixpkgs,
  crane,
  system,
  commit,
}:
let
  inherit (nixpkgs) lib;
  targets = import ./targets.nix;
  rows = targets.rowsFor system;
  cudaRows = lib.filterAttrs (_: row: row ? sm) rows;

  toolchain = import ./toolchain.nix { inherit nixpkgs crane system; };
  workspace = import ./workspace.nix { inherit lib toolchain; };
  drivers = import ./drivers.nix { inherit lib toolchain; };
  mkKernels = import ./kernels.nix { inherit lib toolchain; };
  mkEngine = import ./engine.nix { inherit lib toolchain workspace drivers mkKernels; };
  mkShell = import ./shell.nix { inherit lib toolchain workspace drivers; };

  release = import ./release.nix {
    inherit lib toolchain workspace drivers mkKernels commit;
    engine = engines.cpu;
  };
  mkImage =
    name: row: archive:
    import ./image.nix { inherit lib toolchain; } name row (release.unpack name archive);

  packages = targets.packagesFor system {
    inherit mkEngine mkKernels mkImage;
    inherit (release) mkArchive;
  };
  engines = lib.mapAttrs (name: _: packages."ninfer-${name}") rows;
  kernels = lib.mapAttrs (name: _: packages."kernels-${name}") cudaRows;
  prefixed = prefix: lib.mapAttrs' (name: lib.nameValuePair "${prefix}-${name}");

  # The toolkit of the table's first CUDA row, where this system has one.
  anyToolkit = lib.optionalAttrs (cudaRows != { }) {
    inherit (lib.head (lib.attrValues cudaRows)) cuda;
  };
in
{
  packages = packages // {
    default = engines.cpu;
    ninfer-release = release.tool;
    ffmpeg-source = release.ffmpegSource;
    release = release.gather (lib.attrValues (targets.archivesFor system release.mkArchive));
  };

  # `nix run .#ninfer-sm90a` needs no entry: it runs the package's main program.
  apps = lib.genAttrs [ "ninfer-serve" "ninfer-perplexity" ] (program: {
    type = "app";
    program = lib.getExe' engines.cpu program;
    meta.description = "${program} on the CPU";
  });

  devShells = lib.mapAttrs (_: mkShell) rows // {
    default = mkShell anyToolkit;
  };

  checks =
    import ./checks.nix { inherit lib toolchain workspace drivers anyToolkit; }
    // { archive = release.starts packages."release-cpu-${targets.platformOf.${system}}"; }
    // prefixed "spills" (lib.mapAttrs (_: package: package.tests.spills) kernels)
    // prefixed "closure" (lib.mapAttrs (_: package: package.tests.closure) engines);

  mkNinfer =
    row:
    let
      name = if row ? sm then "sm${toString row.sm}" else "cpu";
    in
    mkEngine name (targets.ownRow name row);
}
