/* Driver calls without a toolkit, found in the way that WAY names: linked, dlsym, proc or per_thread. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef int (*function)(word, word, word, word, word, word, word, word, word, word, word);

#define MIB ((word)1 << 20)

static void *library;

static int is_way(const char *way) { return !strcmp(getenv("WAY"), way); }

static void *symbol(const char *name) {
  if (!library && !(library = dlopen("libcuda.so.1", RTLD_NOW))) exit(puts(dlerror()));
  return dlsym(library, name);
}

static int is_fake(void) { return symbol("fakeLaunch") != NULL; }

/* A static runtime asks cuGetProcAddress even for itself. */
static void *find(const char *stem, const char *name) {
  if (is_way("dlsym") || !strncmp(stem, "fake", 4)) return symbol(name);
  int (*ask)(const char *, void **, int, uint64_t, void *) = symbol("cuGetProcAddress_v2");
  void *found = NULL;
  ask("cuGetProcAddress", (void **)&ask, is_way("proc") ? 12000 : 11030, 0, NULL);
  /* Later versions of this one take other arguments. */
  ask(stem, &found, strcmp(stem, "cuCtxCreate") ? 12000 : 11030, is_way("proc") ? 0 : 2, NULL);
  return found;
}

static int call(void *found, const word *a) {
  return ((function)found)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

#ifdef LINKED
#define CALL(stem, name, ...) ({ extern int name(void) __attribute__((weak)); call(name, (word[11]){__VA_ARGS__}); })
#else
#define CALL(stem, name, ...) call(find(#stem, #name), (word[11]){__VA_ARGS__})
#endif
#define CU(stem, ...) CALL(stem, stem, __VA_ARGS__)
#define CU2(stem, ...) CALL(stem, stem##_v2, __VA_ARGS__)

/* A fact, which must be the same with umpool and without. */
#define SAY(fact) printf("%d: %s = %ld\n", __LINE__, #fact, (long)(fact))
#define MUST(fact) ((fact) ? (void)0 : (printf("%d: %s is false\n", __LINE__, #fact), exit(1)))
#define OK(call) ({ int code = (call); if (code) printf("%d: %s gave %d\n", __LINE__, #call, code), exit(1); })
