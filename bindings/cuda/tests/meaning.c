/* What the driver's allocation calls mean. Each case says what it sees, on a GPU or on the fake driver. */
#include "driver.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GLOBAL = 0, RELAXED = 2, NOT_READY = 600 };
enum { INTERNAL_DEPENDENCIES = 3, RESERVED = 5, RESERVED_HIGH, USED, USED_HIGH };

/* It waits for some nanoseconds, and then writes 1 if it has an address. */
static const char KERNEL[] =
    ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry late(.param .u64 to, .param .u64 wait) {\n"
    ".reg .u64 a, b, c; .reg .pred p; ld.param.u64 a, [wait]; mov.u64 b, %globaltimer; add.u64 a, a, b;\n"
    "again: mov.u64 b, %globaltimer; setp.lt.u64 p, b, a; @p bra again;\n"
    "ld.param.u64 c, [to]; setp.ne.u64 p, c, 0; @p st.u32 [c], 1; ret; }";

static word context, kernel, one, two;

static word new_stream(word flags) {
  word stream;
  OK(CU(cuStreamCreate, &stream, flags));
  return stream;
}

static void launch(word stream, word block, word milliseconds) {
  word wait = milliseconds * 1000000, *arguments[] = {&block, &wait}, work;
  if (is_fake() && block) OK(CU(fakeLaunch, stream || !is_way("per_thread") ? stream : 2, block, 4, &work));
  else OK(CU(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0));
}

static void keep_busy(word stream) { launch(stream, 0, 400); }
static int is_busy(word stream) { return CU(cuStreamQuery, stream) == NOT_READY; }
static void finish(void) { OK(CU(cuCtxSynchronize)); }

static void start(void) {
  word module;
  OK(CU(cuInit));
  OK(CU(cuDevicePrimaryCtxRetain, &context, 0));
  OK(CU(cuCtxSetCurrent, context));
  OK(CU(cuModuleLoadData, &module, KERNEL));
  OK(CU(cuModuleGetFunction, &kernel, module, "late"));
  one = new_stream(1), two = new_stream(1);
  launch(one, 0, 0), finish();
}

static word plain(word size) {
  word block;
  OK(CU2(cuMemAlloc, &block, size));
  return block;
}

static word ordered(word size, word stream) {
  word block;
  OK(CU(cuMemAllocAsync, &block, size, stream));
  return block;
}

static word pinned(word size, word flags) {
  word block;
  OK(CU(cuMemHostAlloc, &block, size, flags));
  return block;
}

static word free_bytes(void) {
  word free, total;
  OK(CU2(cuMemGetInfo, &free, &total));
  return free;
}

static word figure(word pool, word attribute) {
  word value;
  OK(CU(cuMemPoolGetAttribute, pool, attribute, &value));
  return value;
}

static word default_pool(void) {
  word pool;
  OK(CU(cuDeviceGetDefaultMemPool, &pool, 0));
  return pool;
}

/* Whether what the stream writes to a block stays there, whatever its last owner had left pending. */
static int is_safe(word block, word stream) {
  unsigned value = 0;
  if (is_fake()) return !CU(fakeIsOrdered, block, 4, stream || !is_way("per_thread") ? stream : 2, &value) && value;
  OK(CU(cuMemsetD32Async, block, 7, 1, stream));
  finish();
  OK(CU2(cuMemcpyDtoH, &value, block, 4));
  return value == 7;
}

static void errors(void) {
  word block = 0;
  OK(CU(cuInit));
  SAY(CU2(cuMemAlloc, &block, 8));
  SAY(CU(cuMemAllocAsync, &block, 8, 0));
  SAY(CU(cuMemHostAlloc, &block, 8, 0));
  start();
  SAY(CU2(cuMemAlloc, &block, 0));
  SAY(CU(cuMemAllocAsync, &block, 0, one));
  SAY(CU(cuMemHostAlloc, &block, 0, 0));
  SAY(CU2(cuMemAlloc, 0, 8));
  SAY(CU2(cuMemAlloc, &block, 400000 * MIB));
  SAY(CU(cuMemAllocAsync, &block, 400000 * MIB, one));
  SAY(CU2(cuMemFree, 0));
  SAY(CU(cuMemFreeAsync, 0, one));
  SAY(CU(cuMemFreeHost, 0));
  for (word size = 1000; size < 100 * MIB; size *= 200) {
    SAY((block = plain(size)) % 256);
    SAY(CU2(cuMemFree, block + 256));
    SAY(CU(cuMemFreeHost, block));
    SAY(CU2(cuMemFree, block));
    SAY(CU2(cuMemFree, block));
    SAY(CU(cuMemFreeAsync, block, one));
    SAY((block = ordered(size, one)) % 256);
    SAY(CU(cuMemFreeAsync, block + 256, one));
    SAY(CU(cuMemFreeHost, block));
    SAY(CU(cuMemFreeAsync, block, one));
    finish();
    SAY(CU(cuMemFreeAsync, block, one));
    SAY(CU2(cuMemFree, block));
    SAY((block = pinned(size, 0)) % 256);
    SAY(CU(cuMemFreeHost, block + 256));
    SAY(CU(cuMemFreeHost, block));
    SAY(CU(cuMemFreeHost, block));
  }
}

static void waits(void) {
  start();
  word size = 4 * MIB, a = plain(size), b = plain(size), c = ordered(size, two), d = ordered(size, two), e = pinned(size, 0);
  finish(), keep_busy(one);
  OK(CU2(cuMemFree, c));
  SAY(is_busy(one));
  OK(CU(cuMemFreeAsync, d, one));
  OK(CU(cuMemFreeAsync, a, one));
  SAY(is_busy(one));
  plain(size), ordered(size, two);
  SAY(is_busy(one));
  OK(CU(cuMemPoolTrimTo, default_pool(), 0));
  SAY(is_busy(one));
  OK(CU2(cuMemFree, b));
  SAY(is_busy(one));
  keep_busy(one);
  OK(CU(cuMemFreeHost, e));
  SAY(is_busy(one));
}

static void streams(void) {
  start();
  for (word round = 0; round < 24; round++) {
    word size = round % 2 ? 4000 : 6 * MIB, streams[] = {new_stream(1), one, 0, 2};
    word first = streams[round / 2 % 4], second = round < 8 ? two : round < 16 ? 0 : 1, block = ordered(size, first);
    launch(first, block, 5);
    OK(CU(cuMemFreeAsync, block, first));
    OK(CU2(cuStreamDestroy, streams[0]));
    /* It may have the handle of the one that is gone. */
    if (round < 2) second = new_stream(1);
    MUST(is_safe(block = ordered(size, second), second));
    OK(CU(cuMemFreeAsync, block, second));
    launch(one, block = plain(size), 5);
    OK(round % 3 ? CU2(cuMemFree, block) : CU(cuMemFreeAsync, block, one));
    MUST(is_safe(block = plain(size), two));
    OK(CU2(cuMemFree, block));
  }
}

#define CAPTURING(stream, mode, facts) ({ word graph; OK(CU2(cuStreamBeginCapture, stream, mode)); facts; SAY(CU(cuStreamEndCapture, stream, &graph)); })

static void captures(void) {
  start();
  word block, blocking = new_stream(0);
  for (word mode = GLOBAL; mode <= RELAXED; mode += RELAXED) {
    word a = ordered(MIB, one), b = ordered(MIB, two), c = plain(MIB), d = pinned(MIB, 0);
    OK(CU(cuMemFreeAsync, ordered(MIB, one), one));
    OK(CU2(cuMemFree, plain(MIB)));
    CAPTURING(one, mode, SAY(CU(cuMemAllocAsync, &block, MIB, one)); SAY(CU(cuMemFreeAsync, block, one)));
    CAPTURING(one, mode, SAY(CU(cuMemFreeAsync, a, one)));
    CAPTURING(one, mode, SAY(CU2(cuMemAlloc, &block, MIB)));
    CAPTURING(one, mode, SAY(CU2(cuMemFree, c)));
    CAPTURING(one, mode, SAY(CU(cuMemFreeHost, d)));
    CAPTURING(one, RELAXED, SAY(CU(cuMemFreeAsync, b, two)); SAY(free_bytes() > 0); SAY(CU(cuMemPoolTrimTo, default_pool(), 0)));
    CAPTURING(blocking, mode, SAY(CU(cuMemAllocAsync, &block, MIB, 1)));
    CAPTURING(is_way("per_thread") ? 0 : 2, mode, SAY(CU(cuMemAllocAsync, &block, MIB, 2)); SAY(CU(cuMemFreeAsync, block, 2)));
    SAY(CU(cuMemFreeAsync, a, one));
  }
  if (is_fake()) return;
  /* A stream that has used the pool joins through an event, and the graph then runs beside later blocks. */
  word event, graph, runnable, result = plain(4), value = 0;
  OK(CU(cuEventCreate, &event, 2));
  OK(CU(cuMemFreeAsync, ordered(MIB, two), two));
  OK(CU2(cuStreamBeginCapture, one, GLOBAL));
  OK(CU(cuEventRecord, event, one) || CU(cuStreamWaitEvent, two, event, 0));
  OK(CU(cuMemsetD32Async, block = ordered(MIB, two), 5, 1, two) || CU2(cuMemcpyDtoDAsync, result, block, 4, two));
  OK(CU(cuMemFreeAsync, block, two));
  OK(CU(cuEventRecord, event, two) || CU(cuStreamWaitEvent, one, event, 0));
  OK(CU(cuStreamEndCapture, one, &graph));
  OK(CU(cuGraphInstantiateWithFlags, &runnable, graph, 0));
  MUST(is_safe(block = ordered(MIB, two), two));
  OK(CU(cuGraphLaunch, runnable, one));
  finish();
  SAY(CU2(cuMemcpyDtoH, &value, result, 4) + value);
  SAY(CU2(cuMemcpyDtoH, &value, block, 4) + value);
}

static word new_pool(unsigned handle_types) {
  unsigned properties[22] = {1, handle_types, 1, 0};
  word pool;
  OK(CU(cuMemPoolCreate, &pool, properties));
  return pool;
}

static void pools(void) {
  start();
  word pools[] = {default_pool(), new_pool(0), new_pool(1)}, zero = 0, before = free_bytes(), a, b;
  for (word *pool = pools; pool < pools + 3; pool++) {
    OK(CU(cuMemAllocFromPoolAsync, &a, 300 * MIB, *pool, one));
    OK(CU(cuDeviceSetMemPool, 0, *pool));
    b = ordered(1000, one);
    SAY(figure(pools[0], USED)), SAY(figure(pools[1], USED)), SAY(figure(pools[2], USED));
    SAY(figure(*pool, RESERVED) >= figure(*pool, USED));
    SAY(free_bytes() <= before - 300 * MIB);
    OK(CU(cuMemFreeAsync, a, one));
    finish();
    SAY(figure(*pool, USED)), SAY(figure(*pool, USED_HIGH)), SAY(figure(*pool, RESERVED_HIGH) >= 300 * MIB);
    SAY(free_bytes() >= before - 100 * MIB);
    OK(CU(cuMemFreeAsync, b, one));
    finish();
    OK(CU(cuMemPoolSetAttribute, *pool, USED_HIGH, &zero));
    OK(CU(cuMemPoolTrimTo, *pool, 0));
    SAY(figure(*pool, USED_HIGH)), SAY(figure(*pool, RESERVED));
  }
  OK(CU(cuMemPoolDestroy, pools[2]) || CU(cuMemPoolDestroy, pools[1]));
  /* The program forbids waits that it has not asked for. */
  OK(CU(cuMemPoolSetAttribute, pools[0], INTERNAL_DEPENDENCIES, &zero));
  a = ordered(64 * MIB, one), keep_busy(one);
  OK(CU(cuMemFreeAsync, a, one));
  ordered(64 * MIB, two);
  OK(CU(cuStreamSynchronize, two));
  SAY(is_busy(one));
}

/* Leaves all of the device's memory in whatever caches there are. */
static void fill_caches(void) {
  static word blocks[4096];
  word count = 0;
  OK(CU2(cuMemFree, plain(200 * MIB)));
  for (word size = 4096 * MIB; size >= 16 * MIB; size /= 4)
    while (!CU(cuMemAllocAsync, blocks + count, size, one)) count++;
  while (count) OK(CU(cuMemFreeAsync, blocks[--count], one));
  finish();
}

static void room(void) {
  start();
  word before = free_bytes(), most = before / 10 * 9 / (2 * MIB) * 2 * MIB, block, module;
  unsigned on_device[8] = {1, 0, 1, 0};
  fill_caches();
  SAY(free_bytes() > before - 256 * MIB);
  SAY(CU(cuModuleLoadData, &module, KERNEL));
  SAY(CU2(cuMemFree, plain(most)));
  fill_caches();
  SAY(CU(cuMemCreate, &block, most, on_device, 0) || CU(cuMemRelease, block));
  OK(CU2(cuMemFree, plain(400 * MIB)));
  SAY(CU(cuMemAllocAsync, &block, free_bytes() - 300 * MIB, one));
}

static void exports(void) {
  start();
  word a = plain(5000), b = plain(5000), base, size, handle[8], other[8], flags = 0;
  SAY(CU2(cuMemGetAddressRange, &base, &size, b + 4999) || base != b || size < 5000);
  SAY(CU(cuIpcGetMemHandle, handle, ordered(5000, one)));
  SAY(CU(cuIpcGetMemHandle, handle, b + 512));
  if (!is_fake()) {
    /* The driver cuts small blocks from a larger one, and then gives that one's flags. */
    for (word asked = 0; asked < 8; asked++) {
      SAY(CU(cuMemHostGetFlags, &flags, a = pinned(4 * MIB, asked)) + flags);
      OK(CU(cuMemFreeHost, a));
    }
    char command[200];
    char *end = command + sprintf(command, "/proc/%d/exe opener ", getpid());
    for (int at = 0; at < 8; at++) end += sprintf(end, "%016lx", handle[at]);
    OK(CU2(cuMemsetD32, b, 42, 1));
    finish(), fflush(stdout);
    SAY(system(command));
  }
  OK(CU2(cuMemFree, b));
  SAY(CU2(cuMemGetAddressRange, &base, &size, b));
  if (!is_fake()) SAY(CU(cuIpcGetMemHandle, other, plain(5000)) || !memcmp(handle, other, 64));
}

static void opener(const char *text) {
  struct handle { word parts[8]; } handle;
  word block, value = 0;
  for (int at = 0; at < 8; at++) sscanf(text + 16 * at, "%16lx", handle.parts + at);
  start();
  OK(((int (*)(word *, struct handle, unsigned))symbol("cuIpcOpenMemHandle_v2"))(&block, handle, 1));
  SAY(CU2(cuMemcpyDtoH, &value, block, 4) + value);
}

/* Leaves blocks of each kind cached, and two live. */
static void use_everything(word stream) {
  word block = ordered(600 * MIB, stream);
  OK(CU2(cuMemFree, plain(300 * MIB)) || CU(cuMemFreeHost, pinned(MIB, 0)));
  plain(300 * MIB), pinned(MIB, 0);
  launch(stream, is_fake() ? block : 0, 5);
  OK(CU(cuMemFreeAsync, block, stream));
}

static void contexts(void) {
  start();
  word before = free_bytes(), second, kept, flags, is_active = 0;
  for (int round = 0; round < 3; round++) {
    use_everything(round ? one : 0);
    if (round == 2) kept = ordered(MIB, one), finish();
    OK(round ? CU2(cuDevicePrimaryCtxReset, 0) : CU2(cuDevicePrimaryCtxRelease, 0));
    SAY(CU(cuDevicePrimaryCtxGetState, 0, &flags, &is_active) + is_active);
    SAY(CU2(cuMemAlloc, &second, 8));
    start();
    SAY(free_bytes() > before - 100 * MIB);
  }
  /* Stream-ordered memory belongs to no context. */
  MUST(is_safe(kept, one));
  SAY(CU(cuMemFreeAsync, kept, one));
  /* A release that is not the last ends nothing. */
  OK(CU(cuDevicePrimaryCtxRetain, &second, 0));
  kept = plain(MIB);
  OK(CU2(cuDevicePrimaryCtxRelease, 0));
  MUST(is_safe(kept, one));
  OK(CU2(cuCtxCreate, &second, 0, 0));
  word stream = new_stream(1), block = ordered(MIB, one);
  OK(CU2(cuMemFree, plain(MIB)) || CU(cuMemFreeAsync, ordered(600 * MIB, stream), stream));
  OK(CU(cuStreamSynchronize, one) || CU(cuMemFreeAsync, block, stream));
  plain(300 * MIB);
  OK(CU2(cuCtxDestroy, second) || CU(cuCtxSetCurrent, context));
  MUST(is_safe(ordered(MIB, one), one));
  SAY(CU2(cuMemFree, kept));
  SAY(free_bytes() > before - 150 * MIB);
}

static void *work(void *number) {
  OK(CU(cuCtxSetCurrent, context));
  for (word round = 0; round < 60; round++) {
    word stream = round % 2 ? new_stream(1) : 2, size = 100 + (round * 7 + (word)number) % 13 * 300000;
    word a = ordered(size, stream), b = plain(size);
    launch(stream, a, 0), launch(stream, b, 0);
    OK(CU(cuMemFreeAsync, a, stream) || CU2(cuMemFree, b) || stream != 2 && CU2(cuStreamDestroy, stream));
  }
  return NULL;
}

static void threads(void) {
  start();
  pthread_t all[4];
  for (word at = 0; at < 4; at++) pthread_create(all + at, NULL, work, at);
  for (word at = 0; at < 4; at++) pthread_join(all[at], NULL);
  SAY(figure(default_pool(), USED));
  word block = plain(MIB);
  int status;
  fflush(stdout);
  if (!fork()) exit(0);
  SAY(wait(&status) && status);
  SAY(CU2(cuMemFree, block));
}

/* This one differs under umpool: it shows what is cached, and where a limit stops the program. */
static void caching(void) {
  start();
  word a = plain(3 * MIB), b = ordered(3 * MIB, one), c = pinned(3 * MIB, 0), block, count = 0, base, size;
  OK(CU2(cuMemFree, a) || CU(cuMemFreeAsync, b, one) || CU(cuMemFreeHost, c));
  finish();
  printf("cached:");
  for (word *kept = (word[]){a, b, c, 0}; *kept; kept++) printf(" %d", !CU2(cuMemGetAddressRange, &base, &size, *kept));
  OK(CU2(cuMemFree, plain(200 * MIB)));
  while (count < 20 && !(count % 2 ? CU2(cuMemAlloc, &block, 50 * MIB) : CU(cuMemAllocAsync, &block, 50 * MIB, one))) count++;
  printf("\nfitted: %lu, full: %d\n", count, free_bytes() < 50 * MIB);
}

int main(int count, char **arguments) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  alarm(60);
#define CASE(name) if (!strcmp(arguments[1], #name)) name()
  CASE(errors); CASE(waits); CASE(streams); CASE(captures); CASE(pools); CASE(room); CASE(exports); CASE(contexts);
  CASE(threads); CASE(caching);
  if (count > 2) opener(arguments[2]);
  const char *violations = "";
  if (is_fake()) OK(CU(fakeViolations, &violations));
  return fputs(violations, stdout), *violations != 0;
}
