// The static runtime finds the driver's calls in its own way. What it prints must be the same with umpool and without.
#include <cstdio>

#define SAY(fact) std::printf("%d: %s = %ld\n", __LINE__, #fact, long(fact))

__global__ void add_late(int *to, int value) {
  for (long start = clock64(); clock64() - start < 10000000;) {
  }
  *to += value;
}

static int value_of(const int *block) {
  int value = -1;
  cudaDeviceSynchronize(), cudaMemcpy(&value, block, sizeof value, cudaMemcpyDefault);
  return value;
}

int main() {
  for (int round = 0; round < 3; round++) {
    int *plain, *ordered, *pinned, *captured;
    size_t before, after, total;
    cudaStream_t made;
    SAY(cudaMemGetInfo(&before, &total) || cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    SAY(cudaMalloc(&plain, 200 << 20) || cudaMallocHost(&pinned, 4) || cudaMemset(plain, 0, 4) || cudaDeviceSynchronize());
    for (cudaStream_t stream : {made, cudaStream_t()}) {
      SAY(cudaMallocAsync(&ordered, 300 << 20, stream));
      add_late<<<1, 1, 0, stream>>>(ordered, 100);
      SAY(cudaFreeAsync(ordered, stream) || cudaMallocAsync(&ordered, 300 << 20, cudaStreamPerThread));
      SAY(cudaMemsetAsync(ordered, 0, 4, cudaStreamPerThread) || value_of(ordered) || cudaFree(ordered));
    }
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    SAY(cudaStreamBeginCapture(made, cudaStreamCaptureModeGlobal) || cudaMallocAsync(&captured, 4, made));
    add_late<<<1, 1, 0, made>>>(plain, 5);
    SAY(cudaFreeAsync(captured, made) || cudaStreamEndCapture(made, &graph) || cudaGraphInstantiate(&runnable, graph));
    SAY(cudaGraphLaunch(runnable, made) + value_of(plain));
    SAY(cudaFree(plain) || cudaStreamDestroy(made) || cudaMemGetInfo(&after, &total));
    SAY(after > before - (150 << 20));
    SAY(cudaMalloc(&plain, 200 << 20) || cudaMallocAsync(&ordered, 4, 0) || cudaFreeAsync(ordered, 0) || cudaDeviceReset());
  }
}
