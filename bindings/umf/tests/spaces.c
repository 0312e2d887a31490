/* Memory spaces, targets and policies, and where the OS provider puts its pages. */
#include "common.h"
#include <sys/syscall.h>
#include <umf/experimental/memspace.h>
#include <unistd.h>

typedef umf_const_memspace_handle_t space_t;

static unsigned first_node;

static void show_space(space_t space) {
  SHOW(umfMemspaceMemtargetNum(space));
  for (unsigned i = 0; i < umfMemspaceMemtargetNum(space); i++) {
    umf_const_memtarget_handle_t target = umfMemspaceMemtargetGet(space, i);
    umf_memtarget_type_t type;
    size_t capacity;
    unsigned id;
    MUST(umfMemtargetGetType(target, &type) || umfMemtargetGetId(target, &id) || umfMemtargetGetCapacity(target, &capacity));
    printf("node %u, type %d, %zu bytes\n", id, type, capacity);
  }
  SHOW(umfMemspaceMemtargetGet(space, umfMemspaceMemtargetNum(space)));
}

/* Shows the kernel's policy for the first and the last page of a chunk. Its two kinds of "preferred" count as one. */
static void show_policy(provider_t provider) {
  char *chunk;
  MUST(umfMemoryProviderAlloc(provider, 9 * 4096, 0, (void **)&chunk));
  for (int page = 0; page < 9; page += 8) {
    unsigned long nodes[16] = {0};
    int mode = -1;
    chunk[page * 4096] = 1;
    syscall(SYS_get_mempolicy, &mode, nodes, 1024, chunk + page * 4096, 2);
    printf("mode %d, nodes %lx\n", mode == 5 ? 1 : mode, nodes[0]);
  }
  MUST(umfMemoryProviderFree(provider, chunk, 9 * 4096) || umfMemoryProviderDestroy(provider));
}

static int verdict(space_t space, umf_const_memtarget_handle_t target, void *value) { return *(int *)value; }

static void edits(space_t all) {
  umf_const_memtarget_handle_t target = umfMemspaceMemtargetGet(all, 0);
  umf_memspace_handle_t space, copy;
  provider_t provider;
  unsigned absent = 1000;
  MUST(umfMemspaceNew(&space));
  SHOW(umfMemoryProviderCreateFromMemspace(space, NULL, &provider));
  SHOW(umfMemspaceMemtargetRemove(space, target));
  SHOW(umfMemspaceMemtargetAdd(space, target));
  SHOW(umfMemspaceMemtargetAdd(space, target));
  MUST(umfMemspaceClone(space, &copy));
  SHOW(umfMemspaceMemtargetRemove(space, umfMemspaceMemtargetGet(space, 0)));
  show_space(space), show_space(copy);
  MUST(umfMemspaceDestroy(space));
  for (int step = 0; step < 8; step++) {
    int value = step - 1;
    MUST(umfMemspaceClone(copy, &space));
    if (step < 3) SHOW(umfMemspaceUserFilter(space, verdict, &value));
    else if (step < 5) SHOW(umfMemspaceFilterById(space, step == 3 ? &first_node : &absent, 1));
    else SHOW(umfMemspaceFilterByCapacity(space, step == 5 ? 1 : step == 6 ? INT64_MAX : -1));
    SHOW(umfMemspaceMemtargetNum(space));
    MUST(umfMemspaceDestroy(space));
  }
  SHOW(umfMemspaceFilterById(copy, NULL, 1));
  SHOW(umfMemspaceFilterById(copy, &absent, 0));
  SHOW(umfMemspaceUserFilter(copy, NULL, NULL));
  SHOW(umfMemspaceMemtargetAdd(copy, NULL));
  SHOW(umfMemspaceClone(copy, NULL));
  MUST(umfMemspaceDestroy(copy));
}

