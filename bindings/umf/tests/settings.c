/* Defaults and the logger, set by calls and by UMF_CONF and UMF_CONF_FILE, and what a new object is sent. */
#include "common.h"
#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

static int welcome;

static umf_result_t start(const void *params, void **state) { return *state = &welcome, 0; }
static umf_result_t start_pool(provider_t provider, const void *params, void **state) { return start(params, state); }
static umf_result_t stop(void *state) { return puts("finalize"), 0; }
static umf_result_t name_of(void *state, const char **out) { return *out = state ? "own" : "unnamed", 0; }
static umf_result_t control(void *state, umf_ctl_query_source_t source, const char *name, void *value, size_t size,
                            umf_ctl_query_type_t query, va_list arguments) {
  printf("sent %s, source %d, query %d: %.*s (%zu)\n", name, source, query, (int)size, value ? (char *)value : "", size);
  return strcmp(name, "post_initialize") ? 6 : welcome;
}

static umf_result_t no_name(void *state, const char **out) { return 6; }

static void nameless(void) {
  umf_memory_provider_ops_t provider_ops = *umfOsMemoryProviderOps();
  umf_memory_pool_ops_t pool_ops = *umfProxyPoolOps();
  provider_ops.initialize = start, provider_ops.finalize = stop, provider_ops.get_name = no_name;
  pool_ops.initialize = start_pool, pool_ops.finalize = stop, pool_ops.get_name = no_name;
  provider_t provider, under = os_provider(UMF_MEM_MAP_PRIVATE);
  pool_t pool;
  for (int step = 0; step < 4; step++) {
    provider_ops.ext_ctl = pool_ops.ext_ctl = step % 2 ? control : NULL;
    provider_ops.version = pool_ops.version = UMF_MAKE_VERSION(1, (step / 2));
    SHOW(umfMemoryProviderCreate(&provider_ops, NULL, &provider) ?: umfMemoryProviderDestroy(provider));
    SHOW(umfPoolCreate(&pool_ops, under, NULL, 0, &pool) ?: umfPoolDestroy(pool));
  }
  MUST(umfMemoryProviderDestroy(under));
}

static void new_objects(void) {
  umf_memory_provider_ops_t provider_ops = *umfOsMemoryProviderOps();
  umf_memory_pool_ops_t pool_ops = *umfProxyPoolOps();
  provider_ops.initialize = start, provider_ops.finalize = stop, provider_ops.get_name = name_of, provider_ops.ext_ctl = control;
  pool_ops.initialize = start_pool, pool_ops.finalize = stop, pool_ops.get_name = name_of, pool_ops.ext_ctl = control;
  provider_t provider, under = os_provider(UMF_MEM_MAP_PRIVATE);
  pool_t pool;
  MUST(umfCtlSet("umf.provider.default.own.a.b", "first", 5) || umfCtlSet("umf.pool.default.own.c", "second", 7));
  MUST(umfCtlSet("umf.pool.default.unnamed.d", "third", 5) || umfCtlSet("umf.provider.default.unnamed.d", "fourth", 6));
  MUST(umfCtlSet("umf.pool.default.owner.e", "fifth", 5));
  for (int step = 0; step < 9; step++) {
    welcome = (int[]){0, UMF_RESULT_ERROR_INVALID_CTL_PATH, 6}[step % 3];
    if (step >= 3) provider_ops.version = pool_ops.version = UMF_MAKE_VERSION(1, (step / 3 - 1));
    SHOW(umfMemoryProviderCreate(&provider_ops, NULL, &provider) ?: umfMemoryProviderDestroy(provider));
    SHOW(umfPoolCreate(&pool_ops, under, NULL, 0, &pool) ?: umfPoolDestroy(pool));
  }
  provider_ops.version = UMF_PROVIDER_OPS_VERSION_CURRENT, provider_ops.get_cache_line_size = NULL;
  SHOW(umfMemoryProviderCreate(&provider_ops, NULL, &provider));
  MUST(umfMemoryProviderDestroy(under));
}

static void show_text(const char *path, size_t room) {
  char text[64] = "";
  umf_result_t result = umfCtlGet(path, text, room);
  printf("%s: %d, %s\n", path, result, text);
}

static void show_disjoint(const char *name) {
  const char *leaves[] = {"slab_min_size", "max_poolable_size", "capacity", "min_bucket_size", "pool_trace"};
  umf_disjoint_pool_params_handle_t params;
  MUST(umfDisjointPoolParamsCreate(&params) || umfDisjointPoolParamsSetName(params, name));
  pool_t pool = make_pool(umfDisjointPoolOps(), os_provider(UMF_MEM_MAP_PRIVATE), params);
  for (int i = 0; i < 5; i++) {
    size_t value = 0;
    SHOW(umfCtlGet("umf.{}.by_handle.{}.params.{}", &value, i < 4 ? 8 : 4, "pool", pool, leaves[i]) ? -1 : value);
  }
  size_t capacity = 9;
  SHOW(umfCtlSet("umf.pool.by_handle.{}.params.capacity", &capacity, sizeof capacity, pool));
  MUST(umfFree(umfPoolMalloc(pool, 8)) || umfPoolDestroy(pool) || umfDisjointPoolParamsDestroy(params));
}

