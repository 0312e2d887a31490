/* umpool: memory pools for CUDA, OpenCL and host memory. MIT OR Apache-2.0. C++ has umpool.hpp too.
 *
 * Any thread may call any function. One that returns int gives 0 on success, and otherwise an umpool_error_kind.
 * One that returns a pointer gives NULL on failure. A failed call changes nothing.
 * The variable UMPOOL_LOG sets what is logged to standard error: off, warn (the default) or debug.
 */
#ifndef UMPOOL_H
#define UMPOOL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct umpool_set umpool_set;     /* the open pools of a config */
typedef struct umpool_pool umpool_pool;   /* one of them */
typedef struct umpool_scope umpool_scope; /* owns the memory of captured graphs */
typedef uint64_t umpool_client;           /* one user of the owner-stream contract */

/* Later versions may add kinds. */
typedef enum umpool_error_kind {
  UMPOOL_OK = 0,
  UMPOOL_OUT_OF_MEMORY = 1,
  UMPOOL_INVALID_ARGUMENT = 2,
  UMPOOL_INVALID_POINTER = 3, /* a double, interior or foreign free */
  UMPOOL_INVALID_INPUT = 4,   /* a mistake in a config */
  UMPOOL_UNSUPPORTED = 5,
  UMPOOL_UNAVAILABLE = 6, /* a missing driver, device or process */
  UMPOOL_NATIVE = 7,      /* a driver or system call failed */
  UMPOOL_FORKED = 8,
  UMPOOL_CORRUPTION = 9,
  UMPOOL_INTERNAL = 10,
  UMPOOL_ASLEEP = 11
} umpool_error_kind;

const char *umpool_version(void);

/* The calling thread's last failure. The text is valid until its next one. */
const char *umpool_last_error(void);
int umpool_last_error_kind(void);
int umpool_last_native_code(void); /* the driver's or the OS's own code, or 0 */

/* ---- Pools ---- */

int umpool_open(const char *config_text, umpool_set **out);
/* A NULL path means the file that UMPOOL_CONFIG names. */
int umpool_open_file(const char *path, umpool_set **out);
/* The same, with each provider of one driver, "cuda" or "opencl", in your own CUcontext or cl_context, which must
 * outlive the set. A provider's device is then its place in that context. */
int umpool_open_in(const char *config_text, const char *driver, void *context, umpool_set **out);
int umpool_open_file_in(const char *path, const char *driver, void *context, umpool_set **out);
/* The pool is valid until the set is closed. */
int umpool_get(umpool_set *, const char *name, umpool_pool **out);
/* The name of the pool at this place in the config, or NULL past the last. */
const char *umpool_name(umpool_set *, size_t index);
/* Its name in the config, which errors give too. */
const char *umpool_pool_name(umpool_pool *);
/* The provider's kind and the kind of its memory, such as "cuda device". */
const char *umpool_memory(umpool_pool *);
/* Releases all memory, live blocks included. Work on those, and graphs, must be finished. */
void umpool_close(umpool_set *);

/* The process's own pool for a device, for frameworks to share. It is made on first use, and never closed. */
int umpool_device_pool(uint32_t device, umpool_pool **out);
/* Before any of those is made: each will be this file's pool of this name, with its provider moved to the device.
 * A NULL path means the file that UMPOOL_CONFIG names, or else a stream pool on CUDA device memory.
 * A NULL name means the file's only pool, or else "main". Without this call, both are NULL. */
int umpool_configure_devices(const char *path, const char *name);
/* A further pool for that device, which can sleep by itself. It counts against the limit and budget of the device's pool.
 * It has the settings of the config's pool of this name if there is one, and otherwise those of the device's pool. */
int umpool_region_pool(uint32_t device, const char *name, umpool_pool **out);

/* ---- Blocks ---- */

