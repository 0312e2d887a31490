/* Calls each function of the header, rightly and wrongly. */
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <umpool.h>
#include <unistd.h>

static const char CONFIG[] = "providers.ram.kind = 'os'\nproviders.gpu.kind = 'sim'\n"
                             "pools.host.provider = 'ram'\npools.device.provider = 'gpu'\n";
static umpool_pool *host, *device;

static uint64_t figure(umpool_pool *pool, const char *name) {
  uint64_t value;
  assert(umpool_stat(pool, name, &value) == 0);
  return value;
}

static void give_up_block(size_t requested, void *block) {
  assert(requested == 60 << 20);
  assert(umpool_free(device, block) == 0);
}

static void test_opening(void) {
  umpool_set *set;
  assert(strcmp(umpool_last_error(), "") == 0);
  assert(umpool_open("[pools.main]\nkind = ", &set) == UMPOOL_INVALID_INPUT && set == NULL);
  assert(strstr(umpool_last_error(), "config:2"));
  assert(umpool_open(NULL, &set) == UMPOOL_INVALID_ARGUMENT && umpool_open(CONFIG, NULL) == UMPOOL_INVALID_ARGUMENT);
  assert(umpool_open_file("no such file", &set) == UMPOOL_INVALID_INPUT);
  assert(umpool_open(CONFIG, &set) == 0);
  assert(strcmp(umpool_name(set, 1), "device") == 0 && umpool_name(set, 2) == NULL);
  assert(umpool_get(set, "devise", &device) == UMPOOL_INVALID_INPUT && strstr(umpool_last_error(), "`device`"));
  umpool_close(set);
  umpool_close(NULL);
}

static void test_blocks(void) {
  size_t usable;
  char *block = umpool_alloc_zeroed(host, 10, 10, 64);
  assert(block && (uintptr_t)block % 64 == 0 && block[99] == 0);
  strcpy(block, "kept");
  block = umpool_realloc(host, block, 1 << 20, 0);
  assert(strcmp(block, "kept") == 0 && umpool_usable_size(host, block, &usable) == 0 && usable >= 1 << 20);
  assert(umpool_free(host, block + 16) == UMPOOL_INVALID_POINTER && umpool_free(device, block) == UMPOOL_INVALID_POINTER);
  assert(umpool_free_any(block) == 0 && umpool_free(host, block) == UMPOOL_INVALID_POINTER);
  assert(umpool_free(host, NULL) == 0 && umpool_alloc(NULL, 1, 0) == NULL);
  assert(umpool_alloc(host, 8, 24) == NULL && umpool_last_error_kind() == UMPOOL_INVALID_ARGUMENT);
  assert(umpool_alloc(host, SIZE_MAX, 0) == NULL && umpool_alloc_zeroed(host, SIZE_MAX, 2, 0) == NULL);
  assert(umpool_trim(host, 0) == 0 && figure(host, "held_bytes") == 0 && figure(host, "peak_held_bytes") > 0);
  assert(umpool_reset_peaks(host) == 0 && figure(host, "peak_held_bytes") == 0);
}

static void test_streams(void) {
  void *a = (void *)0x100, *b = (void *)0x200;
  umpool_scope *scope = umpool_scope_create();
  assert(umpool_stream_attach(device, a) == 0);
  assert(umpool_begin_capture(device, a, scope) == 0 && umpool_end_capture(device, a) == 0);
  assert(umpool_end_capture(device, a) == UMPOOL_INVALID_ARGUMENT);
  umpool_scope_destroy(scope);
  void *block = umpool_alloc_async(device, 1 << 20, 256, a);
  assert(block && figure(device, "live_bytes") == 1 << 20 && umpool_record_use(device, block, b) == 0);
  assert(umpool_free_async(device, block, a) == 0 && umpool_free_async(device, block, a) == UMPOOL_INVALID_POINTER);
  assert(umpool_stream_detach(device, a) == 0 && umpool_stream_detach(device, a) == UMPOOL_INVALID_ARGUMENT);
}

static void test_owners(void) {
  void *a = (void *)0x1000, *b = (void *)0x2000;
  umpool_client one = umpool_client_create(), other = umpool_client_create();
  void *block = umpool_alloc_owned(device, 1 << 20, 0, a, one);
  assert(block && one != other && umpool_free_owned(device, block) == 0 && umpool_free_owned(device, NULL) == 0);
  assert(umpool_free_owned(device, block) == UMPOOL_INVALID_POINTER);
  void *later[] = {umpool_alloc_owned(device, 1 << 20, 0, b, one), umpool_alloc_owned(device, 1 << 20, 0, a, other),
                   umpool_alloc_owned(device, 1 << 20, 0, a, one)};
  for (int i = 0; i < 3; i++) assert(later[i] && (later[i] == block) == (i == 2) && umpool_free_owned(device, later[i]) == 0);
  assert(umpool_trim(device, 0) == 0 && umpool_allow_peer(device, 1) == UMPOOL_UNSUPPORTED);
}

