/* The statistics under umfCtlGet. */
#include "common.h"

static void show(const char *root, void *handle, const char *leaf) {
  char path[200];
  size_t value = 0;
  snprintf(path, sizeof path, "umf.%s.{}.%s", root, leaf);
  umf_result_t result = umfCtlGet(path, &value, sizeof value, handle, (size_t)1);
  printf("%s: %d, %zu\n", path, result, value);
}

static void show_all(const char *root, void *handle, const char *leaves) {
  char *copy = strdup(leaves);
  for (char *leaf = strtok(copy, " "); leaf; leaf = strtok(NULL, " ")) show(root, handle, leaf);
  free(copy);
}

static void show_disjoint(pool_t pool) {
  show_all("pool.by_handle", pool,
           "stats.alloc_count stats.used_memory stats.reserved_memory stats.alloc_num stats.alloc_pool_num "
           "stats.free_num stats.curr_slabs_in_use stats.curr_slabs_in_pool stats.max_slabs_in_use "
           "stats.max_slabs_in_pool buckets.{}.stats.alloc_num buckets.1.stats.free_num "
           "buckets.1.stats.alloc_pool_num buckets.1.stats.curr_slabs_in_use buckets.1.stats.max_slabs_in_pool");
}

static void buckets(size_t smallest, int trace) {
  umf_disjoint_pool_params_handle_t params;
  MUST(umfDisjointPoolParamsCreate(&params) || umfDisjointPoolParamsSetMinBucketSize(params, smallest));
  MUST(umfDisjointPoolParamsSetTrace(params, trace));
  pool_t pool = make_pool(umfDisjointPoolOps(), os_provider(UMF_MEM_MAP_PRIVATE), params);
  show_all("pool.by_handle", pool, "buckets.count buckets.0.size buckets.1.size buckets.2.size buckets.5.size");
  void *kept = umfPoolMalloc(pool, 20);
  for (int i = 0; i < 5; i++) MUST(umfFree(umfPoolMalloc(pool, 100)));
  show_disjoint(pool);
  SHOW(umfCtlGet("umf.pool.by_handle.{}.params.pool_trace", &trace, sizeof trace, pool) ? -1 : trace);
  MUST(umfFree(kept) || umfPoolDestroy(pool) || umfDisjointPoolParamsDestroy(params));
}

int main(void) {
  buckets(1, 0), buckets(16, 2), buckets(256, 3);
  provider_t provider = os_provider(UMF_MEM_MAP_PRIVATE);
  umf_disjoint_pool_params_handle_t params;
  umf_disjoint_pool_shared_limits_handle_t limits;
  MUST(umfDisjointPoolParamsCreate(&params) || umfDisjointPoolSharedLimitsCreate(MIB, &limits));
  MUST(umfDisjointPoolParamsSetTrace(params, 1) || umfDisjointPoolParamsSetSharedLimits(params, limits));
  MUST(umfDisjointPoolParamsSetName(params, "mine"));
  pool_t pool = make_pool(umfDisjointPoolOps(), provider, params);
  show_all("pool.by_handle", pool,
           "params.slab_min_size params.max_poolable_size params.capacity params.min_bucket_size "
           "buckets.count buckets.0.size buckets.{}.size buckets.7.size buckets.999.size stats.nothing nothing stats");
  void *blocks[30];
  for (int i = 0; i < 30; i++) blocks[i] = umfPoolMalloc(pool, i < 10 ? 90 : i < 29 ? 100000 : 3 * MIB);
  show_disjoint(pool);
  show_all("provider.by_handle", provider, "stats.allocated_memory stats.peak_memory params.ipc_enabled");
  for (int i = 0; i < 30; i++) MUST(umfFree(blocks[i]));
  show_disjoint(pool);
  show_all("pool.by_name", "mine", "stats.reserved_memory count 0.stats.alloc_count 1.stats.alloc_count");
  show_all("pool.by_name", "other", "stats.alloc_count count");
  show_all("provider.by_name", "OS", "stats.allocated_memory stats.peak_memory count");
  SHOW(umfPoolTrimMemory(pool, 0));
  SHOW(umfCtlExec("umf.provider.by_handle.{}.stats.peak_memory.reset", NULL, 0, provider));
  show_all("provider.by_handle", provider, "stats.allocated_memory stats.peak_memory");

  size_t value = 0;
  char name[8] = "";
  SHOW(umfCtlGet("umf.pool.by_handle.{}.name", name, sizeof name, pool));
  puts(name);
  SHOW(umfCtlGet("umf.pool.by_name.mine.stats.used_memory", &value, sizeof value));
  SHOW(umfCtlGet("umf.pool.by_handle.{}.stats.used_memory", &value, 1, pool));
  SHOW(umfCtlGet("umf.pool.by_handle.{}.stats.used_memory", NULL, 8, pool));
  SHOW(umfCtlSet("umf.pool.by_handle.{}.stats.used_memory", &value, 8, pool));
  SHOW(umfCtlGet("umf.nothing", &value, 8));
  SHOW(umfCtlGet(NULL, &value, 8));
  MUST(umfPoolDestroy(pool));

  for (int i = 0; i < 2; i++) {
    provider = i ? file_provider("file", UMF_MEM_MAP_SHARED) : fixed_provider(aligned_alloc(4096, 64 * MIB), 64 * MIB);
    pool = make_pool(i ? umfProxyPoolOps() : umfScalablePoolOps(), provider, NULL);
    for (int j = 0; j < 3; j++) blocks[j] = umfPoolMalloc(pool, 5000);
    MUST(umfFree(blocks[0]));
    show_all("pool.by_handle", pool, "stats.alloc_count stats.used_memory");
    if (i) show_all("provider.by_handle", provider, "stats.allocated_memory stats.peak_memory");
    MUST(umfFree(blocks[1]) || umfFree(blocks[2]) || umfPoolDestroy(pool));
  }
  MUST(umfDisjointPoolParamsDestroy(params) || umfDisjointPoolSharedLimitsDestroy(limits));
}
