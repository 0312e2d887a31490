// The malloc family's meanings. It passes on glibc, and must on umpool. With an argument, it does that one thing.
#undef NDEBUG
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <new>
#include <string>
#include <thread>
#include <utility>
#include <vector>

static std::string early(1000, 'x');
static volatile size_t huge = SIZE_MAX - 100;
static const size_t MIB = 1 << 20;

static bool is_aligned(void *block, size_t to) { return block && reinterpret_cast<uintptr_t>(block) % to == 0; }
#define FAILS(call, code) assert((errno = 0, !(call)) && errno == code)

static size_t resident() {
  size_t pages = 0;
  FILE *file = fopen("/proc/self/statm", "r");
  assert(fscanf(file, "%*u %zu", &pages) == 1 && !fclose(file));
  return pages * 4096;
}

static void edges() {
  void *a = malloc(0), *b = malloc(0), *out = &out;
  assert(a && b && a != b && !realloc(a, 0) && malloc_usable_size(nullptr) == 0);
  FAILS(malloc(huge), ENOMEM), FAILS(calloc(huge / 2, 4), ENOMEM), FAILS(realloc(b, huge), ENOMEM);
  FAILS(reallocarray(b, huge / 2, 4), ENOMEM), FAILS(memalign(huge, 1), EINVAL), FAILS(pvalloc(huge), ENOMEM);
  assert(posix_memalign(&out, 24, 1) == EINVAL && posix_memalign(&out, 4, 1) == EINVAL);
  assert(posix_memalign(&out, 64, huge) == ENOMEM && out == &out && is_aligned(memalign(48, 1), 64));
  assert(is_aligned(valloc(1), 4096) && malloc_usable_size(pvalloc(1)) >= 4096);
  for (size_t size = 1; size < 20 * MIB; size = size * 3 + 1)
    for (size_t align = 8; align <= 4 * MIB; align *= 8) {
      errno = 77;
      assert(!posix_memalign(&out, align, size) && is_aligned(out, align) && is_aligned(b = aligned_alloc(align, size), align));
      memset(out, 1, malloc_usable_size(out)), free(out), free(b), free(nullptr);
      auto *bytes = static_cast<char *>(calloc(size, 1));
      assert(is_aligned(bytes, 16) && !bytes[0] && !bytes[size - 1]);
      bytes[size - 1] = 5;
      assert((bytes = static_cast<char *>(realloc(bytes, size * 2)))[size - 1] == 5 && errno == 77);
      free(bytes);
    }
}

static void trims(size_t most_kept) {
  std::vector<void *> blocks(200000);
  size_t before = resident(), used = mallinfo2().uordblks;
  for (void *&block : blocks) block = memset(malloc(1000), 1, 1000);
  assert(mallinfo2().uordblks >= used + 190 * MIB);
  void *last = malloc(1000);
  for (void *block : blocks) free(block);
  assert(malloc_trim(0) == 1);
  assert(resident() < before + most_kept);
  free(last);
}

// Takes small blocks until there are none, gives them back, and prints their MiB.
static void fill() {
  size_t count = 0;
  void *last = nullptr;
  for (void *block; (block = malloc(128)); last = block, count++) *static_cast<void **>(block) = last;
  while (last) free(std::exchange(last, *static_cast<void **>(last)));
  printf("%zu\n", count * 128 / MIB);
}

static void cpp() {
  struct alignas(4096) Page {};
  static int calls;
  std::set_new_handler([] { calls++, std::set_new_handler(nullptr); });
  try {
    assert(!operator new(huge / 4));
  } catch (const std::bad_alloc &) {
  }
  Page *pages = new Page[3];
  assert(calls == 1 && !operator new(huge / 4, std::nothrow) && is_aligned(pages, 4096));
  delete[] pages;
}

static void threads_forks_and_libraries(const char *program) {
  static pthread_key_t key;
  // It allocates in every round of a thread's teardown.
  pthread_key_create(&key, [](void *old) { free(old), pthread_setspecific(key, malloc(100)); });
  std::atomic<bool> is_over{false};
  std::vector<std::thread> busy;
  for (int count = 0; count < 3; count++)
    busy.emplace_back([&] {
      for (size_t step = 0; !is_over; step++) {
        std::thread([] {
          thread_local std::string kept(5000, 'y');
          pthread_setspecific(key, strdup(kept.c_str()));
        }).join();
        free(realloc(malloc(step % 5000), step % 7 * 100000 + 1));
      }
    });
  for (int round = 0; round < 40; round++) {
    // Each has thread-local variables, so the loader must grow every thread's table of those.
    void *library = dlopen((std::string(program) + std::to_string(round) + ".so").c_str(), RTLD_NOW);
    assert(reinterpret_cast<int (*)()>(dlsym(library, "touch"))() == 1);
    int status = -1;
    if (!fork()) std::thread([] { free(malloc(MIB)), _exit(early.size() != 1000); }).join();
    assert(wait(&status) > 0 && status == 0);
  }
  is_over = true;
  for (std::thread &thread : busy) thread.join();
}

int main(int count, char **arguments) {
  alarm(120);
  std::string only = count > 1 ? arguments[1] : "";
  char *volatile block = static_cast<char *>(malloc(100));
  if (only == "twice") free(block), free(block);
  else if (only == "inside") free(block + 16);
  else if (only == "stale") free(block), block = static_cast<char *>(realloc(block, 1000));
  else if (only == "limit") assert(malloc(90 * MIB)), FAILS(malloc(20 * MIB), ENOMEM);
  else if (only == "fill") fill();
  else if (only == "trim") trims(8 * MIB);
  else edges(), trims(20 * MIB), cpp(), threads_forks_and_libraries(arguments[0]);
}