/* align is a power of two, or 0 for the provider's default. Size 0 gives a distinct block. */
void *umpool_alloc(umpool_pool *, size_t size, size_t align);
void *umpool_alloc_zeroed(umpool_pool *, size_t count, size_t size, size_t align);
/* A NULL block allocates. After a failure the old block is still live. No device work on it may be pending.
 * A stream pool with pages does not copy a large block, though its address may change. */
void *umpool_realloc(umpool_pool *, void *block, size_t size, size_t align);
/* No device work on the block may be pending. A NULL block is ignored. */
int umpool_free(umpool_pool *, void *block);
/* Frees a block of any open pool. It is slower, as it asks each pool. */
int umpool_free_any(void *block);
int umpool_usable_size(umpool_pool *, void *block, size_t *out);

/* A block with addresses for max_size bytes and memory for size, which is resized without ever moving. It needs a stream
 * pool with pages, and takes any free. At a resize, work may be pending on the bytes that it keeps, and on no others. */
void *umpool_alloc_reserved(umpool_pool *, size_t size, size_t max_size);
int umpool_resize_reserved(umpool_pool *, void *block, size_t size);

typedef struct umpool_pointer_properties {
  void *base;
  size_t size;       /* usable */
  umpool_pool *pool; /* NULL if it is not one of the given set */
  int64_t device;    /* -1 if there is none */
  char provider[32]; /* its kind, such as "cuda" */
  char memory[32];   /* such as "device" */
} umpool_pointer_properties;

/* Finds the live block that holds any address, in any open pool. A NULL set means the devices' pools. */
int umpool_lookup(umpool_set *, const void *address, umpool_pointer_properties *out);

/* ---- Other processes of the same user ---- */

/* Plain bytes, to be sent in any way. */
typedef struct umpool_ipc_handle {
  unsigned char bytes[48];
} umpool_ipc_handle;

/* For OS memory with shared = true, files and CUDA device memory. Freeing the block makes the handle stale,
 * and the bytes go to nobody else until each opener has closed them or died. */
int umpool_ipc_export(umpool_pool *, void *block, umpool_ipc_handle *out);
/* Opens are counted, and give the same address. size_out may be NULL. */
int umpool_ipc_open(const umpool_ipc_handle *, void **block_out, size_t *size_out);
/* No device work on the block may be pending. */
int umpool_ipc_close(void *block);

/* ---- Streams: a CUstream or cudaStream_t, or an in-order cl_command_queue ---- */

/* There are two ordering contracts. A caller that keeps only the second and uses the first corrupts data.
 * In both, NULL and the per-thread stream are those of the calling thread's CUDA context, or else of the pool's.
 *
 * Stream-ordered, as in cudaFreeAsync: you order all use of a block before its free, on the freeing stream.
 * Others get the block after that stream's work, and the pool may make their streams wait for it.
 * Memory that the host can touch comes with no work pending, unless the pool has reuse_on_stream = true.
 * In a pool with contract = "owner_stream", these two calls stand for the next two, with one client. */
void *umpool_alloc_async(umpool_pool *, size_t size, size_t align, void *stream);
int umpool_free_async(umpool_pool *, void *block, void *stream);
/* umpool_realloc on the terms of both. */
void *umpool_realloc_async(umpool_pool *, void *block, size_t size, size_t align, void *stream);

/* Owner-stream, as in PyTorch and CuPy: a client and a stream together own a block, and may get it again at once.
 * At the free, work may be pending on any stream. You order the owner's stream after it before that stream next
 * touches the memory. Anyone else gets it, or it is unmapped, only after all work that was queued at the free.
 * The pool adds no wait on the device, and waits on the host only in a trim or instead of failing, unless its
 * owner_stream_reuse says otherwise. OpenCL pools refuse these calls. */
void *umpool_alloc_owned(umpool_pool *, size_t size, size_t align, void *stream, umpool_client);
int umpool_free_owned(umpool_pool *, void *block);
/* A client that differs from every other, such as one for each framework. It needs no release. */
umpool_client umpool_client_create(void);

