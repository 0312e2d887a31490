#!/bin/bash
# Builds target/release/umf/libumf.so.1. Cargo cannot give symbols versions, so the C compiler does the last link.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../.."
cargo build --release --workspace
built=${CARGO_TARGET_DIR:-target}/release
mkdir -p "$built/umf"
# nodelete: threads run the library's code as they exit, so dlclose must leave it mapped.
"${CC:-cc}" -O2 -Wall -Werror -shared -fPIC "$here"/src/*.c -o "$built/umf/libumf.so.1" \
  -Wl,--whole-archive "$built/libumpool_umf.a" -Wl,--no-whole-archive,--no-undefined-version \
  -Wl,-soname,libumf.so.1,--version-script="$here/libumf.map",--gc-sections,--strip-debug,-Bsymbolic,-z,nodelete,-z,defs \
  -lpthread -ldl -lm
ln -sf libumf.so.1 "$built/umf/libumf.so"
