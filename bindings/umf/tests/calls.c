/* What the built-in pools ask of a user's provider, and when. */
#include "common.h"
#include <unistd.h>

static size_t allocations, frees, opens, closes, exact_size, data_size = sizeof(void *);

static umf_result_t start(const void *params, void **state) { return *state = &frees, 0; }
static umf_result_t stop(void *state) { return 0; }
static umf_result_t take(void *state, size_t size, size_t align, void **out) {
  ASSERT(!exact_size || size == exact_size);
  allocations++, *out = NULL;
  return size && posix_memalign(out, align < 16 ? 16 : align, size);
}
static umf_result_t give(void *state, void *chunk, size_t size) { return frees++, free(chunk), 0; }
static umf_result_t native_error(void *state, const char **text, int32_t *code) { return 0; }
static umf_result_t page_for(void *state, size_t size, size_t *out) { return *out = 4096, 0; }
static umf_result_t page_at(void *state, const void *address, size_t *out) { return *out = 16, 0; }
static umf_result_t name_of(void *state, const char **out) { return *out = "counting", 0; }
static umf_result_t line(void *state, size_t *out) { return *out = 64, 0; }
static umf_result_t handle_size(void *state, size_t *out) { return *out = data_size, 0; }
static umf_result_t get_handle(void *state, const void *chunk, size_t size, void *data) { return memcpy(data, &chunk, 8), 0; }
static umf_result_t put_handle(void *state, void *data) { return 0; }
static umf_result_t open_handle(void *state, void *data, void **out) { return opens++, memcpy(out, data, 8), 0; }
static umf_result_t close_handle(void *state, void *chunk, size_t size) { return closes++, 0; }

static pool_t counted(const umf_memory_pool_ops_t *ops, const void *params) {
  static const umf_memory_provider_ops_t OPS = {
      .version = UMF_PROVIDER_OPS_VERSION_CURRENT, .initialize = start, .finalize = stop, .alloc = take, .free = give,
      .get_last_native_error = native_error, .get_recommended_page_size = page_for, .get_min_page_size = page_at,
      .get_name = name_of, .ext_get_ipc_handle_size = handle_size, .ext_get_ipc_handle = get_handle,
      .ext_put_ipc_handle = put_handle, .ext_open_ipc_handle = open_handle, .ext_close_ipc_handle = close_handle,
      .get_cache_line_size = line};
  provider_t provider;
  MUST(umfMemoryProviderCreate(&OPS, NULL, &provider));
  allocations = frees = opens = closes = 0;
  return make_pool(ops, provider, params);
}

static void scalable(size_t granularity, int keep_all) {
  umf_scalable_pool_params_handle_t params;
  MUST(umfScalablePoolParamsCreate(&params) || umfScalablePoolParamsSetGranularity(params, granularity));
  MUST(umfScalablePoolParamsSetKeepAllMemory(params, keep_all));
  pool_t pool = counted(umfScalablePoolOps(), params);
  size_t count = granularity / 128 * 8, **blocks = malloc(count * sizeof *blocks);
  exact_size = granularity;
  for (size_t i = 0; i < count; i++) *(blocks[i] = umfPoolMalloc(pool, 128)) = i;
  SHOW(allocations < 12);
  for (size_t i = 0; i < count; i++) MUST(*blocks[i] != i || umfFree(blocks[i]));
  exact_size = 0;
  for (size_t size = MIB; size < 70 * MIB; size *= 4) MUST(umfFree(memset(umfPoolMalloc(pool, size), 1, size)));
  umfPoolTrimMemory(pool, 0);
  if (keep_all) SHOW(frees);
  MUST(umfPoolDestroy(pool) || umfScalablePoolParamsDestroy(params));
  SHOW(allocations == frees);
  free(blocks);
}

static void small_slabs(void) {
  umf_disjoint_pool_params_handle_t params;
  umf_disjoint_pool_shared_limits_handle_t limits;
  MUST(umfDisjointPoolParamsCreate(&params) || umfDisjointPoolSharedLimitsCreate(4096, &limits));
  MUST(umfDisjointPoolParamsSetSlabMinSize(params, 1024) || umfDisjointPoolParamsSetSharedLimits(params, limits));
  pool_t pool = counted(umfDisjointPoolOps(), params);
  for (size_t size = 1024; size >= 256; size /= 4) {
    char *blocks[6];
    for (int i = 0; i < 6; i++) blocks[i] = memset(umfPoolMalloc(pool, size), i, size);
    SHOW(allocations);
    for (int i = 0; i < 6; i++) MUST(!is_filled(blocks[i], i, size) || umfFree(blocks[i]));
    SHOW(frees);
  }
  MUST(umfPoolDestroy(pool) || umfDisjointPoolParamsDestroy(params) || umfDisjointPoolSharedLimitsDestroy(limits));
}

static void nothing(void) {
  pool_t pool = counted(umfProxyPoolOps(), NULL);
  SHOW(umfPoolMalloc(pool, 0) || umfPoolAlignedMalloc(pool, 0, 0));
  SHOW(umfPoolFree(pool, NULL));
  SHOW(allocations), SHOW(frees);
  size_t size = 0;
  data_size = SIZE_MAX - 8;
  SHOW(umfPoolGetIPCHandleSize(pool, &size)), SHOW(size);
  data_size = sizeof(void *);
  MUST(umfPoolDestroy(pool));
}

static void reopen(void) {
  pool_t pool = counted(umfProxyPoolOps(), NULL);
  umf_ipc_handler_handle_t handler;
  umf_ipc_handle_t handles[6];
  char *blocks[6], *opened, *kept;
  size_t size;
  MUST(umfPoolGetIPCHandler(pool, &handler));
  for (int i = 0; i < 6; i++) MUST(umfGetIPCHandle((blocks[i] = umfPoolMalloc(pool, 4096)) + i, &handles[i], &size));
  MUST(umfOpenIPCHandle(handler, handles[0], (void **)&kept));
  for (int i = 0; i < 24; i++) {
    MUST(umfOpenIPCHandle(handler, handles[i / 2 % 6], (void **)&opened));
    MUST(opened != blocks[i / 2 % 6] + i / 2 % 6 || umfCloseIPCHandle(opened));
  }
  SHOW(opens), SHOW(closes);
  MUST(umfCloseIPCHandle(kept));
  for (int i = 0; i < 6; i++) MUST(umfPutIPCHandle(handles[i]) || umfFree(blocks[i]));
  MUST(umfPoolDestroy(pool));
  SHOW(opens == closes);
}

int main(int count, char **arguments) {
  reopen();
  if (count > 1) return 0;
  for (int i = 0; i < 4; i++) scalable((2 + i) * MIB, i % 2);
  small_slabs();
  nothing();
  setenv("UMF_MAX_OPENED_IPC_HANDLES", "3", 1);
  return execl(arguments[0], arguments[0], "limited", NULL);
}