static void test_limits(void) {
  assert(figure(device, "limit_bytes") == UINT64_MAX && umpool_set_limit(device, 100 << 20) == 0);
  void *first = umpool_alloc(device, 60 << 20, 0);
  assert(umpool_alloc(device, 60 << 20, 0) == NULL && umpool_last_error_kind() == UMPOOL_OUT_OF_MEMORY);
  assert(umpool_last_native_code() == 0 && umpool_on_out_of_memory(device, give_up_block, first) == 0);
  void *second = umpool_alloc(device, 60 << 20, 0);
  assert(second && umpool_free(device, second) == 0);
}

static void test_sharing(void) {
  umpool_set *set;
  umpool_pool *pool;
  umpool_ipc_handle handle;
  umpool_pointer_properties found;
  void *opened;
  size_t size;
  assert(umpool_open("providers.ram = { kind = 'os', shared = true }\n[pools.main]", &set) == 0);
  assert(umpool_get(set, "main", &pool) == 0);
  char *block = strcpy(umpool_alloc(pool, 128, 0), "shared");
  assert(umpool_lookup(set, block + 9, &found) == 0 && found.base == block && found.size == 128 && found.pool == pool);
  assert(found.device == -1 && strcmp(found.provider, "os") == 0 && strcmp(found.memory, "shared") == 0);
  assert(umpool_lookup(NULL, block, &found) == 0 && found.pool == NULL);
  assert(umpool_lookup(set, &size, &found) == UMPOOL_INVALID_POINTER);
  assert(umpool_ipc_export(pool, block, &handle) == 0 && umpool_ipc_open(&handle, &opened, &size) == 0);
  assert(size == 128 && strcmp(opened, "shared") == 0);
  assert(umpool_ipc_close(opened) == 0 && umpool_ipc_close(opened) == UMPOOL_INVALID_POINTER);
  assert(umpool_free(pool, block) == 0 && umpool_ipc_open(&handle, &opened, NULL) == UMPOOL_INVALID_POINTER);
  umpool_close(set);
}

static atomic_int searches;

static void *search_until_it_is_gone(void *address) {
  umpool_pointer_properties found;
  while (umpool_lookup(NULL, address, &found) == 0) searches++;
  return NULL;
}

/* A search holds the pool, the more so for an address inside the last of many blocks. */
static void test_closing_under_a_search(void) {
  for (int round = 0; round < 5; round++) {
    umpool_set *set;
    umpool_pool *pool;
    pthread_t searcher;
    char *block = NULL;
    assert(umpool_open("providers.ram.kind = 'os'\npools.main.kind = 'stream'", &set) == 0);
    assert(umpool_get(set, "main", &pool) == 0);
    for (int count = 0; count < 4000; count++) assert((block = umpool_alloc(pool, 64 << 10, 0)));
    searches = 0;
    assert(pthread_create(&searcher, NULL, search_until_it_is_gone, block + 1) == 0);
    while (searches < 10) {}
    assert(msync(block, 1, MS_ASYNC) == 0);
    umpool_close(set);
    assert(msync(block, 1, MS_ASYNC) != 0);
    assert(pthread_join(searcher, NULL) == 0);
  }
}

