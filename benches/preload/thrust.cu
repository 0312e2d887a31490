// Makes, sorts and drops a vector of about a million keys, of a new size each time. It has a static runtime.
#include <thrust/device_vector.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <chrono>
#include <cstdio>

struct Scramble {
  unsigned seed;
  __host__ __device__ unsigned operator()(unsigned at) const { return (at + seed) * 2654435761u; }
};

static unsigned median(unsigned round) {
  thrust::device_vector<unsigned> keys(750000 + round * 7919 % 500000);
  thrust::tabulate(keys.begin(), keys.end(), Scramble{round});
  thrust::sort(keys.begin(), keys.end());
  return keys[keys.size() / 2];
}

int main() {
  unsigned long total = median(0);
  auto start = std::chrono::steady_clock::now();
  for (unsigned round = 1; round <= 1500; round++) total += median(round);
  std::printf("result %lu\nseconds %f\n", total, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}
