/* The built-in pools on each host provider, lookup by pointer, and pointer properties. */
#include "common.h"

static void use(pool_t pool, size_t unit, size_t largest_alignment) {
  char *blocks[200];
  for (int i = 0; i < 200; i++) {
    size_t size = (i * i * 7 / unit + 1) * unit;
    ASSERT((blocks[i] = umfPoolMalloc(pool, size)) != NULL);
    memset(blocks[i], i, size);
    ASSERT(pool_of(blocks[i] + size - 1) == pool);
  }
  for (int i = 0; i < 200; i++) {
    ASSERT(is_filled(blocks[i], i, 1 + i * i * 7));
    MUST(i % 2 ? umfFree(blocks[i]) : umfPoolFree(pool, blocks[i]));
  }
  for (size_t align = 8; align <= largest_alignment; align *= 4) {
    void *block = umfPoolAlignedMalloc(pool, 100 * unit, align);
    ASSERT(block && (uintptr_t)block % align == 0);
    MUST(umfPoolFree(pool, block));
  }
}

static void edges(pool_t pool) {
  const char *name;
  size_t size = 0;
  void *tag, *block;
  SHOW(umfPoolGetName(pool, &name));
  puts(name);
  SHOW((block = umfPoolMalloc(pool, 0)) != NULL);
  SHOW(umfPoolFree(pool, block));
  SHOW((block = umfPoolAlignedMalloc(pool, 64, 0)) != NULL);
  SHOW(umfPoolFree(pool, block));
  SHOW(umfPoolMalloc(pool, (size_t)1 << 60) != NULL);
  SHOW(umfPoolGetLastAllocationError(pool) != 0);
  SHOW((block = umfPoolCalloc(pool, 10, 100)) != NULL);
  if (block) SHOW(is_filled(block, 0, 1000)), SHOW(umfFree(block));
  else SHOW(umfPoolGetLastAllocationError(pool));
  block = memset(umfPoolMalloc(pool, 100), 7, 100);
  SHOW(umfPoolMallocUsableSize(pool, block, &size));
  SHOW(size >= 100);
  void *moved = umfPoolRealloc(pool, block, 100000);
  SHOW(moved != NULL);
  if (moved) SHOW(is_filled(moved, 7, 100)), SHOW(umfPoolRealloc(pool, moved, 0) != NULL);
  else SHOW(umfPoolGetLastAllocationError(pool)), SHOW(umfFree(block));
  SHOW((block = umfPoolRealloc(pool, NULL, 10)) != NULL);
  SHOW(umfFree(block));
  size = 1;
  SHOW(umfPoolMallocUsableSize(pool, NULL, &size));
  SHOW(size);
  SHOW(umfPoolSetTag(pool, &size, &tag) || tag);
  SHOW(umfPoolGetTag(pool, &tag) || tag != &size);
}

static void properties(void) {
  provider_t provider = os_provider(UMF_MEM_MAP_PRIVATE), found;
  pool_t pool = make_pool(umfProxyPoolOps(), provider, NULL), other;
  char *block = umfPoolMalloc(pool, 10000), *next = umfPoolMalloc(pool, 1);
  umf_memory_properties_handle_t handle;
  SHOW(umfPoolGetMemoryProvider(pool, &found) || found != provider);
  SHOW(property(block + 9, UMF_MEMORY_PROPERTY_POOL_HANDLE) == (intptr_t)pool);
  SHOW(property(block + 9, UMF_MEMORY_PROPERTY_PROVIDER_HANDLE) == (intptr_t)provider);
  SHOW(property(block + 9, UMF_MEMORY_PROPERTY_BASE_ADDRESS) == (intptr_t)block);
  SHOW(property(block + 9, UMF_MEMORY_PROPERTY_BASE_SIZE));
  SHOW(property(block, UMF_MEMORY_PROPERTY_BUFFER_ID) != property(next, UMF_MEMORY_PROPERTY_BUFFER_ID));
  SHOW(property(&found, UMF_MEMORY_PROPERTY_BASE_SIZE));
  MUST(umfGetMemoryPropertiesHandle(block, &handle));
  int ids[] = {-1, 0, 1, 5, 10, 11, 12, 20, 21, 22, 0x1001};
  for (size_t i = 0; i < sizeof ids / sizeof *ids; i++) {
    size_t size = 0, value = 0;
    int sized = umfGetMemoryPropertySize(handle, ids[i], &size);
    printf("property %d: %d, %zu bytes, %d\n", ids[i], sized, size, umfGetMemoryProperty(handle, ids[i], &value, 8));
  }
  SHOW(property(block, UMF_MEMORY_PROPERTY_POINTER_TYPE));
  SHOW(umfGetMemoryProperty(handle, UMF_MEMORY_PROPERTY_BASE_SIZE, &found, 1));
  SHOW(umfGetMemoryProperty(handle, UMF_MEMORY_PROPERTY_BASE_SIZE, NULL, 8));
  SHOW(umfPoolTrimMemory(pool, 0));
  SHOW(umfPoolByPtr(&found, &other));
  SHOW(umfPoolByPtr(NULL, &other));
  SHOW(umfPoolByPtr(block, NULL));

  /* A pool in a block of another, at the same address. */
  char *part = umfPoolMalloc(pool, 4 * MIB);
  pool_t inner = make_pool(umfProxyPoolOps(), fixed_provider(part, 4 * MIB), NULL);
  char *nested = umfPoolMalloc(inner, 4096);
  SHOW(nested == part && pool_of(nested) == inner && pool_of(part + 3 * MIB) == pool);
  SHOW(umfFree(nested));
  SHOW(pool_of(part) == pool);
  SHOW(umfPoolDestroy(inner) || umfFree(part) || umfFree(block) || umfFree(next) || umfPoolDestroy(pool));
  SHOW(pool_of(block) != NULL);
}

