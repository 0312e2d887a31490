/* Each program prints what it sees. compare.sh requires the same lines from both libraries. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <umf.h>
#include <umf/experimental/ctl.h>
#include <umf/experimental/memory_properties.h>
#include <umf/ipc.h>
#include <umf/memory_pool.h>
#include <umf/memory_provider.h>
#include <umf/pools/pool_disjoint.h>
#include <umf/pools/pool_proxy.h>
#include <umf/pools/pool_scalable.h>
#include <umf/providers/provider_cuda.h>
#include <umf/providers/provider_file_memory.h>
#include <umf/providers/provider_fixed_memory.h>
#include <umf/providers/provider_os_memory.h>

#define MIB ((size_t)1 << 20)
#define SHOW(value) (printf("%s = %lld\n", #value, (long long)(value)), fflush(stdout))
#define MUST(call) must((call) == 0, #call)
#define ASSERT(holds) must((holds), #holds)

typedef umf_memory_pool_handle_t pool_t;
typedef umf_memory_provider_handle_t provider_t;

static inline void must(int holds, const char *what) {
  if (!holds) fprintf(stderr, "failed: %s\n", what), exit(1);
}

static inline double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static inline provider_t os_provider(umf_memory_visibility_t visibility) {
  umf_os_memory_provider_params_handle_t params;
  provider_t provider;
  MUST(umfOsMemoryProviderParamsCreate(&params));
  MUST(umfOsMemoryProviderParamsSetVisibility(params, visibility));
  MUST(umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider));
  MUST(umfOsMemoryProviderParamsDestroy(params));
  return provider;
}

static inline provider_t file_provider(const char *path, umf_memory_visibility_t visibility) {
  umf_file_memory_provider_params_handle_t params;
  provider_t provider;
  MUST(umfFileMemoryProviderParamsCreate(path, &params));
  MUST(umfFileMemoryProviderParamsSetVisibility(params, visibility));
  MUST(umfMemoryProviderCreate(umfFileMemoryProviderOps(), params, &provider));
  MUST(umfFileMemoryProviderParamsDestroy(params));
  return provider;
}

static inline provider_t fixed_provider(void *memory, size_t size) {
  umf_fixed_memory_provider_params_handle_t params;
  provider_t provider;
  MUST(umfFixedMemoryProviderParamsCreate(memory, size, &params));
  MUST(umfMemoryProviderCreate(umfFixedMemoryProviderOps(), params, &provider));
  MUST(umfFixedMemoryProviderParamsDestroy(params));
  return provider;
}

/* The pool owns the provider. */
static inline pool_t make_pool(const umf_memory_pool_ops_t *ops, provider_t provider, const void *params) {
  pool_t pool;
  MUST(umfPoolCreate(ops, provider, params, UMF_POOL_CREATE_FLAG_OWN_PROVIDER, &pool));
  return pool;
}

static inline pool_t pool_of(const void *address) {
  pool_t pool = NULL;
  umfPoolByPtr(address, &pool);
  return pool;
}

static inline int is_filled(const void *block, int byte, size_t size) {
  const unsigned char *bytes = block;
  return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* A property of at most eight bytes, or minus the error. */
static inline int64_t property(const void *address, umf_memory_property_id_t id) {
  umf_memory_properties_handle_t properties;
  int64_t value = 0;
  umf_result_t result = umfGetMemoryPropertiesHandle(address, &properties);
  if (!result) result = umfGetMemoryProperty(properties, id, &value, sizeof value);
  return result ? -(int64_t)result : value;
}
