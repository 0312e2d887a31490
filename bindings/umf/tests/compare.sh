#!/bin/bash
# Compiles our programs against UMF's own headers and library, from PyPI, and runs each binary on both libraries.
# usage: compare.sh [PROGRAM...]    The default is every test that needs no GPU. `cuda` needs one; `speed` measures.
# UMF_WHEELS may name a folder that has the umf and tcmlib wheels, and UMF_OURS one that has our libumf.so.1.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[[ ${UMF_OURS:-} ]] || "$here/../build.sh"
ours=$(realpath "${UMF_OURS:-${CARGO_TARGET_DIR:-$here/../../../target}/release/umf}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[[ ${UMF_WHEELS:-} ]] || python3 -m pip download -q --no-deps -d "$work" umf==1.2.0 tcmlib==1.6.0
for wheel in "${UMF_WHEELS:-$work}"/{umf,tcmlib}-*.whl; do python3 -m zipfile -e "$wheel" "$work"; done
cd "$work"
umf=$(realpath umf-*.data/data)
theirs=$umf/lib:$(realpath tcmlib-*.data/data/lib)

compile() { cc -O2 -Wall -Werror -I"$umf/include" "$here/$1.c" -L"$umf/lib" -lumf -lpthread -ldl -o "$1"; }
on_both() {
  LD_LIBRARY_PATH=$theirs:${LD_LIBRARY_PATH:-} "$@" >umf.txt 2>umf.log || { tail -n 5 umf.txt umf.log && false; }
  LD_LIBRARY_PATH=$ours:${LD_LIBRARY_PATH:-} "$@" >umpool.txt
}
symbols() { nm -D --defined-only --with-symbol-versions "$1/libumf.so.1" | awk '{ print $3 }' | sort; }

(($#)) || set -- symbols pools providers own_ops calls spaces ipc opened ctl settings ours
for program in "$@"; do
  case $program in
  symbols) diff <(symbols "$umf/lib") <(symbols "$ours") ;;
  ours)
    compile ours
    LD_LIBRARY_PATH=$ours ./ours
    ;;
  speed)
    compile bench
    on_both ./bench
    paste umf.txt umpool.txt | awk '{ printf "%-18s UMF %6.1f ns, umpool %6.1f ns: %.2fx\n", $1, $2, $4, $2 / $4
      sum += log($2 / $4) } END { printf "geomean %.2fx\n", exp(sum / NR) }'
    compile ipc
    on_both ./ipc timed
    grep 'open:' umf.txt umpool.txt
    ;;
  *)
    compile "$program"
    on_both "./$program"
    diff -u umf.txt umpool.txt
    ;;
  esac
  echo "$program: done"
done