/* Lets work on another device use the pool's pages, present and future, and makes trims wait for that device too.
 * Where a device has at most eight peers, one that has a context gets this unasked, when the pool next grows. */
int umpool_allow_peer(umpool_pool *, uint32_t device);

/* Keeps a block from reuse until the work now queued on another stream is done.
 * If that stream is attached, this includes work queued until the block is freed. */
int umpool_record_use(umpool_pool *, void *block, void *stream);

/* Any live stream is safe to pass. Attaching one lets calls on it skip the driver, for two promises:
 * it stays alive until it is detached or the set is closed, and each graph capture that it takes part in
 * lies between umpool_begin_capture and umpool_end_capture. Calls nest. */
int umpool_stream_attach(umpool_pool *, void *stream);
int umpool_stream_detach(umpool_pool *, void *stream);

/* ---- Graph capture ---- */

/* Blocks allocated during a capture go to nobody outside its scope until the scope's handle, and every graph captured
 * in it, are destroyed. Graphs that share a scope share memory, and must not run at the same time.
 * A capture on streams that are not attached needs none of these calls, and gets a scope of its own. */
umpool_scope *umpool_scope_create(void);
void umpool_scope_destroy(umpool_scope *);
/* Call these just before and after the capture. A NULL scope means one of its own. */
int umpool_begin_capture(umpool_pool *, void *stream, umpool_scope *);
int umpool_end_capture(umpool_pool *, void *stream);

/* ---- Sleeping: for a stream pool with pages ---- */

/* Waits for all work, and then held_bytes falls to 0. Every live block keeps its address, and graphs stay valid.
 * Until a wake has succeeded, nothing may touch the pool's memory; frees work, and allocations give UMPOOL_ASLEEP.
 * It refuses during a capture and while a block is exported. A capture that was not announced is spoilt. */
int umpool_sleep(umpool_pool *, int keep_contents);
/* It waits as a trim does, for blocks that were freed meanwhile. After a failure the pool still sleeps,
 * and nothing is lost. */
int umpool_wake(umpool_pool *);

/* ---- Limits and statistics ---- */

/* Gives cached memory back until at most keep_bytes are held. It waits for device work on freed blocks: after an
 * owner-stream free, for that of every stream. That spoils a capture which is under way and was not announced.
 * A trim to 0 also frees the host memory that is kept for the next sleep, and ends with umpool_move_back. */
int umpool_trim(umpool_pool *, size_t keep_bytes);
/* If live blocks have overflowed to host pages, waits for all work, and moves to the device as much as has room there.
 * Their addresses stay. No other thread may use those blocks, or queue work on them, meanwhile. */
int umpool_move_back(umpool_pool *);
/* SIZE_MAX means no limit. */
int umpool_set_limit(umpool_pool *, size_t limit_bytes);
/* The handler runs, with no lock held, before an out-of-memory error. It may free blocks: the request is tried again.
 * A C++ exception that it throws is destroyed, with a warning. umpool.hpp passes it on instead. */
int umpool_on_out_of_memory(umpool_pool *, void (*handler)(size_t requested_bytes, void *user), void *user);

/* live_bytes, live_blocks, pending_bytes, held_bytes, peak_held_bytes, largest_free_bytes, provider_calls,
 * out_of_memory_errors, limit_bytes (UINT64_MAX for none), and the figures of the pool's kind. */
int umpool_stat(umpool_pool *, const char *name, uint64_t *out);
int umpool_reset_peaks(umpool_pool *);
/* Every pool's statistics. A NULL set means the devices' pools, named device0, device1 and so on, their regions,
 * such as device0/weights, and the Python package's pool named pinned.
 * The text is valid until the calling thread's next call of either function. */
const char *umpool_stats_json(umpool_set *);
const char *umpool_stats_prometheus(umpool_set *);

/* Until the matching pop, traces note this name with each block that the calling thread allocates. Labels nest. */
int umpool_label_push(const char *name);
int umpool_label_pop(void);

#ifdef __cplusplus
}
#endif

#endif
