# A row's package, in three layers: dependencies, library crates, and the last crate with the row's
# kernels. All rows share the first two.
{
  lib,
  toolchain,
  workspace,
  drivers,
  mkKernels,
}:
let
  inherit (toolchain) crane;

  # Every layer selects the same package, so that Cargo gives each dependency the same features.
  cargoExtraArgs = "--locked --package ninfer";
  common = workspace.common // {
    inherit cargoExtraArgs;
    doCheck = false;
  };

  dependencies = crane.buildDepsOnly (
    common
    // {
      pname = "ninfer";
      dummySrc = workspace.stubbedExcept [ ];
      cargoCheckCommand = "true";
    }
  );

  libraries = crane.cargoBuild (
    common
    // {
      pname = "ninfer-libraries";
      src = workspace.stubbedExcept workspace.libraries;
      cargoArtifacts = dependencies;
    }
  );

  withKernels = row: {
    cargoExtraArgs = "${cargoExtraArgs} --features cuda,prebuilt-kernels";
    nativeBuildInputs = common.nativeBuildInputs ++ [ toolchain.autoAddDriverRunpath ];
    env = {
      NINFER_SM = row.sm;
      NINFER_KERNEL_DIR = "${mkKernels row}";
    };
  };

  # A compiler's `-lib` and `-libgcc` outputs hold only run-time libraries. FFmpeg can bring gfortran's.
  closureCheck =
    engine:
    toolchain.runCommand "closure-${engine.pname}" { exportReferencesGraph = [ "graph" engine ]; } ''
      sed -n 's|^${builtins.storeDir}/[^-]*-||p' graph | sort -u > $out
      if grep -vxF ${engine.name} $out | grep -Ev '(gcc|gfortran)-.*-lib(gcc)?$' \
        | grep -E -- '-dev$|gcc|clang|binutils|rust|cargo|cuda|nvcc|^kernels?-'; then
        echo "${engine.pname} must not need these at run time" >&2
        exit 1
      fi
      ${lib.getExe engine} --version
    '';
in
name: row:
let
  engine = crane.buildPackage (
    common
    // lib.optionalAttrs (row ? sm) (withKernels row)
    // {
      pname = "ninfer-${name}";
      src = workspace.stubbedExcept (workspace.programFor row);
      cargoArtifacts = libraries;
      postInstall = "$out/bin/ninfer manual $out/share";
      # The loaders are opened at run time, so they are added after unused folders are dropped.
      postFixup = "patchelf --add-rpath ${drivers.loaders} $out/bin/ninfer";
      passthru.tests.closure = closureCheck engine;
      meta = {
        description = "LLM engine for ${if row ? sm then "NVIDIA sm_${row.sm}, " else ""}Vulkan, OpenGL, OpenCL and the CPU";
        license = lib.licenses.asl20;
        mainProgram = "ninfer";
        platforms = lib.platforms.linux;
      };
    }
  );
in
engine
