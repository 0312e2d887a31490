/* The host providers, called directly. */
#include "common.h"
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static void use(provider_t provider, int is_private) {
  const char *name;
  char *block, *other;
  size_t size = 0;
  MUST(umfMemoryProviderGetName(provider, &name));
  puts(name);
  SHOW(umfMemoryProviderGetMinPageSize(provider, NULL, &size) ? 0 : size);
  SHOW(umfMemoryProviderGetRecommendedPageSize(provider, MIB, &size) ? 0 : size);
  SHOW(umfMemoryProviderGetCacheLineSize(provider, &size) ? 0 : size);
  SHOW(umfMemoryProviderGetIPCHandleSize(provider, &size));
  SHOW(umfMemoryProviderAlloc(provider, 4096, 24, (void **)&block));
  SHOW(umfMemoryProviderAlloc(provider, 4096, 0, NULL));
  SHOW(umfMemoryProviderAlloc(provider, 4 * 4096, MIB, (void **)&block) || (uintptr_t)block % MIB);
  memset(block, 1, 4 * 4096);
  if (is_private) SHOW(umfMemoryProviderPurgeLazy(provider, block, 4096));
  SHOW(umfMemoryProviderPurgeForce(provider, block + 4096, 4096));
  if (is_private) SHOW(block[4096]);
  SHOW(umfMemoryProviderPurgeForce(provider, NULL, 4096));
  SHOW(umfMemoryProviderAllocationSplit(provider, block, 4 * 4096, 4 * 4096));
  SHOW(umfMemoryProviderAllocationSplit(provider, block, 4 * 4096, 0));
  SHOW(umfMemoryProviderAllocationSplit(provider, block, 4 * 4096, 4096));
  SHOW(umfMemoryProviderAllocationSplit(provider, block + 4096, 3 * 4096, 4096));
  SHOW(umfMemoryProviderAllocationMerge(provider, block + 4096, block, 2 * 4096));
  SHOW(umfMemoryProviderAllocationMerge(provider, block, block + 4096, 2 * 4096));
  SHOW(umfMemoryProviderFree(provider, block, 2 * 4096));
  MUST(umfMemoryProviderAlloc(provider, 100, 0, (void **)&other));
  memset(other, 2, 100);
  SHOW(is_filled(block + 2 * 4096, 1, 2 * 4096));
  SHOW(umfMemoryProviderFree(provider, block + 2 * 4096, 2 * 4096));
  SHOW(umfMemoryProviderFree(provider, other, 100));
  SHOW(umfMemoryProviderFree(provider, NULL, 0));
  SHOW(umfMemoryProviderDestroy(provider));
}

static void failures(void) {
  static _Alignas(4096) char buffer[8192];
  provider_t provider = os_provider(UMF_MEM_MAP_PRIVATE), fixed = fixed_provider(buffer, sizeof buffer), failed;
  const char *message;
  int32_t code;
  void *block;
  SHOW(umfMemoryProviderAlloc(provider, (size_t)1 << 60, 0, &block));
  SHOW(umfGetLastFailedMemoryProvider(&failed) || failed != provider);
  SHOW(umfMemoryProviderGetLastNativeError(provider, &message, &code) || !*message);
  SHOW(code);
  SHOW(umfMemoryProviderAlloc(fixed, 3 * 4096, 0, &block));
  SHOW(umfGetLastFailedMemoryProvider(&failed) || failed != fixed);
  SHOW(umfMemoryProviderAlloc(fixed, 8192, 0, &block) || block != buffer);
  SHOW(umfMemoryProviderFree(fixed, block, 8192) || umfMemoryProviderDestroy(fixed));
  SHOW(umfMemoryProviderDestroy(provider));
  SHOW(umfMemoryProviderDestroy(NULL));
  SHOW(umfMemoryProviderCreate(NULL, NULL, &provider));
  SHOW(umfMemoryProviderCreate(umfOsMemoryProviderOps(), NULL, &provider));
  SHOW(umfMemoryProviderCreate(umfFileMemoryProviderOps(), NULL, &provider));
  umf_fixed_memory_provider_params_handle_t region;
  SHOW(umfFixedMemoryProviderParamsCreate(NULL, 1, &region));
  SHOW(umfFixedMemoryProviderParamsCreate(buffer, 0, &region));
  umf_file_memory_provider_params_handle_t file;
  SHOW(umfFileMemoryProviderParamsCreate(NULL, &file));
  SHOW(umfFileMemoryProviderParamsCreate("", &file));
  MUST(umfFileMemoryProviderParamsCreate("no/such/folder", &file));
  SHOW(umfMemoryProviderCreate(umfFileMemoryProviderOps(), file, &provider));
  SHOW(umfFileMemoryProviderParamsDestroy(file) || umfOsMemoryProviderParamsDestroy(NULL));
}

