/* A program that never uses CUDA, and a library of its that wraps `getpid` with RTLD_NEXT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef LIBRARY
pid_t getpid(void) { return ((pid_t (*)(void))dlsym(RTLD_NEXT, "getpid"))() > 0 ? 42 : 0; }
int finds_itself(void) { return dlsym(RTLD_DEFAULT, "finds_itself") != NULL; }
#else
int main(int count, char **arguments) {
  void *library = dlopen(arguments[count - 1], RTLD_NOW | RTLD_LOCAL);
  printf("%d %d", getpid() == 42, ((int (*)(void))dlsym(library, "finds_itself"))());
  printf(" %d", dlerror() != NULL);
  printf(" %d", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") != NULL);
  printf(" %d", dlerror() != NULL);
  printf(" %d\n", dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != NULL);
}
#endif
