/* Allocates in stream order on a simulated device. With kind = 'cuda', pass a cudaStream_t as the stream.
 * Build: cc streams.c $(pkg-config --cflags --libs umpool) */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <umpool.h>

static void require(int holds) {
  if (!holds) {
    fprintf(stderr, "umpool: %s\n", umpool_last_error());
    exit(1);
  }
}

int main(void) {
  umpool_set *set;
  umpool_pool *pool;
  void *stream = NULL; /* the default stream */
  require(umpool_open("[providers.gpu]\nkind = 'sim'\n[pools.main]\nlimit = '1GiB'\n", &set) == 0);
  require(umpool_get(set, "main", &pool) == 0);
  require(umpool_stream_attach(pool, stream) == 0);

  for (size_t mebibytes = 100; mebibytes <= 500; mebibytes += 100) {
    void *block = umpool_alloc_async(pool, mebibytes << 20, 0, stream);
    require(block != NULL);
    /* Queue kernels on the stream here. The free needs no wait. */
    require(umpool_free_async(pool, block, stream) == 0);
  }

  uint64_t held;
  require(umpool_stat(pool, "peak_held_bytes", &held) == 0);
  printf("umpool %s held at most %" PRIu64 " MiB\n", umpool_version(), held >> 20);

  require(umpool_alloc_async(pool, (size_t)2 << 30, 0, stream) == NULL);
  printf("past the limit: %s\n", umpool_last_error());

  require(umpool_stream_detach(pool, stream) == 0);
  umpool_close(set);
  return 0;
}
