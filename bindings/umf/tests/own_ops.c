/* A user's own pool and provider, in each version of the tables, mixed with the built-in ones. */
#include "common.h"
#include <stddef.h>
#include <sys/mman.h>

static long live_chunks, live_bytes, open_handles, exported_handles;
static int refusal;

static umf_result_t start(const void *params, void **state) { return *state = &live_chunks, params ? 6 : 0; }
static umf_result_t stop(void *state) { return 0; }
static umf_result_t take(void *state, size_t size, size_t align, void **out) {
  if (refusal) return refusal;
  live_chunks++, live_bytes += size;
  return posix_memalign(out, align < 4096 ? 4096 : align, size) ? 1 : 0;
}
static umf_result_t give(void *state, void *chunk, size_t size) {
  live_chunks--, live_bytes -= size;
  return free(chunk), 0;
}
static umf_result_t native_error(void *state, const char **text, int32_t *code) { return *text = "own", *code = 77, 0; }
static umf_result_t page_for(void *state, size_t size, size_t *out) { return *out = 4096, 0; }
static umf_result_t page_at(void *state, const void *address, size_t *out) { return *out = 4096, 0; }
static umf_result_t name_of(void *state, const char **out) { return *out = "own", 0; }
static umf_result_t line(void *state, size_t *out) { return *out = 256, 0; }
static umf_result_t handle_size(void *state, size_t *out) { return *out = sizeof(void *), 0; }
static umf_result_t get_handle(void *state, const void *chunk, size_t size, void *data) {
  return exported_handles++, memcpy(data, &chunk, sizeof chunk), 0;
}
static umf_result_t put_handle(void *state, void *data) { return exported_handles--, 0; }
static umf_result_t open_handle(void *state, void *data, void **out) { return open_handles++, memcpy(out, data, 8), 0; }
static umf_result_t close_handle(void *state, void *chunk, size_t size) { return open_handles--, 0; }
static umf_result_t own_property(void *state, const void *address, umf_memory_property_id_t id, void *out) {
  return id == 0x1001 ? *(int *)out = 42, 0 : 3;
}
static umf_result_t own_property_size(void *state, umf_memory_property_id_t id, size_t *out) {
  return id == 0x1001 ? *out = sizeof(int), 0 : 3;
}
static umf_result_t control(void *state, umf_ctl_query_source_t source, const char *name, void *out, size_t size,
                            umf_ctl_query_type_t query, va_list arguments) {
  if (strcmp(name, "twice.{}")) return UMF_RESULT_ERROR_INVALID_CTL_PATH;
  return *(int *)out = 2 * va_arg(arguments, int) + query, 0;
}

static const umf_memory_provider_ops_t PROVIDER = {
    .initialize = start, .finalize = stop, .alloc = take, .free = give, .get_last_native_error = native_error,
    .get_recommended_page_size = page_for, .get_min_page_size = page_at, .get_name = name_of, .ext_ctl = control,
    .ext_get_ipc_handle_size = handle_size, .ext_get_ipc_handle = get_handle, .ext_put_ipc_handle = put_handle,
    .ext_open_ipc_handle = open_handle, .ext_close_ipc_handle = close_handle, .get_cache_line_size = line,
    .ext_get_allocation_properties = own_property, .ext_get_allocation_properties_size = own_property_size};

/* A pool that takes a page for each block. Its state is its provider. */
static umf_result_t open_pool(provider_t provider, const void *params, void **state) { return *state = provider, 0; }
static void *aligned(void *provider, size_t size, size_t align) {
  void *block;
  return size > 4096 || umfMemoryProviderAlloc(provider, 4096, align, &block) ? NULL : block;
}
static void *plain(void *provider, size_t size) { return aligned(provider, size, 0); }
static void *zeroed(void *provider, size_t count, size_t size) { return memset(plain(provider, count * size), 0, 4096); }
static void *resize(void *provider, void *block, size_t size) { return size > 4096 ? NULL : block; }
static umf_result_t usable(void *provider, const void *block, size_t *out) { return *out = 4096, 0; }
static umf_result_t release(void *provider, void *block) { return umfMemoryProviderFree(provider, block, 4096); }
static umf_result_t last_error(void *provider) { return 6; }
static umf_result_t trim(void *provider, size_t keep) { return keep == 5 ? 0 : 6; }

static const umf_memory_pool_ops_t POOL = {
    .initialize = open_pool, .finalize = stop, .malloc = plain, .calloc = zeroed, .realloc = resize,
    .aligned_malloc = aligned, .malloc_usable_size = usable, .free = release, .get_last_allocation_error = last_error,
    .get_name = name_of, .ext_ctl = control, .ext_trim_memory = trim};

/* A copy of a table's first bytes that ends where readable memory does. */
static void *table(const void *ops, size_t size, int major, int minor) {
  char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  MUST(mprotect(pages + 4096, 4096, PROT_NONE));
  uint32_t *copy = memcpy(pages + 4096 - size, ops, size);
  return *copy = UMF_MAKE_VERSION(major, minor), copy;
}

