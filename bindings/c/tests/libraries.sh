#!/bin/bash
# Builds and runs libraries.cu and overrun.cu, on a machine with a GPU and the CUDA 13 toolkit.
# usage: libraries.sh PREFIX WHEELS, where install.sh has filled PREFIX, and WHEELS holds librmm-cu13 and rapids-logger.
set -euo pipefail
work=$(mktemp -d) prefix=$(cd "$1" && pwd)
trap 'rm -rf "$work"' EXIT
for wheel in "$2"/*.whl; do python3 -m zipfile -e "$wheel" "$work"; done
rmm=$work/librmm logger=$work/rapids_logger
nvcc -std=c++20 -arch="${ARCH:-native}" -o "$work/test" "$(dirname "$0")/libraries.cu" \
  -I"$prefix/include" -I"$rmm/include" -I"$rmm/include/rapids" -I"$logger/include" \
  -L"$prefix/lib" -L"$rmm/lib64" -L"$logger/lib64" -lumpool -lrmm -lrapids_logger
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}:$prefix/lib:$rmm/lib64:$logger/lib64
"$work/test"

nvcc -arch="${ARCH:-native}" -o "$work/overrun" "$(dirname "$0")/overrun.cu" -I"$prefix/include" -L"$prefix/lib" -lumpool
compute-sanitizer --report-api-errors no --error-exitcode 1 "$work/overrun" 249
grep -m1 'Invalid __global__ write of size 4' <(compute-sanitizer --report-api-errors no "$work/overrun" 250)
