# What the OpenCL, Vulkan and OpenGL back ends open at run time.
{ lib, toolchain }:
let
  inherit (toolchain) mesa;
  cpu = toolchain.stdenv.hostPlatform.parsed.cpu.name;
in
rec {
  # A search path. Each loader finds the machine's drivers by itself.
  loaders = lib.makeLibraryPath [
    toolchain.ocl-icd
    toolchain.vulkan-loader
    toolchain.libglvnd
  ];

  # Shell commands after which programs run on PoCL, lavapipe and llvmpipe, with Vulkan calls validated.
  useSoftware = ''
    export LD_LIBRARY_PATH=${loaders}''${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export OCL_ICD_VENDORS=${toolchain.pocl}/etc/OpenCL/vendors
    export VK_DRIVER_FILES=${mesa}/share/vulkan/icd.d/lvp_icd.${cpu}.json
    export VK_LAYER_PATH=${toolchain.vulkan-validation-layers}/share/vulkan/explicit_layer.d
    export NINFER_VULKAN_VALIDATION=1
    export __EGL_VENDOR_LIBRARY_FILENAMES=${mesa}/share/glvnd/egl_vendor.d/50_mesa.json
    export LIBGL_ALWAYS_SOFTWARE=true
  '';
}
