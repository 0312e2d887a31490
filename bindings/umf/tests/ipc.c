/* A block seen from a second process. With an argument, it times the opens too. */
#include "common.h"
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCKS 200

static pool_t pool_for(int kind, const char *path) {
  const umf_memory_pool_ops_t *ops[] = {umfProxyPoolOps(), umfDisjointPoolOps(), umfScalablePoolOps()};
  return make_pool(ops[kind % 3], kind < 3 ? os_provider(UMF_MEM_MAP_SHARED) : file_provider(path, UMF_MEM_MAP_SHARED), NULL);
}

static void consume(int kind, int input, int timed) {
  static _Alignas(8) char handles[BLOCKS][8192];
  pool_t pool = pool_for(kind, "consumer");
  umf_ipc_handler_handle_t handler;
  FILE *stream = fdopen(input, "r");
  char *blocks[BLOCKS];
  size_t size;
  MUST(umfPoolGetIPCHandler(pool, &handler) || umfPoolGetIPCHandleSize(pool, &size));
  for (int i = 0; i < BLOCKS; i++) ASSERT(fread(handles[i], size, 1, stream) == 1);
  for (int round = 0; round < 2; round++) {
    double start = microseconds();
    for (int i = 0; i < BLOCKS; i++) MUST(umfOpenIPCHandle(handler, (void *)handles[i], (void **)&blocks[i]));
    if (timed) printf("%s: %.2f us\n", round ? "reopen" : "open", (microseconds() - start) / BLOCKS);
  }
  for (int i = 0; i < BLOCKS; i++) {
    MUST(umfCloseIPCHandle(blocks[i]));
    ASSERT(is_filled(blocks[i], i, 900));
    blocks[i][0] = 'x';
    MUST(umfCloseIPCHandle(blocks[i]));
  }
  SHOW(umfCloseIPCHandle(&size));
  SHOW(umfPoolDestroy(pool));
  _exit(0);
}

static void share(int kind, int timed) {
  int ends[2], status;
  MUST(pipe(ends));
  if (!fork()) close(ends[1]), consume(kind, ends[0], timed);
  pool_t pool = pool_for(kind, "producer");
  umf_ipc_handle_t handles[BLOCKS];
  char *blocks[BLOCKS];
  size_t size;
  for (int i = 0; i < BLOCKS; i++) {
    blocks[i] = memset(umfPoolMalloc(pool, 4096), i, 4096);
    MUST(umfGetIPCHandle(blocks[i] + 100, &handles[i], &size));
    ASSERT(write(ends[1], handles[i], size) == (ssize_t)size);
  }
  ASSERT(wait(&status) > 0 && status == 0);
  for (int i = 0; i < BLOCKS; i++) {
    ASSERT(blocks[i][100] == 'x');
    MUST(umfPutIPCHandle(handles[i]) || umfFree(blocks[i]));
  }
  SHOW(umfPoolDestroy(pool));
}

int main(int count, char **arguments) {
  /* UMF takes the exporter's descriptor with pidfd_getfd, which needs this. */
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  for (int kind = 0; kind < (count > 1 ? 1 : 6); kind++) share(kind, count > 1);
  pool_t pool = make_pool(umfDisjointPoolOps(), os_provider(UMF_MEM_MAP_PRIVATE), NULL);
  umf_ipc_handle_t handle;
  size_t size;
  void *block = umfPoolMalloc(pool, 8);
  SHOW(umfGetIPCHandle(block, &handle, &size));
  SHOW(umfPoolGetIPCHandleSize(pool, &size));
  SHOW(umfGetIPCHandle(&size, &handle, &size));
  SHOW(umfGetIPCHandle(NULL, &handle, &size));
  SHOW(umfFree(block) || umfPoolDestroy(pool));
}
