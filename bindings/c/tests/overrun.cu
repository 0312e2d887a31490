// Writes one value at the index that it is given, into a `proxy` pool's block of 250. `libraries.sh` runs it.
#include <cstdlib>
#include <umpool.hpp>

__global__ void write_at(int *values, int index) { values[index] = 1; }

int main(int, char **arguments) {
  umpool::pool pool = umpool::pool_set::from_text("providers.gpu.kind = 'cuda'\npools.main.kind = 'proxy'")["main"];
  umpool::block values(pool, 1000), neighbour(pool, 1000);
  write_at<<<1, 1>>>(values.data<int>(), std::atoi(arguments[1]));
  return cudaDeviceSynchronize();
}
