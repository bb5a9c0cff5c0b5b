# The checks that belong to no one row. None needs a GPU, a model or the network.
{
  lib,
  toolchain,
  workspace,
  drivers,
  anyToolkit,
}:
let
  inherit (toolchain) crane runCommand;

  common = workspace.common // {
    pname = "ninfer-workspace";
    # The profile that keeps assertions and overflow checks.
    CARGO_PROFILE = "dev";
    cargoExtraArgs = "--locked --workspace";
  };
  dependencies = crane.buildDepsOnly (
    common
    // {
      dummySrc = workspace.stubbedExcept [ ];
      # The test build that follows compiles all that is needed.
      cargoBuildCommand = "true";
    }
  );
  cargoCheck =
    builder: args:
    builder (
      common
      // {
        src = workspace.everything;
        cargoArtifacts = dependencies;
        doInstallCargoArtifacts = false;
      }
      // args
    );

  # A check that fails with these sentences, if there are any.
  none =
    name: problems:
    runCommand name { problems = lib.concatLines problems; } ''
      printf %s "$problems" >&2
      test -z "$problems"
      touch $out
    '';
  tooOld =
    oldest: package:
    lib.optional (lib.versionOlder package.version oldest) "${package.name} is older than ${oldest}";
  mislabelled =
    release: toolkit:
    lib.optional (
      lib.versions.majorMinor toolkit.version != release
    ) "the nvcc of CUDA ${release} is ${toolkit.version}";

  nixFiles = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.union ../flake.nix (lib.fileset.fileFilter (file: file.hasExt "nix") ./.);
  };
in
{
  format = cargoCheck crane.cargoFmt { cargoExtraArgs = "--all"; };
  clippy = cargoCheck crane.cargoClippy { cargoClippyExtraArgs = "--all-targets -- -D warnings"; };
  docs = cargoCheck crane.cargoDoc { env.RUSTDOCFLAGS = "-D warnings"; };
  tests = cargoCheck crane.cargoTest {
    cargoTestExtraArgs = "--no-fail-fast";
    # The back ends and their drivers keep compiled kernels under the home folder.
    preCheck = ''
      export HOME=$TMPDIR
      ${drivers.useSoftware}
      # PoCL sizes its device from /sys, which the sandbox lacks.
      export HWLOC_SYNTHETIC="numa:1(memory=4GB) core:$NIX_BUILD_CORES pu:1"
    '';
    # Without a device, a back end's tests would skip themselves, and pass.
    postCheck = ''
      for backend in opencl vulkan opengl; do
        target/debug/ninfer doctor --backend $backend
      done
    '';
    env = lib.optionalAttrs (anyToolkit ? cuda) {
      NINFER_NVCC = lib.getExe' (toolchain.toolkit anyToolkit.cuda).nvcc "nvcc";
    };
  };

  manifest = none "kernel-manifest" (import ./manifest.nix).problems;

  pins = none "pinned-versions" (
    tooOld "7.85" toolchain.curl
    ++ tooOld "5.1" toolchain.ffmpeg
    ++ lib.optionals (anyToolkit ? cuda) (
      lib.concatLists (lib.mapAttrsToList mislabelled toolchain.toolkits)
    )
  );

  module = none "nixos-module" (import ./module-tests.nix { inherit lib; });

  nix-tests = builtins.deepSeq (import ./tests.nix) (none "nix-tests" [ ]);

  nix-lint = runCommand "nix-lint" { nativeBuildInputs = [ toolchain.deadnix toolchain.statix ]; } ''
    deadnix --fail ${nixFiles}
    statix check ${nixFiles}
    touch $out
  '';
}
