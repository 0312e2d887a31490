/* Shares a block with a copy of itself that runs on another release's library.
 * usage: releases FOLDER_OF_THE_OTHER_LIBRARY */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <umpool.h>
#include <unistd.h>

/* Lets the other process go on, and waits until it has done the same. */
static void take_turns(int peer) { assert(write(peer, "", 1) == 1 && read(peer, &(char){0}, 1) == 1); }

static int opener(void) {
  umpool_ipc_handle handle;
  char *block, *again;
  size_t size;
  assert(read(0, &handle, sizeof handle) == sizeof handle);
  assert(!umpool_ipc_open(&handle, (void **)&block, &size) && size >= 5000 && !strcmp(block, "hello"));
  assert(!umpool_ipc_open(&handle, (void **)&again, NULL) && again == block && !umpool_ipc_close(again));
  strcpy(block, "back");
  take_turns(0);
  /* The exporter has freed it: the handle is stale, and the bytes are still ours. */
  assert(umpool_ipc_open(&handle, (void **)&again, NULL) && !strcmp(block, "back"));
  return umpool_ipc_close(block);
}

int main(int count, char **arguments) {
  if (count == 1) return opener();
  int ends[2], status;
  assert(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
  if (!fork()) {
    dup2(ends[1], 0), setenv("LD_LIBRARY_PATH", arguments[1], 1);
    return execl(arguments[0], arguments[0], NULL);
  }
  close(ends[1]);

  umpool_set *set;
  umpool_pool *pool;
  umpool_ipc_handle handle;
  assert(!umpool_open("providers.ram = { kind = 'os', shared = true }\n[pools.main]", &set) && !umpool_get(set, "main", &pool));
  char *block = strcpy(umpool_alloc(pool, 5000, 0), "hello");
  assert(!umpool_ipc_export(pool, block, &handle) && write(ends[0], &handle, sizeof handle) == sizeof handle);
  assert(read(ends[0], &(char){0}, 1) == 1 && !strcmp(block, "back") && !umpool_free(pool, block));
  for (int i = 0; i < 100; i++) memset(umpool_alloc(pool, 5000, 0), 1, 5000);
  assert(write(ends[0], "", 1) == 1 && wait(&status) > 0 && status == 0);
  umpool_close(set);
}