static void os_settings(void) {
  umf_os_memory_provider_params_handle_t params;
  provider_t provider;
  unsigned node = 0;
  char *block;
  int status;
  MUST(umfOsMemoryProviderParamsCreate(&params));
  for (int nodes = 0; nodes < 2; nodes++)
    for (int mode = 0; mode <= UMF_NUMA_MODE_LOCAL; mode++) {
      if (mode == UMF_NUMA_MODE_SPLIT) continue;
      MUST(umfOsMemoryProviderParamsSetNumaList(params, nodes ? &node : NULL, nodes));
      MUST(umfOsMemoryProviderParamsSetNumaMode(params, mode));
      umf_result_t result = umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider);
      printf("mode %d on %d nodes: %d\n", mode, nodes, result);
      if (!result) MUST(umfMemoryProviderDestroy(provider));
    }
  MUST(umfOsMemoryProviderParamsSetNumaList(params, NULL, 0) || umfOsMemoryProviderParamsSetNumaMode(params, 0));
  MUST(umfOsMemoryProviderParamsSetProtection(params, 64));
  SHOW(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
  MUST(umfOsMemoryProviderParamsSetProtection(params, UMF_PROTECTION_READ));
  MUST(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
  MUST(umfMemoryProviderAlloc(provider, 4096, 0, (void **)&block));
  SHOW(*block);
  if (!fork()) _exit(*(volatile char *)block = 1);
  SHOW(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
  MUST(umfMemoryProviderFree(provider, block, 4096) || umfMemoryProviderDestroy(provider));
  MUST(umfOsMemoryProviderParamsSetVisibility(params, 9));
  SHOW(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
  MUST(umfOsMemoryProviderParamsDestroy(params));
}

/* Shows a result, and the provider's own error if that is what it points to. */
static void show_error(provider_t provider, umf_result_t result) {
  const char *message = "";
  int32_t code = 0;
  if (result == UMF_RESULT_ERROR_MEMORY_PROVIDER_SPECIFIC) MUST(umfMemoryProviderGetLastNativeError(provider, &message, &code));
  printf("%d, %d, %.*s\n", result, code, (int)strcspn(message, ":"), message);
}

static void odd_requests(provider_t provider) {
  char *block = NULL;
  show_error(provider, umfMemoryProviderFree(provider, (void *)1, 0));
  show_error(provider, umfMemoryProviderFree(provider, (void *)1, 5000));
  show_error(provider, umfMemoryProviderPurgeLazy(provider, (void *)1, 1));
  show_error(provider, umfMemoryProviderPurgeForce(provider, (void *)1, 1));
  show_error(provider, umfMemoryProviderAlloc(provider, SIZE_MAX, 0, (void **)&block));
  show_error(provider, umfMemoryProviderAlloc(provider, 5000, 4096 + 2048, (void **)&block));
  SHOW(umfMemoryProviderAlloc(provider, 5000, 3 * 4096, (void **)&block));
  if (block) SHOW((uintptr_t)memset(block, 1, 5000) % (3 * 4096) || umfMemoryProviderFree(provider, block, 5000));
  MUST(umfMemoryProviderDestroy(provider));
}

static void one_path(void) {
  provider_t first = file_provider("both", UMF_MEM_MAP_SHARED), second = file_provider("both", UMF_MEM_MAP_SHARED);
  static _Alignas(8) char handle[8192];
  char *block, *opened = NULL;
  MUST(umfMemoryProviderAlloc(first, 4096, 0, (void **)&block) || umfMemoryProviderGetIPCHandle(first, block, 4096, handle));
  memset(block, 7, 4096);
  SHOW(umfMemoryProviderOpenIPCHandle(second, handle, (void **)&opened) || !is_filled(opened, 7, 4096));
  MUST(umfMemoryProviderCloseIPCHandle(second, opened, 4096) || unlink("both"));
  opened = NULL;
  SHOW(umfMemoryProviderOpenIPCHandle(first, handle, (void **)&opened)), SHOW(opened);
  MUST(umfMemoryProviderFree(first, block, 4096) || umfMemoryProviderDestroy(first) || umfMemoryProviderDestroy(second));
}

/* Each pool lies on a block of the one before, and takes `extra` bytes more than that has. */
static void nest(pool_t outer, size_t size, size_t extra, int depth) {
  void *block = umfPoolAlignedMalloc(outer, size, 4096);
  SHOW(block != NULL);
  if (block && depth) nest(make_pool(umfProxyPoolOps(), fixed_provider(block, size + extra), NULL), size + extra, extra, depth - 1);
  MUST(umfPoolFree(outer, block) || umfPoolDestroy(outer));
}

static void edges(void) {
  static _Alignas(4096) char buffer[MIB];
  odd_requests(os_provider(UMF_MEM_MAP_PRIVATE));
  odd_requests(file_provider("odd", UMF_MEM_MAP_PRIVATE));
  odd_requests(file_provider("odd", UMF_MEM_MAP_SHARED));
  odd_requests(fixed_provider(buffer, MIB));
  one_path();
  for (size_t extra = 0; extra <= 4096; extra += 4096) nest(make_pool(umfProxyPoolOps(), fixed_provider(buffer, MIB), NULL), 8192, extra, 12);
  pool_t pool = (pool_t)buffer;
  SHOW(umfPoolByPtr(buffer, &pool)), SHOW(pool);
}

int main(void) {
  use(os_provider(UMF_MEM_MAP_PRIVATE), 1);
  use(os_provider(UMF_MEM_MAP_SHARED), 0);
  use(file_provider("private", UMF_MEM_MAP_PRIVATE), 0);
  use(file_provider("shared", UMF_MEM_MAP_SHARED), 0);
  use(fixed_provider(aligned_alloc(4096, 8 * MIB), 8 * MIB), 0);
  failures();
  edges();
  os_settings();
}