static void arguments(void) {
  provider_t provider = os_provider(UMF_MEM_MAP_PRIVATE);
  umf_disjoint_pool_params_handle_t disjoint;
  umf_scalable_pool_params_handle_t scalable;
  pool_t pool;
  const char *name;
  SHOW(umfPoolCreate(NULL, provider, NULL, 0, &pool));
  SHOW(umfPoolCreate(umfProxyPoolOps(), NULL, NULL, 0, &pool));
  SHOW(umfPoolCreate(umfProxyPoolOps(), provider, NULL, 0, NULL));
  SHOW(umfPoolCreate(umfProxyPoolOps(), provider, NULL, 8, &pool));
  SHOW(umfFree(NULL));
  SHOW(umfPoolFree(NULL, NULL));
  SHOW(umfPoolMalloc(NULL, 1) != NULL);
  SHOW(umfPoolGetLastAllocationError(NULL));
  SHOW(umfPoolDestroy(NULL));
  SHOW(umfDisjointPoolParamsCreate(NULL));
  SHOW(umfDisjointPoolParamsDestroy(NULL));
  SHOW(umfDisjointPoolSharedLimitsDestroy(NULL));
  SHOW(umfScalablePoolParamsDestroy(NULL));
  SHOW(umfDisjointPoolParamsSetCapacity(NULL, 1));
  MUST(umfDisjointPoolParamsCreate(&disjoint) || umfScalablePoolParamsCreate(&scalable));
  SHOW(umfDisjointPoolParamsSetMinBucketSize(disjoint, 24));
  SHOW(umfDisjointPoolParamsSetMinBucketSize(disjoint, 0));
  SHOW(umfDisjointPoolParamsSetName(disjoint, "mine") || umfDisjointPoolParamsSetTrace(disjoint, 0));
  SHOW(umfScalablePoolParamsSetGranularity(scalable, 0));
  SHOW(umfScalablePoolParamsSetGranularity(scalable, 4 * MIB) || umfScalablePoolParamsSetKeepAllMemory(scalable, 1));
  SHOW(umfScalablePoolParamsSetName(scalable, "yours"));
  for (int i = 0; i < 2; i++) {
    const void *params = i ? (void *)scalable : (void *)disjoint;
    MUST(umfPoolCreate(i ? umfScalablePoolOps() : umfDisjointPoolOps(), provider, params, 0, &pool));
    MUST(umfPoolGetName(pool, &name));
    puts(name);
    /* With larger alignments here, UMF's disjoint pool crashes in a free on about one run in three. */
    use(pool, 1, i ? 2 * MIB : 4096);
    MUST(umfPoolDestroy(pool));
  }
  MUST(umfPoolCreate(umfScalablePoolOps(), provider, NULL, UMF_POOL_CREATE_FLAG_DISABLE_TRACKING, &pool));
  void *block = umfPoolMalloc(pool, 100);
  SHOW(pool_of(block) != NULL);
  SHOW(umfPoolFree(pool, block) || umfPoolDestroy(pool) || umfMemoryProviderDestroy(provider));
  SHOW(umfDisjointPoolParamsDestroy(disjoint) || umfScalablePoolParamsDestroy(scalable));
}

int main(void) {
  SHOW(umfInit());
  SHOW(umfGetCurrentVersion());
  const umf_memory_pool_ops_t *kinds[] = {umfDisjointPoolOps(), umfProxyPoolOps(), umfScalablePoolOps()};
  void *buffer = aligned_alloc(2 * MIB, 256 * MIB);
  for (int kind = 0; kind < 3; kind++) {
    provider_t providers[] = {os_provider(UMF_MEM_MAP_PRIVATE), os_provider(UMF_MEM_MAP_SHARED),
                              file_provider("private", UMF_MEM_MAP_PRIVATE), file_provider("shared", UMF_MEM_MAP_SHARED),
                              fixed_provider(buffer, 256 * MIB)};
    for (int i = 0; i < 5; i++) {
      pool_t pool = make_pool(kinds[kind], providers[i], NULL);
      /* UMF needs whole pages of shared memory, and aligns only private memory past a page. */
      use(pool, i == 1 ? 4096 : 1, i == 0 ? 2 * MIB : 4096);
      if (i == 0) edges(pool);
      SHOW(umfPoolDestroy(pool));
    }
  }
  properties();
  arguments();
  SHOW(umfTearDown());
}
