/* Small-block workloads. Each line has the pool, the workload, and the best ns for one allocation and one free. */
#include "common.h"
#include <pthread.h>

#define PAIRS 2000000

static uint64_t draw(uint64_t *state) { return (*state = *state * 6364136223846793005u + 1442695040888963407u) >> 33; }

static char *take(pool_t pool, size_t size) {
  char *block = umfPoolMalloc(pool, size);
  return *(volatile char *)block = 1, block;
}

static void *fixed(void *pool) {
  for (int i = 0; i < PAIRS; i++) umfPoolFree(pool, take(pool, 64));
  return NULL;
}

/* 16 B to 4 KiB, with 10,000 live. */
static void *random_sizes(void *pool) {
  void *live[10000] = {0};
  uint64_t state = 1;
  for (int i = 0; i < PAIRS; i++) {
    void **slot = &live[draw(&state) % 10000];
    umfPoolFree(pool, *slot);
    *slot = take(pool, 16 + draw(&state) % 4081);
  }
  for (int i = 0; i < 10000; i++) umfPoolFree(pool, live[i]);
  return NULL;
}

static void *batch(void *pool) {
  static void *live[100000];
  for (int round = 0; round < PAIRS / 100000; round++) {
    for (int i = 0; i < 100000; i++) live[i] = take(pool, 64);
    for (int i = 0; i < 100000; i++) umfPoolFree(pool, live[i]);
  }
  return NULL;
}

/* Two threads, each with the work of `random_sizes`. */
static void *two_threads(void *pool) {
  pthread_t other;
  MUST(pthread_create(&other, NULL, random_sizes, pool));
  random_sizes(pool);
  MUST(pthread_join(other, NULL));
  return NULL;
}

int main(void) {
  void *(*workloads[])(void *) = {fixed, random_sizes, batch, two_threads};
  const char *names[] = {"fixed", "random", "batch", "threads"};
  for (int kind = 0; kind < 2; kind++)
    for (int i = 0; i < 4; i++) {
      pool_t pool = make_pool(kind ? umfScalablePoolOps() : umfDisjointPoolOps(), os_provider(UMF_MEM_MAP_PRIVATE), NULL);
      double best = 1e300;
      for (int round = 0; round < 5; round++) {
        double start = microseconds();
        workloads[i](pool);
        double taken = microseconds() - start;
        if (taken < best) best = taken;
      }
      printf("%s-%s %.1f\n", kind ? "scalable" : "disjoint", names[i], best * 1000 / PAIRS);
      MUST(umfPoolDestroy(pool));
    }
}
