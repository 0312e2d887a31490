/* What only umpool does: it refuses what UMF gets wrong, and has the jemalloc pool that UMF's package leaves out. */
#include "common.h"
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <umf/experimental/memspace.h>
#include <unistd.h>

const umf_memory_pool_ops_t *umfJemallocPoolOps(void);
umf_result_t umfJemallocPoolParamsCreate(void **), umfJemallocPoolParamsDestroy(void *);
umf_result_t umfJemallocPoolParamsSetNumArenas(void *, size_t), umfLevelZeroMemoryProviderParamsCreate(void **);
const void *umfLevelZeroMemoryProviderOps(void);

#define INVALID UMF_RESULT_ERROR_INVALID_ARGUMENT

static void bad_calls(const umf_memory_pool_ops_t *ops, const void *params) {
  pool_t pool = make_pool(ops, os_provider(UMF_MEM_MAP_PRIVATE), params);
  pool_t other = make_pool(ops, os_provider(UMF_MEM_MAP_PRIVATE), params);
  for (size_t size = 64; size <= 8 * MIB; size *= 8) {
    char *live = umfPoolMalloc(pool, size), *freed = umfPoolMalloc(pool, size), *foreign = umfPoolMalloc(other, size);
    MUST(umfPoolFree(pool, freed));
    ASSERT(umfPoolFree(pool, freed) == INVALID && umfFree(freed) == INVALID);
    ASSERT(umfPoolFree(pool, live + 8) == INVALID && umfFree(live + 8) == INVALID);
    ASSERT(umfPoolFree(pool, foreign) == INVALID && umfPoolFree(pool, &size) == INVALID);
    MUST(umfFree(live) || umfFree(foreign));
  }
  ASSERT(!umfPoolMalloc(pool, SIZE_MAX - 8) && !umfPoolAlignedMalloc(pool, SIZE_MAX - 4096, 2 * MIB));
  ASSERT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_OUT_OF_HOST_MEMORY);
  ASSERT(!umfPoolCalloc(pool, SIZE_MAX / 2 + 2, 2));
  ASSERT(!umfPoolAlignedMalloc(pool, 64, 24));
  ASSERT(umfPoolGetLastAllocationError(pool) == UMF_RESULT_ERROR_INVALID_ALIGNMENT);
  MUST(umfPoolDestroy(pool) || umfPoolDestroy(other));
}

static void bad_provider_frees(void) {
  provider_t provider = os_provider(UMF_MEM_MAP_PRIVATE);
  void *chunk;
  MUST(umfMemoryProviderAlloc(provider, 8192, 0, &chunk));
  ASSERT(umfMemoryProviderFree(provider, chunk, MIB) == INVALID);
  ASSERT(umfMemoryProviderPurgeForce(provider, chunk, MIB) == INVALID);
  MUST(umfMemoryProviderFree(provider, chunk, 8192));
  ASSERT(umfMemoryProviderFree(provider, chunk, 8192) == INVALID);
  MUST(umfMemoryProviderDestroy(provider));
}

static void bad_handles(void) {
  pool_t pool = make_pool(umfDisjointPoolOps(), os_provider(UMF_MEM_MAP_SHARED), NULL);
  pool_t opener = make_pool(umfProxyPoolOps(), os_provider(UMF_MEM_MAP_SHARED), NULL);
  char *block = memset(umfPoolMalloc(pool, 256), 5, 256), *opened, *again;
  umf_ipc_handler_handle_t handler;
  umf_ipc_handle_t handle;
  size_t size;
  MUST(umfPoolGetIPCHandler(opener, &handler) || umfGetIPCHandle(block, &handle, &size));
  for (size_t i = 0; i < size; i++) {
    ((char *)handle)[i] ^= 1;
    ASSERT(umfOpenIPCHandle(handler, handle, (void **)&opened) == INVALID);
    ((char *)handle)[i] ^= 1;
  }
  MUST(umfOpenIPCHandle(handler, handle, (void **)&opened) || umfFree(block));
  ASSERT(umfOpenIPCHandle(handler, handle, (void **)&again) == INVALID);
  ASSERT(memset(umfPoolMalloc(pool, 256), 6, 256) != block);
  MUST(umfPoolDestroy(pool));
  ASSERT(is_filled(opened, 5, 256));
  MUST(umfCloseIPCHandle(opened) || umfPutIPCHandle(handle) || umfPoolDestroy(opener));
}

static void odd_providers(void) {
  umf_os_memory_provider_params_handle_t params;
  provider_t provider, first = file_provider("both", UMF_MEM_MAP_SHARED), second = file_provider("both", UMF_MEM_MAP_SHARED);
  char *one, *other;
  int mode = -1;
  MUST(umfMemoryProviderAlloc(first, 4096, 0, (void **)&one) || umfMemoryProviderAlloc(second, 4096, 0, (void **)&other));
  memset(one, 1, 4096), memset(other, 2, 4096);
  ASSERT(is_filled(one, 1, 4096));
  MUST(umfMemoryProviderDestroy(first) || umfMemoryProviderDestroy(second));
  MUST(umfOsMemoryProviderParamsCreate(&params) || umfOsMemoryProviderParamsSetNumaMode(params, UMF_NUMA_MODE_LOCAL));
  MUST(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider) || umfOsMemoryProviderParamsDestroy(params));
  ASSERT(umfMemoryProviderAlloc(provider, SIZE_MAX - 4096, 3 * 4096, (void **)&one) == UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC);
  MUST(umfMemoryProviderAlloc(provider, 4096, 0, (void **)&one) || syscall(SYS_get_mempolicy, &mode, NULL, 0, one, MPOL_F_ADDR));
  ASSERT(mode == MPOL_LOCAL);

  char line[200] = "";
  int level = 0;
  MUST(umfCtlSet("umf.logger.output", "ours.log", 9) || umfCtlGet("umf.logger.level", &level, sizeof level));
  ASSERT(level == 3 && umfMemoryProviderFree(provider, (void *)1, 1));
  ASSERT(fgets(line, sizeof line, fopen("ours.log", "r")) && strstr(line, "[ERROR UMF] memory deallocation failed: 0x1"));
  MUST(umfMemoryProviderDestroy(provider));
}

static void pool_on_a_space(void) {
  pool_t pool;
  MUST(umfPoolCreateFromMemspace(umfMemspaceHostAllGet(), NULL, &pool));
  MUST(umfFree(memset(umfPoolMalloc(pool, 100), 1, 100)) || umfPoolDestroy(pool));
  ASSERT(umfMemspaceDestroy(NULL) == INVALID);
}

int main(void) {
  odd_providers();
  pool_on_a_space();
  void *params;
  MUST(umfJemallocPoolParamsCreate(&params) || umfJemallocPoolParamsSetNumArenas(params, 2));
  bad_calls(umfJemallocPoolOps(), params);
  MUST(umfJemallocPoolParamsDestroy(params));
  bad_calls(umfDisjointPoolOps(), NULL);
  bad_calls(umfScalablePoolOps(), NULL);
  bad_calls(umfProxyPoolOps(), NULL);
  bad_provider_frees();
  bad_handles();
  ASSERT(umfLevelZeroMemoryProviderParamsCreate(&params) == UMF_RESULT_ERROR_NOT_SUPPORTED);
  ASSERT(umfLevelZeroMemoryProviderOps() == NULL);
}