static void test_moving(void) {
  umpool_set *set;
  umpool_pool *pool, *region, *again;
  assert(umpool_open("providers.ram.kind = 'os'\npools.main = { kind = 'stream', limit = '64MiB', overflow = '1GiB' }", &set) == 0);
  assert(umpool_get(set, "main", &pool) == 0);
  char *cache = umpool_alloc_reserved(pool, 1, (size_t)1 << 36), *block = umpool_realloc_async(pool, NULL, 20 << 20, 0, NULL);
  assert(umpool_resize_reserved(pool, cache, 4 << 20) == 0 && umpool_resize_reserved(pool, block, 1) == UMPOOL_INVALID_ARGUMENT);
  block[0] = 1, cache[3 << 20] = 2;
  assert((block = umpool_realloc_async(pool, block, 50 << 20, 0, NULL)));
  assert(umpool_sleep(pool, 1) == 0 && figure(pool, "held_bytes") == 0);
  assert(!umpool_alloc(pool, 1, 0) && umpool_last_error_kind() == UMPOOL_ASLEEP);
  assert(umpool_wake(pool) == 0 && block[0] == 1 && cache[3 << 20] == 2);
  char *extra = umpool_alloc(pool, 32 << 20, 0);
  extra[0] = 3;
  assert(umpool_move_back(pool) == 0 && figure(pool, "overflow_bytes") == 32 << 20);
  assert(umpool_free(pool, block) == 0 && umpool_trim(pool, 0) == 0 && figure(pool, "overflow_bytes") == 0 && extra[0] == 3);
  assert(umpool_free(pool, extra) == 0 && umpool_free(pool, cache) == 0);
  assert(umpool_sleep(host, 1) == UMPOOL_UNSUPPORTED && umpool_wake(NULL) == UMPOOL_INVALID_ARGUMENT);
  assert(umpool_region_pool(0, NULL, &region) == UMPOOL_INVALID_ARGUMENT && !region);
  assert(umpool_region_pool(0, "weights", &region) == umpool_region_pool(0, "weights", &again) && region == again);
  umpool_close(set);
}

static atomic_bool has_forked;

static void *keep_opening(void *handle) {
  void *first, *again;
  assert(umpool_ipc_open(handle, &first, NULL) == 0);
  while (!has_forked) assert(umpool_ipc_open(handle, &again, NULL) == 0 && umpool_ipc_close(again) == 0);
  assert(umpool_ipc_close(first) == 0);
  return NULL;
}

static void test_forks_amid_opens(void) {
  umpool_set *set;
  umpool_pool *pool;
  umpool_ipc_handle handle;
  pthread_t threads[3];
  assert(umpool_open("providers.ram = { kind = 'os', shared = true }\n[pools.main]", &set) == 0 && umpool_get(set, "main", &pool) == 0);
  void *block = umpool_alloc(pool, 64, 0), *opened;
  assert(umpool_ipc_export(pool, block, &handle) == 0);
  for (int index = 0; index < 3; index++) assert(pthread_create(&threads[index], NULL, keep_opening, &handle) == 0);
  for (int round = 0, status; round < 400; round++) {
    if (!fork()) alarm(30), _exit(umpool_ipc_open(&handle, &opened, NULL));
    assert(wait(&status) > 0 && status == 0);
  }
  has_forked = 1;
  for (int index = 0; index < 3; index++) assert(pthread_join(threads[index], NULL) == 0);
  assert(umpool_free(pool, block) == 0);
  umpool_close(set);
}

static void test_labels(void) {
  umpool_set *set;
  umpool_pool *pool;
  char notes[256] = "";
  assert(umpool_open("providers.gpu.kind = 'sim'\npools.main.trace = 'labelled.csv'", &set) == 0 && umpool_get(set, "main", &pool) == 0);
  assert(umpool_label_push("outer") == 0 && umpool_label_push("inner") == 0 && umpool_label_push(NULL) == UMPOOL_INVALID_ARGUMENT);
  assert(umpool_free(pool, umpool_alloc(pool, 64, 0)) == 0);
  assert(umpool_label_pop() == 0 && umpool_label_pop() == 0 && umpool_label_pop() == UMPOOL_INVALID_ARGUMENT);
  umpool_close(set);
  FILE *file = fopen("labelled.csv.notes", "r");
  assert(file && fread(notes, 1, sizeof notes - 1, file) && strstr(notes, "\touter\tinner\n"));
  assert(fclose(file) == 0 && remove("labelled.csv") == 0 && remove("labelled.csv.notes") == 0);
}

int main(void) {
  umpool_set *set;
  test_opening();
  assert(umpool_open(CONFIG, &set) == 0 && umpool_get(set, "host", &host) == 0 && umpool_get(set, "device", &device) == 0);
  assert(strcmp(umpool_memory(device), "sim device") == 0);
  test_blocks();
  test_streams();
  test_owners();
  test_limits();
  test_sharing();
  test_moving();
  test_labels();
  test_forks_amid_opens();
  test_closing_under_a_search();
  assert(strstr(umpool_stats_json(set), "\"out_of_memory_errors\":1"));
  assert(strstr(umpool_stats_prometheus(set), "umpool_live_bytes{pool=\"device\""));
  umpool_close(set);
  printf("the C interface of umpool %s works\n", umpool_version());
  return 0;
}
