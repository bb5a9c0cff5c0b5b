# A row's container image: its programs, glibc, the loaders and the certificates, with no shell and no root.
{ lib, toolchain }:
name: row: engine:
let
  inherit (toolchain) cacert dockerTools runCommand;

  user = "65532";
  certificates = "/etc/ssl/certs/ca-certificates.crt";

  # Where the NVIDIA container toolkit mounts the driver. Nix's loader does not read the cache that
  # the toolkit updates, and the driver opens its further libraries by their bare names.
  driverFolders = [
    "/usr/local/nvidia/lib64"
    "/usr/lib/x86_64-linux-gnu"
    "/usr/lib/aarch64-linux-gnu"
    "/usr/lib64"
    "/usr/lib"
  ];
  # NVIDIA's Vulkan driver needs these even with no display, and the toolkit mounts none of them.
  driverNeeds = lib.makeLibraryPath [
    toolchain.libglvnd
    toolchain.libx11
    toolchain.libxext
  ];

  root = runCommand "image-root-${name}" { exportReferencesGraph = [ "graph" engine ]; } ''
    for path in $(grep '^${builtins.storeDir}/' graph | sort -u); do
      if [ -e $path/bin/sh ] || [ -e $path/bin/bash ]; then
        echo "the image would have the shell in $path" >&2
        exit 1
      fi
    done
    mkdir -p $out/bin
    ln -s ${engine}/bin/* $out/bin
    install -Dm444 ${cacert}/etc/ssl/certs/ca-bundle.crt $out${certificates}
  '';
in
dockerTools.buildLayeredImage {
  name = "ninfer";
  tag = "${engine.version}-${name}";
  contents = [ root ];
  fakeRootCommands = ''
    mkdir -m 1777 tmp
    install -d -o ${user} -g ${user} data
    echo 'ninfer:x:${user}:${user}::/data:' > etc/passwd
    echo 'ninfer:x:${user}:' > etc/group
  '';
  config = {
    User = "${user}:${user}";
    Entrypoint = [ "/bin/ninfer" ];
    Cmd = [ "doctor" ];
    WorkingDir = "/data";
    Volumes."/data" = { };
    ExposedPorts."8080/tcp" = { };
    Env = [
      "PATH=/bin"
      "HOME=/data"
      "SSL_CERT_FILE=${certificates}"
      # Every row can use a card through Vulkan, whose driver is part of `graphics`.
      "NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility"
      "LD_LIBRARY_PATH=${lib.concatStringsSep ":" driverFolders}:${driverNeeds}"
      # The toolkit lists that driver in /etc/vulkan, where Nix's loader does not look by itself.
      "XDG_CONFIG_DIRS=/etc"
    ]
    ++ lib.optional (row ? sm) "NVIDIA_VISIBLE_DEVICES=all";
    Labels = {
      "org.opencontainers.image.title" = "ninfer-${name}";
      "org.opencontainers.image.version" = engine.version;
      "org.opencontainers.image.licenses" = "Apache-2.0 AND LGPL-2.1-or-later";
    };
  };
}
