__device__ void stall(unsigned milliseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < milliseconds * 1000000ull);
}

#define EACH_WORD for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)

// Each kernel lets its successor start early and then waits for its predecessor. Both instructions do nothing unless
// the launch asks for programmatic dependent launch.
__device__ void enter(unsigned milliseconds) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  stall(milliseconds);
}

extern "C" __global__ void fill(unsigned *data, size_t words, unsigned value, unsigned milliseconds, unsigned *) {
  enter(milliseconds);
  EACH_WORD data[i] = value;
}

extern "C" __global__ void check(unsigned *data, size_t words, unsigned value, unsigned milliseconds, unsigned *wrong) {
  enter(milliseconds);
  EACH_WORD if (data[i] != value) *wrong = 1;
}
