# Every nixpkgs name that the flake uses.
{
  nixpkgs,
  crane,
  system,
}:
let
  inherit (nixpkgs) lib;

  # A consumer's `allowUnfree` would not reach this import, so it allows NVIDIA's licence itself.
  pkgs = import nixpkgs {
    inherit system;
    overlays = [ ];
    config.allowUnfreePredicate =
      package:
      lib.all (license: license.free or false || license.shortName or "" == "CUDA EULA") (
        lib.toList package.meta.license
      );
  };

  mkToolkit =
    cuda:
    let
      headers = [
        cuda.cuda_cudart
        (cuda.cccl or cuda.cuda_cccl)
      ]
      ++ lib.optional (cuda.cudaAtLeast "13.0") cuda.cuda_crt;
      includes = map (package: "-I${lib.getOutput "include" package}/include") headers;
    in
    {
      inherit (cuda.cuda_nvcc) version;
      nvdisasm = cuda.cuda_nvdisasm;
      # Its gcc is one that this nvcc accepts.
      stdenv = cuda.backendStdenv;
      # One program that finds its headers without setup hooks, in a derivation and in a shell.
      nvcc = pkgs.writeShellScriptBin "nvcc" ''
        exec ${lib.getExe' cuda.cuda_nvcc "nvcc"} ${toString includes} "$@"
      '';
    };

  craneLib = crane.mkLib pkgs;
  rustcFor = {
    linux-x86_64 = pkgs.rustc;
    linux-aarch64 =
      if system == "aarch64-linux" then pkgs.rustc else pkgs.pkgsCross.aarch64-multiplatform.buildPackages.rustc;
    windows-x86_64 = pkgs.pkgsCross.mingwW64.buildPackages.rustc;
  };

  toolkits = lib.mapAttrs (_: mkToolkit) {
    "12.8" = pkgs.cudaPackages_12_8;
    "13.1" = pkgs.cudaPackages_13_1;
  };
in
{
  inherit toolkits;
  toolkit =
    release:
    toolkits.${release}
      or (throw "CUDA ${release} is not pinned; choose one of ${toString (lib.attrNames toolkits)}");

  crane = craneLib;
  # The same, with a rustc that has the standard library of a platform in the table.
  craneFor = platform: craneLib.overrideScope (_: _: { rustc = rustcFor.${platform}; });
  rust = [
    pkgs.cargo
    pkgs.clippy
    pkgs.rustc
    pkgs.rustfmt
  ];
  ffmpeg = pkgs.ffmpeg_8-headless;
  inherit (pkgs.rustPlatform) bindgenHook;
  inherit (pkgs.stdenv.cc.bintools) dynamicLinker;

  # bindgen reads zig's C headers, so the two have the same clang.
  zig = pkgs.zig_0_15;
  inherit (pkgs.llvmPackages_20) libclang;

  inherit (pkgs)
    autoAddDriverRunpath
    cacert
    cargo-zigbuild
    curl
    deadnix
    dockerTools
    fetchurl
    libglvnd
    libx11
    libxext
    mesa
    mkShell
    nasm
    ocl-icd
    openssl
    patchelf
    perl
    pkg-config
    pocl
    runCommand
    runCommandCC
    statix
    stdenv
    vulkan-loader
    vulkan-validation-layers
    zlib
    ;
}
