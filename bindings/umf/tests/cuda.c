/* The CUDA provider under the pools, and a device block seen from a second process. It needs a GPU. */
#include "common.h"
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

static void *driver, *context;
#define CUDA(name, ...) MUST(((int (*)())dlsym(driver, name))(__VA_ARGS__))

static void start_driver(void) {
  ASSERT((driver = dlopen("libcuda.so.1", RTLD_NOW)) != NULL);
  CUDA("cuInit", 0);
  CUDA("cuDevicePrimaryCtxRetain", &context, 0);
  CUDA("cuCtxSetCurrent", context);
}

static pool_t cuda_pool(const umf_memory_pool_ops_t *ops, umf_usm_memory_type_t type) {
  umf_cuda_memory_provider_params_handle_t params;
  provider_t provider;
  MUST(umfCUDAMemoryProviderParamsCreate(&params));
  ASSERT(umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, &provider) == UMF_RESULT_ERROR_INVALID_ARGUMENT);
  MUST(umfCUDAMemoryProviderParamsSetContext(params, context) || umfCUDAMemoryProviderParamsSetDevice(params, 0));
  MUST(umfCUDAMemoryProviderParamsSetMemoryType(params, type));
  MUST(umfMemoryProviderCreate(umfCUDAMemoryProviderOps(), params, &provider));
  MUST(umfCUDAMemoryProviderParamsDestroy(params));
  return make_pool(ops, provider, NULL);
}

static int holds(const void *block, int byte) {
  char seen[1000];
  CUDA("cuMemcpy", seen, block, sizeof seen);
  return is_filled(seen, byte, sizeof seen);
}

static void consume(int input) {
  _Alignas(8) char handle[4096];
  umf_ipc_handler_handle_t handler;
  void *block;
  start_driver();
  pool_t pool = cuda_pool(umfDisjointPoolOps(), UMF_MEMORY_TYPE_DEVICE);
  ASSERT(read(input, handle, sizeof handle) > 0);
  MUST(umfPoolGetIPCHandler(pool, &handler) || umfOpenIPCHandle(handler, (void *)handle, &block));
  SHOW(holds(block, 9));
  SHOW(property(block, UMF_MEMORY_PROPERTY_POINTER_TYPE));
  SHOW(umfCloseIPCHandle(block) || umfPoolDestroy(pool));
  exit(0);
}

int main(void) {
  int ends[2], status;
  MUST(pipe(ends));
  if (!fork()) close(ends[1]), consume(ends[0]);
  start_driver();
  for (int kind = 0; kind < 2; kind++)
    for (int type = UMF_MEMORY_TYPE_HOST; type <= UMF_MEMORY_TYPE_SHARED; type++) {
      pool_t pool = cuda_pool(kind ? umfProxyPoolOps() : umfDisjointPoolOps(), type);
      char *blocks[2] = {umfPoolMalloc(pool, 1000), umfPoolMalloc(pool, 1000)};
      for (int i = 0; i < 2; i++) CUDA("cuMemsetD8_v2", blocks[i], i + 1, (size_t)1000);
      CUDA("cuCtxSynchronize");
      SHOW(holds(blocks[0], 1) && holds(blocks[1], 2) && pool_of(blocks[1] + 999) == pool);
      SHOW(property(blocks[0], UMF_MEMORY_PROPERTY_POINTER_TYPE));
      SHOW(property(blocks[0], UMF_MEMORY_PROPERTY_CONTEXT) == (intptr_t)context);
      SHOW(property(blocks[0], UMF_MEMORY_PROPERTY_DEVICE));
      if (type == UMF_MEMORY_TYPE_DEVICE) SHOW(umfPoolMalloc(pool, MIB * MIB) ? 0 : umfPoolGetLastAllocationError(pool));
      SHOW(umfFree(blocks[0]) || umfFree(blocks[1]) || umfPoolDestroy(pool));
    }
  pool_t pool = cuda_pool(umfDisjointPoolOps(), UMF_MEMORY_TYPE_DEVICE);
  char *first = umfPoolMalloc(pool, 1000), *block = umfPoolMalloc(pool, 1000);
  umf_ipc_handle_t handle;
  size_t size;
  CUDA("cuMemsetD8_v2", block, 9, (size_t)1000);
  CUDA("cuCtxSynchronize");
  MUST(umfGetIPCHandle(block, &handle, &size));
  ASSERT(write(ends[1], handle, size) == (ssize_t)size && wait(&status) > 0 && status == 0);
  SHOW(umfPutIPCHandle(handle) || umfFree(block) || umfFree(first) || umfPoolDestroy(pool));
}
