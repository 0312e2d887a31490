#!/bin/bash
# Tests `umpool run --malloc`, with the command that is on the PATH.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
c++ -g -O1 -fno-builtin -w -std=c++17 "$here/meaning.cpp" -o meaning -pthread -ldl
echo '__thread int count; void *malloc(unsigned long); __attribute__((constructor)) void start(void) { malloc(9); }
  int touch(void) { return ++count; }' | cc -shared -fPIC -fno-builtin -x c - -o library.so
for copy in $(seq 0 39); do cp library.so "meaning$copy.so"; done
pooled() { umpool run --malloc "$@"; }
config() { printf "[providers.ram]\nkind = 'os'\n%s\n[pools.main]\n%s" "$1" "$2" >pools.toml; }

./meaning
pooled ./meaning
for mistake in twice inside stale; do
  test "$(pooled ./meaning $mistake 2>errors || echo $?)" = 134
  grep -q 'is not the start of a live block' errors
done

config "huge_pages = 'off'" $'limit = "100MiB"\nabort_on_bad_free = false'
pooled --config pools.toml ./meaning limit
pooled --config pools.toml ./meaning twice 2>errors
grep -q 'umpool: free(0x' errors

config $'numa = "bind"\nnuma_nodes = [0]' "decay_thread = true"
pooled --config pools.toml ./meaning
test "$(pooled --config pools.toml grep -c bind:0 /proc/self/numa_maps)" -gt 0

config "" "trace = 'trace-{pid}.csv'"
pooled --config pools.toml ./meaning
grep -q '"allocations": [0-9]\{6\}' <<<"$(umpool replay --json trace-*.csv)"
pooled --config pools.toml ./meaning trim

# A trace takes nothing from the heap that it records, and the program outlives a trace that has no more room.
for events in 0 1000; do
  config "" $'limit = "60MiB"\ntrace = "full.csv"\nflight_recorder = '$events
  test "$(pooled --config pools.toml ./meaning fill)" -ge 59
  grep -q ',allocate failure,0x0,128,' full.csv
  config "" $'trace = "full.csv"\nflight_recorder = '$events
  test "$(pooled --config pools.toml sh -c 'ulimit -v 150000 && exec ./meaning fill' 2>errors)" -ge 20
done

# So do its call sites, which a program's threads, forks and libraries do not notice.
pooled --explain ./meaning 2>errors
config "" 'limit = "60MiB"'
test "$(pooled --config pools.toml --explain ./meaning fill 2>errors)" -ge 59
grep -q 'Verdict: too much live' errors
grep -q 'What .*meaning.cpp:[0-9]* in .* allocates grows' errors

config "" "kind = 'disjoint'"
test "$(pooled --config pools.toml true 2>errors || echo $?)" = 2
grep -q 'needs kind = "jemalloc"' errors