static void *set_many(void *number) {
  for (int i = 0; i < 50; i++) {
    char path[64];
    snprintf(path, sizeof path, "umf.pool.default.many.%zu", (size_t)number * 50 + i);
    MUST(umfCtlSet(path, path, strlen(path)));
  }
  return NULL;
}

static void defaults(void) {
  size_t value = 3;
  pthread_t threads[4];
  for (size_t i = 0; i < 4; i++) MUST(pthread_create(&threads[i], NULL, set_many, (void *)i));
  for (int i = 0; i < 4; i++) MUST(pthread_join(threads[i], NULL));
  for (int i = 0; i < 200; i++) {
    char path[64], text[64] = "";
    snprintf(path, sizeof path, "umf.pool.default.many.%d", i);
    ASSERT(!umfCtlGet(path, text, sizeof text) && !strcmp(path, text));
  }
  MUST(umfCtlSet("umf.pool.default.many.7", "again", 5));
  show_text("umf.pool.default.many.7", 64), show_text("umf.pool.default.many.7", 4);
  show_text("umf.provider.default.many.7", 64);
  SHOW(umfCtlSet("umf.pool.default.many.7", NULL, 5));
  SHOW(umfCtlSet("umf.pool.default.many.7", &value, 0));
  SHOW(umfCtlGet("umf.pool.default.many.7", &value, 0));
  SHOW(umfCtlExec("umf.pool.default.many.7", NULL, 0));
  SHOW(umfCtlSet("umf.pool.default.{}.x", &value, 8, "many"));
  SHOW(umfCtlGet("umf.nothing", NULL, 8));
  SHOW(umfCtlExec("umf.nothing", NULL, 8));
  SHOW(umfCtlExec("umf.nothing", &value, 0));
  SHOW(umfCtlSet("umf.pool.default.disjoint.params.capacity", &value, sizeof value));
  SHOW(umfCtlSet("umf.pool.default.disjoint.params.min_bucket_size", &value, sizeof value));
  value = 8192;
  SHOW(umfCtlSet("umf.pool.default.mine.params.slab_min_size", &value, sizeof value));
  show_disjoint("disjoint"), show_disjoint("mine");
}

static void show_logger(void) {
  int level = 0;
  bool flag = 0;
  show_text("umf.logger.output", 64);
  /* UMF gives only whether the level is 0. */
  SHOW(umfCtlGet("umf.logger.level", &level, sizeof level) ? -1 : level % 256 != 0);
  SHOW(umfCtlGet("umf.logger.flush_level", &level, sizeof level) ? -1 : level);
  SHOW(umfCtlGet("umf.logger.timestamp", &flag, sizeof flag) ? -1 : flag);
  SHOW(umfCtlGet("umf.logger.pid", &flag, sizeof flag) ? -1 : flag);
}

static void logger(void) {
  show_logger();
  for (int level = 5; level >= 4; level--) SHOW(umfCtlSet("umf.logger.level", &level, sizeof level));
  SHOW(umfCtlSet("umf.logger.flush_level", &(int){1}, sizeof(int)));
  SHOW(umfCtlSet("umf.logger.level", &(int){1}, 1));
  SHOW(umfCtlSet("umf.logger.pid", &(bool){true}, 1) || umfCtlSet("umf.logger.timestamp", &(bool){true}, 1));
  SHOW(umfCtlSet("umf.logger.output", "own.log", 8) || access("own.log", F_OK) || unlink("own.log"));
  SHOW(umfCtlSet("umf.logger.nothing", "x", 2));
  show_logger();
  show_text("umf.logger.output", 3);
  SHOW(umfCtlSet("umf.logger.output", "no/such/folder", 15));
  show_text("umf.logger.output", 64);
}

int main(int count, char **arguments) {
  if (count > 1) {
    show_text("umf.pool.default.x.both", 64), show_text("umf.pool.default.x.variable", 64);
    show_text("umf.provider.default.x.file", 64);
    show_logger(), show_disjoint("disjoint"), new_objects();
    return 0;
  }
  nameless(), new_objects(), defaults(), logger();
  FILE *file = fopen("umf.conf", "w");
  fputs("# A comment\r\numf.pool.default.x.both = file; # and another\r\n\r\numf.provider.default.x.file=1;\n"
        "umf.pool.default.disjoint.params.capacity=7;umf.pool.default.own.f=6;umf.logger.pid=1;", file);
  fclose(file), fflush(stdout);
  setenv("UMF_CONF", "umf.pool.default.x.both=variable;umf.pool.default.x.variable=v;umf.logger.output=stderr;"
         "umf.logger.level=4;umf.pool.default.disjoint.params.slab_min_size=131072", 1);
  setenv("UMF_CONF_FILE", "umf.conf", 1);
  return execl(arguments[0], arguments[0], "configured", NULL);
}
