#!/bin/bash
# Installs the C library, its header and its pkg-config file, after `cargo build --release --workspace`.
# usage: install.sh PREFIX
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
built=${CARGO_TARGET_DIR:-$here/../../target}/release
mkdir -p "${1:?usage: install.sh PREFIX}"
prefix=$(cd "$1" && pwd)
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../../Cargo.toml")

install -D -m 644 -t "$prefix/include" "$here/include/umpool.h"
install -D -m 644 -t "$prefix/lib" "$built/libumpool.so" "$built/libumpool.a"
mkdir -p "$prefix/lib/pkgconfig"
{ echo "prefix=${prefix// /\\ }"; sed "s/@VERSION@/$version/" "$here/umpool.pc.in"; } >"$prefix/lib/pkgconfig/umpool.pc"