static void policies(space_t space) {
  umf_mempolicy_split_partition_t parts[] = {{1, first_node}, {2, first_node}};
  umf_mempolicy_handle_t policy;
  provider_t provider;
  pool_t pool;
  MUST(umfMemoryProviderCreateFromMemspace(space, NULL, &provider));
  show_policy(provider);
  SHOW(umfPoolCreateFromMemspace(space, NULL, NULL));
  if (!umfPoolCreateFromMemspace(space, NULL, &pool)) MUST(umfFree(umfPoolMalloc(pool, 8)) || umfPoolDestroy(pool));
  for (int step = 0; step < 8; step++) {
    MUST(umfMempolicyCreate(step / 2, &policy));
    if (step % 2) SHOW(umfMempolicySetInterleavePartSize(policy, 5000));
    if (step % 2) SHOW(umfMempolicySetCustomSplitPartitions(policy, parts, 2));
    MUST(umfMemoryProviderCreateFromMemspace(space, policy, &provider) || umfMempolicyDestroy(policy));
    show_policy(provider);
  }
}

static void modes(void) {
  for (int step = 0; step < 16; step++) {
    umf_numa_split_partition_t part = {step == 12, first_node};
    umf_os_memory_provider_params_handle_t params;
    provider_t provider;
    if (step == 6 || step == 10) continue; /* How UMF says "the local node" to the kernel is hwloc's choice. */
    MUST(umfOsMemoryProviderParamsCreate(&params));
    MUST(umfOsMemoryProviderParamsSetNumaMode(params, step < 12 ? step / 2 : step < 14 ? UMF_NUMA_MODE_SPLIT : 2 * step - 26));
    if (step % 2 || step >= 12) MUST(umfOsMemoryProviderParamsSetNumaList(params, &first_node, 1));
    if (step == 12 || step == 13) MUST(umfOsMemoryProviderParamsSetPartitions(params, &part, 1));
    if (step >= 14) MUST(umfOsMemoryProviderParamsSetPartSize(params, 8192));
    umf_result_t result = umfMemoryProviderCreate(umfOsMemoryProviderOps(), params, &provider);
    printf("step %d: %d\n", step, result);
    if (!result) show_policy(provider);
    MUST(umfOsMemoryProviderParamsDestroy(params));
  }
}

int main(void) {
  space_t all = umfMemspaceHostAllGet();
  umf_memspace_handle_t space;
  provider_t provider;
  ASSERT(all != NULL && all == umfMemspaceHostAllGet());
  MUST(umfMemtargetGetId(umfMemspaceMemtargetGet(all, 0), &first_node));
  MUST(umfMemspaceCreateFromNumaArray(&first_node, 1, &space));
  show_space(all), show_space(space);
  SHOW(umfMemspaceMemtargetNum(umfMemspaceHighestCapacityGet()) > 0);
  edits(all);
  policies(space);
  modes();
  MUST(umfMemoryProviderCreateFromMemspace(all, NULL, &provider));
  show_policy(provider);
  MUST(umfMemspaceDestroy(space));
  SHOW(umfMemspaceCreateFromNumaArray(NULL, 1, &space));
  SHOW(umfMemspaceCreateFromNumaArray(&first_node, 0, &space));
  SHOW(umfMemspaceCreateFromNumaArray(&first_node, 1, NULL));
  SHOW(umfMemoryProviderCreateFromMemspace(NULL, NULL, &provider));
  SHOW(umfMemoryProviderCreateFromMemspace(all, NULL, NULL));
  SHOW(umfMemspaceNew(NULL));
  SHOW(umfMemspaceMemtargetNum(NULL));
  SHOW(umfMemspaceMemtargetGet(NULL, 0));
  SHOW(umfMemspaceFilterByCapacity(NULL, 1));
  SHOW(umfMemtargetGetId(NULL, &first_node));
  SHOW(umfMemtargetGetType(umfMemspaceMemtargetGet(all, 0), NULL));
  SHOW(umfMemtargetGetCapacity(umfMemspaceMemtargetGet(all, 0), NULL));
  SHOW(umfMempolicyCreate(UMF_MEMPOLICY_BIND, NULL));
  SHOW(umfMempolicyDestroy(NULL));
  SHOW(umfMempolicySetInterleavePartSize(NULL, 1));
  SHOW(umfMempolicySetCustomSplitPartitions(NULL, NULL, 0));
}
