#!/bin/bash
# Builds peer_replay.cpp for each peer and replays the traces through all of them, on a machine
# with a GPU, the CUDA 13 toolkit and PyTorch.
# usage: [UMPOOL=DIR] [MODES='plain kernels varied ...'] [PEERS='umpool async ...'] run_peers.sh WHEELS TRACE.csv.gz...
# WHEELS holds the wheels librmm-cu13, rapids-logger, umf and tcmlib; DIR holds libumpool.so and umpool.h.
# peer_modes.cpp describes the modes.
set -u
here=$(dirname "$0") work=$(mktemp -d) wheels=$1
shift
for wheel in "$wheels"/*.whl; do python3 -m zipfile -e "$wheel" "$work"; done
for trace in "$@"; do gzip -dc "$trace" >"$work/$(basename "$trace" .gz)"; done
torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
cuda=$(dirname "$(dirname "$(readlink -f "$(which nvcc)")")")
umf=$(echo "$work"/umf-*.data/data) hwloc=$(echo "$work"/tcmlib-*.data/data/lib)
rmm=$work/librmm logger=$work/rapids_logger
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:-}:$torch/lib:$umf/lib:$hwloc:$rmm/lib64:$logger/lib64:$cuda/lib64:${UMPOOL:-.}

peers=${PEERS:-${UMPOOL:+umpool} async torch torch-expand rmm umf}

build() {
  [[ $peers == *$1* ]] || return
  g++ -O2 -std=c++20 -w -o "$work/peer-$1" "-DPEER_${1^^}" "$here/peer_modes.cpp" "${@:2}" \
    -I"$cuda/include" -L"$cuda/lib64" -L"$cuda/lib64/stubs" -lcuda -lcudart -pthread
}
build async &
build torch -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE -I"$torch/include" -L"$torch/lib" -lc10_cuda -lc10 &
build rmm -I"$rmm/include" -I"$rmm/include/rapids" -I"$logger/include" -L"$rmm/lib64" -L"$logger/lib64" -lrmm -lrapids_logger &
build umf -I"$umf/include" -L"$umf/lib" -lumf &
build umpool -I"${UMPOOL:-.}" -L"${UMPOOL:-.}" -lumpool
wait

for mode in ${MODES:-plain}; do
  echo "== $mode"
  for peer in $peers; do
    conf=expandable_segments:$([[ $peer == torch-expand ]] && echo True || echo False)
    PYTORCH_CUDA_ALLOC_CONF=$conf "$work/peer-${peer%-expand}" "$mode" "$peer" "$work"/*.csv
  done | awk '{ print } $3 == "held/live" { n[$1]++; held[$1] += log($4); cold[$1] += log($6); warm[$1] += log($9) }
    END { for (p in n) printf "%-12s geomean of %-15d held/live %.3f  cold %5.0f ms  warm %5.0f ns\n",
          p, n[p], exp(held[p] / n[p]), exp(cold[p] / n[p]), exp(warm[p] / n[p]) }'
done
