#!/usr/bin/env bash
# usage: native.sh openssl PLATFORM OUT OPENSSL_SRC_CRATE
#        native.sh ffmpeg PLATFORM OUT FFMPEG_TAR LIBZ_SYS_CRATE
#
# Builds a static library in the prefix OUT. Each records how it was configured, so no command of
# theirs names a folder.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=release/platform.sh
. "$here/platform.sh"
library=$1 out=$(realpath -m "$3")
use_platform "$2"
jobs=${NIX_BUILD_CORES:-$(nproc)}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for source in "${@:4}"; do tar -xf "$source" -C "$work" --strip-components=1; done
cd "$work"
mkdir -p "$out/lib" "$out/include"
# One object is never compiled twice, so zig's cache of them can go with the folder.
export ZIG_LOCAL_CACHE_DIR=$work/.zig SOURCE_DATE_EPOCH=1
unset CC CFLAGS CPPFLAGS LDFLAGS AR RANLIB
cc="zig cc -target $zig_target -g0 -fno-sanitize=undefined -ffunction-sections -fdata-sections"

# A TLS client. It loads no module and no openssl.cnf, which a distribution writes for its own build.
build_openssl() {
  cd openssl
  # zig turns this off, and the functions that ask for AVX-512 do not turn it on again.
  [[ $arch != x86_64 ]] || cc+=" -mevex512"
  CC=$cc AR="zig ar" RANLIB="zig ranlib" perl Configure "linux-$arch" -O2 \
    --prefix=/ --libdir=lib --openssldir=/etc/ssl \
    no-{shared,module,dso,autoload-config,legacy,apps,tests,docs,comp,quic,dtls,srp,srtp,psk,cmp,cms,ct,ts} \
    no-{aria,bf,blake2,camellia,cast,dsa,ec2m,idea,md4,mdc2,rc2,rc4,rmd160,seed,siphash,siv,whirlpool} \
    no-{argon2,ocb,scrypt,slh-dsa,sm2,sm3,sm4}
  make -j "$jobs" build_libs
  cp libssl.a libcrypto.a "$out/lib"
  mkdir "$out/include/openssl"
  cp include/openssl/*.h "$out/include/openssl"
}

build_ffmpeg() {
  local flags
  mapfile -t flags < <(grep '^--' "$here/ffmpeg.flags")
  # Without debugging, configure's tests pass a flag that only GNU ld has. Level 0 adds nothing.
  [[ $os != windows ]] || flags+=(--enable-debug --enable-debug=0)
  # This zlib is only for configure's test. The programs link the one that libz-sys builds.
  for part in src/zlib/{adler32,crc32,in*,zutil}.c; do $cc -O1 -c "$part" -o "$part.o"; done
  zig ar rcs src/zlib/libz.a src/zlib/*.o
  bash configure "${flags[@]}" --prefix=/ --enable-cross-compile --arch="$arch" \
    --target-os="${os/windows/mingw32}" --cc="$cc" --ar="zig ar" --ranlib="zig ranlib" \
    --disable-stripping --extra-cflags=-Isrc/zlib --extra-ldflags=-Lsrc/zlib
  # zig's glibc still has the symbol, but not the header.
  sed -i 's/^#define HAVE_SYSCTL 1/#define HAVE_SYSCTL 0/' config.h
  make -j "$jobs" DESTDIR=stage install-libs install-headers
  cp stage/lib/*.a "$out/lib"
  cp -r stage/include "$out"
  mkdir "$out/notices"
  cp LICENSE.md COPYING.LGPLv2.1 "$out/notices"
  sed -n 's|^#define FFMPEG_CONFIGURATION "\(.*\)"$|./configure \1|p' config.h >"$out/notices/configure.txt"
}

"build_$library"
