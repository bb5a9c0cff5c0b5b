# shellcheck shell=bash disable=SC2034
# use_platform PLATFORM: names a platform of nix/targets.toml as each tool spells it.
use_platform() {
  os=${1%-*} arch=${1#*-}
  case $1 in
    linux-x86_64 | linux-aarch64)
      # zig links against this glibc's symbols, whatever the build machine has.
      local glibc=2.28
      triple=$arch-unknown-linux-gnu zig_target=$arch-linux-gnu.$glibc
      zigbuild_target=$triple.$glibc
      ;;
    windows-x86_64)
      triple=$arch-pc-windows-gnu zig_target=$arch-windows-gnu
      zigbuild_target=$triple
      ;;
    *) echo "no archive can be built for $1; see release/platform.sh" >&2; return 1 ;;
  esac
}
