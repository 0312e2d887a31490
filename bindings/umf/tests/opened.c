/* Opened blocks, for each built-in pool on each provider that shares, directly and through a user's provider. */
#include "common.h"
#include <pthread.h>
#include <stdatomic.h>

#define THREADS 4
#define BLOCKS 60
#define SIZE 4096

static atomic_long takes, exports, returns, opens, closes;
static int kind, on_file, is_relayed;

#define COUNTED(count, call) (atomic_fetch_add(&count, 1), umfMemoryProvider##call)
static umf_result_t start(const void *inner, void **state) { return *state = (void *)inner, 0; }
static umf_result_t take(void *inner, size_t size, size_t align, void **out) { return COUNTED(takes, Alloc(inner, size, align, out)); }
static umf_result_t get_handle(void *inner, const void *chunk, size_t size, void *data) {
  return COUNTED(exports, GetIPCHandle(inner, chunk, size, data));
}
static umf_result_t put_handle(void *inner, void *data) { return COUNTED(returns, PutIPCHandle(inner, data)); }
static umf_result_t open_handle(void *inner, void *data, void **out) { return COUNTED(opens, OpenIPCHandle(inner, data, out)); }
static umf_result_t close_handle(void *inner, void *chunk, size_t size) { return COUNTED(closes, CloseIPCHandle(inner, chunk, size)); }
static umf_result_t name_of(void *inner, const char **out) { return *out = "relay", 0; }

static pool_t new_pool(void) {
  static const umf_memory_provider_ops_t RELAY = {
      .version = UMF_PROVIDER_OPS_VERSION_CURRENT, .initialize = start, .finalize = (void *)umfMemoryProviderDestroy,
      .alloc = take, .free = (void *)umfMemoryProviderFree, .get_name = name_of,
      .get_last_native_error = (void *)umfMemoryProviderGetLastNativeError,
      .get_recommended_page_size = (void *)umfMemoryProviderGetRecommendedPageSize,
      .get_min_page_size = (void *)umfMemoryProviderGetMinPageSize,
      .get_cache_line_size = (void *)umfMemoryProviderGetCacheLineSize,
      .ext_get_ipc_handle_size = (void *)umfMemoryProviderGetIPCHandleSize, .ext_get_ipc_handle = get_handle,
      .ext_put_ipc_handle = put_handle, .ext_open_ipc_handle = open_handle, .ext_close_ipc_handle = close_handle};
  const umf_memory_pool_ops_t *ops[] = {umfProxyPoolOps(), umfDisjointPoolOps(), umfScalablePoolOps()};
  provider_t provider = on_file ? file_provider("opened.bin", UMF_MEM_MAP_SHARED) : os_provider(UMF_MEM_MAP_SHARED);
  if (is_relayed) MUST(umfMemoryProviderCreate(&RELAY, provider, &provider));
  return make_pool(ops[kind], provider, NULL);
}

static umf_ipc_handle_t export(void *inside) {
  umf_ipc_handle_t handle;
  size_t size;
  MUST(umfGetIPCHandle(inside, &handle, &size));
  return handle;
}

static char *open_in(pool_t pool, umf_ipc_handle_t handle) {
  umf_ipc_handler_handle_t handler;
  void *opened;
  MUST(umfPoolGetIPCHandler(pool, &handler) || umfOpenIPCHandle(handler, handle, &opened));
  return opened;
}

static void properties(char *block) {
  pool_t opener = new_pool();
  const char *name;
  umf_ipc_handle_t whole = export(block), half = export(block + SIZE / 2);
  char *first = open_in(opener, whole), *middle = open_in(opener, half);
  int64_t base = property(middle, UMF_MEMORY_PROPERTY_BASE_ADDRESS), id = property(middle, UMF_MEMORY_PROPERTY_BUFFER_ID);
  SHOW(middle - first);
  SHOW(0 < base && base <= (intptr_t)first);
  SHOW(base + property(middle, UMF_MEMORY_PROPERTY_BASE_SIZE) >= (intptr_t)first + SIZE);
  SHOW(id > 0 && id == property(first, UMF_MEMORY_PROPERTY_BUFFER_ID) && id != property(block, UMF_MEMORY_PROPERTY_BUFFER_ID));
  puts(umfMemoryProviderGetName((provider_t)property(middle, UMF_MEMORY_PROPERTY_PROVIDER_HANDLE), &name) ? "" : name);
  SHOW(property(middle, UMF_MEMORY_PROPERTY_POOL_HANDLE));
  SHOW(property(middle, UMF_MEMORY_PROPERTY_POINTER_TYPE));
  SHOW(pool_of(middle)), SHOW(umfFree(first));
  MUST(umfCloseIPCHandle(first) || umfCloseIPCHandle(middle) || umfPutIPCHandle(whole) || umfPutIPCHandle(half));
  MUST(umfPoolDestroy(opener));
  SHOW(property(middle, UMF_MEMORY_PROPERTY_BASE_SIZE));
}

/* One of two pools goes, with its block closed or not. The other's stays open. */
static void two_openers(char *block, int leaver, int does_close) {
  pool_t openers[] = {new_pool(), new_pool()};
  umf_ipc_handle_t handle = export(block);
  char *opened[2];
  for (int i = 0; i < 2; i++) opened[i] = open_in(openers[i], handle);
  if (does_close) MUST(umfCloseIPCHandle(opened[leaver]));
  MUST(umfPoolDestroy(openers[leaver]));
  SHOW(is_filled(opened[!leaver], 7, SIZE));
  SHOW(umfCloseIPCHandle(opened[!leaver]));
  MUST(umfPutIPCHandle(handle) || umfPoolDestroy(openers[!leaver]));
}

static char *blocks[BLOCKS];

static void *open_all(void *pool) {
  char *opened[BLOCKS];
  for (int i = 0; i < BLOCKS; i++) {
    umf_ipc_handle_t handle = export(blocks[i]);
    MUST(!is_filled(opened[i] = open_in(pool, handle), i, SIZE) || umfPutIPCHandle(handle));
  }
  for (int i = 0; i < BLOCKS; i++) MUST(umfCloseIPCHandle(opened[i]));
  return NULL;
}

static void in_threads(void) {
  pool_t pool = new_pool();
  pthread_t threads[THREADS];
  takes = exports = returns = opens = closes = 0;
  for (int i = 0; i < BLOCKS; i++) MUST(umfPutIPCHandle(export(blocks[i] = memset(umfPoolMalloc(pool, SIZE), i, SIZE))));
  for (int i = 0; i < THREADS; i++) MUST(pthread_create(&threads[i], NULL, open_all, pool));
  for (int i = 0; i < THREADS; i++) MUST(pthread_join(threads[i], NULL));
  for (int i = 0; i < BLOCKS; i++) MUST(umfFree(blocks[i]));
  MUST(umfPoolDestroy(pool));
  SHOW(exports == takes && returns == takes && opens == takes && closes == takes);
}

int main(void) {
  for (int stack = 0; stack < 12; stack++) {
    kind = stack / 4, on_file = stack / 2 % 2, is_relayed = stack % 2;
    printf("pool %d, on a file %d, relayed %d\n", kind, on_file, is_relayed);
    pool_t pool = new_pool();
    char *block = memset(umfPoolMalloc(pool, SIZE), 7, SIZE);
    properties(block);
    for (int way = 0; way < 4; way++) two_openers(block, way / 2, way % 2);
    MUST(umfFree(block) || umfPoolDestroy(pool));
    in_threads();
  }
}
