#!/bin/bash
# Installs the command, the libraries, their headers, and their pkg-config and CMake packages, after
# `cargo build --release --workspace`.
# usage: install.sh PREFIX
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
built=${CARGO_TARGET_DIR:-$here/../../target}/release
mkdir -p "${1:?usage: install.sh PREFIX}"
prefix=$(cd "$1" && pwd)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../../Cargo.toml")

install -D -t "$prefix/bin" "$built/umpool"
install -D -m 644 -t "$prefix/include" "$here"/include/umpool.{h,hpp}
install -D -m 644 -t "$prefix/lib" "$built"/libumpool{.a,_cuda.so,_malloc.so}
install -m 644 "$built/libumpool.so" "$prefix/lib/libumpool.so.1"
# The linker looks for this name, and so do programs that were linked to the first release.
ln -sf libumpool.so.1 "$prefix/lib/libumpool.so"
mkdir -p "$prefix/lib/pkgconfig"
{ echo "prefix=${prefix// /\\ }"; sed "s/@VERSION@/$version/" "$here/umpool.pc.in"; } >"$prefix/lib/pkgconfig/umpool.pc"
install -D -m 644 -t "$prefix/lib/cmake/umpool" "$here/cmake/umpoolConfig.cmake"
sed "s/@VERSION@/$version/" "$here/cmake/umpoolConfigVersion.cmake.in" >"$prefix/lib/cmake/umpool/umpoolConfigVersion.cmake"