static provider_t own_provider(int minor) {
  size_t sizes[] = {offsetof(umf_memory_provider_ops_t, ext_get_allocation_properties),
                    offsetof(umf_memory_provider_ops_t, get_cache_line_size), sizeof PROVIDER};
  provider_t provider;
  MUST(umfMemoryProviderCreate(table(&PROVIDER, sizes[minor], 1, minor), NULL, &provider));
  return provider;
}

static void use(pool_t pool) {
  char *block = umfPoolMalloc(pool, 100), *second = umfPoolMalloc(pool, 100), *opened[2];
  umf_ipc_handler_handle_t handler;
  umf_ipc_handle_t handle;
  size_t size;
  SHOW(pool_of(block + 99) == pool);
  SHOW(property(block, 0x1001));
  MUST(umfPoolGetIPCHandler(pool, &handler) || umfGetIPCHandle(second + 10, &handle, &size));
  for (int i = 0; i < 2; i++) SHOW(umfOpenIPCHandle(handler, handle, (void **)&opened[i]) || opened[i] != second + 10);
  SHOW(open_handles);
  SHOW(umfCloseIPCHandle(opened[0]) || umfCloseIPCHandle(opened[1]) || umfPutIPCHandle(handle));
  SHOW(umfFree(block) || umfPoolFree(pool, second) || umfPoolDestroy(pool));
  SHOW(live_chunks || open_handles || exported_handles);
}

static void pools(int minor) {
  void *ops = table(&POOL, minor ? sizeof POOL : offsetof(umf_memory_pool_ops_t, ext_trim_memory), 1, minor);
  pool_t pool = make_pool(ops, os_provider(UMF_MEM_MAP_PRIVATE), NULL);
  void *block = umfPoolCalloc(pool, 2, 8);
  size_t size;
  int value = 0;
  SHOW(umfPoolRealloc(pool, block, 50) == block && !umfPoolMallocUsableSize(pool, block, &size) && size == 4096);
  SHOW(umfPoolMalloc(pool, 5000) ? 0 : umfPoolGetLastAllocationError(pool));
  SHOW(umfPoolTrimMemory(pool, 5));
  SHOW(umfCtlExec("umf.pool.by_handle.{}.twice.{}", &value, sizeof value, pool, 21));
  SHOW(value);
  SHOW(umfCtlGet("umf.pool.by_handle.{}.stats.alloc_count", &size, sizeof size, pool) ? 99 : size);
  SHOW(umfFree(block) || umfPoolDestroy(pool));
  use(make_pool(ops, own_provider(2), NULL));
}

static void refusals(void) {
  provider_t provider = own_provider(2), failed;
  const char *text;
  int32_t code;
  pool_t pool = make_pool(umfDisjointPoolOps(), provider, NULL);
  for (refusal = 1; refusal <= 2; refusal++) SHOW(umfPoolMalloc(pool, 4 * MIB) ? 0 : umfPoolGetLastAllocationError(pool));
  refusal = 0;
  SHOW(umfGetLastFailedMemoryProvider(&failed));
  SHOW(umfMemoryProviderGetLastNativeError(failed, &text, &code) ? 0 : code);
  SHOW(umfMemoryProviderPurgeLazy(provider, &code, 4));
  SHOW(umfCtlGet("umf.provider.by_handle.{}.twice.{}", &code, sizeof code, provider, 4) ? 0 : code);
  SHOW(umfPoolDestroy(pool) || live_bytes);

  umf_memory_provider_ops_t *ops = table(&PROVIDER, sizeof PROVIDER, 1, 2);
  SHOW(umfMemoryProviderCreate(ops, "refuse", &provider));
  ops->ext_put_ipc_handle = NULL;
  SHOW(umfMemoryProviderCreate(ops, NULL, &provider));
  ops->ext_put_ipc_handle = put_handle, ops->alloc = NULL;
  SHOW(umfMemoryProviderCreate(ops, NULL, &provider));
  SHOW(umfMemoryProviderCreate(table(&PROVIDER, sizeof PROVIDER, 1, 9), NULL, &provider));
  SHOW(umfPoolCreate(table(&POOL, sizeof POOL, 2, 0), os_provider(1), NULL, 0, &pool));
  SHOW(umfPoolCreate(table(&POOL, sizeof POOL, 1, 9), os_provider(1), NULL, 0, &pool));

  /* A built-in table with one entry replaced. */
  umf_memory_pool_ops_t changed = *umfScalablePoolOps();
  changed.get_name = name_of;
  pool = make_pool(&changed, own_provider(2), NULL);
  SHOW(umfPoolGetName(pool, &text) || strcmp(text, "own"));
  use(pool);
}

int main(void) {
  for (int minor = 0; minor <= 2; minor++) {
    provider_t provider = own_provider(minor);
    size_t size = 0;
    SHOW(umfMemoryProviderGetCacheLineSize(provider, &size));
    SHOW(size);
    use(make_pool(umfDisjointPoolOps(), provider, NULL));
    use(make_pool(umfScalablePoolOps(), own_provider(minor), NULL));
  }
  pools(0);
  pools(1);
  refusals();
}
