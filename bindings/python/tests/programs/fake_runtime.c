/* As much of the CUDA runtime as PyTorch needs to allocate, and to copy between devices, over the fake driver. It is preloaded. */
#include <stddef.h>
#include <string.h>

typedef void *Handle;
int cuDeviceGetCount(int *), cuDeviceCanAccessPeer(int *, int, int), cuDevicePrimaryCtxRetain(Handle *, int);
int cuCtxGetCurrent(Handle *), cuCtxSetCurrent(Handle), cuCtxGetDevice(int *), cuStreamIsCapturing(Handle, int *);
int cuEventCreate(Handle *, unsigned), cuEventRecord(Handle, Handle), cuEventDestroy_v2(Handle);
int cuDeviceTotalMem_v2(size_t *, int), cuEventQuery(Handle), cuEventSynchronize(Handle);
int cuStreamWaitEvent(Handle, Handle, unsigned), cuMemcpyAsync(void *, const void *, size_t, Handle);
int cuMemcpyPeerAsync(void *, Handle, const void *, Handle, size_t, Handle);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemHostAlloc(void **, size_t, unsigned), cuMemFreeHost(void *);
int cuStreamCreate(Handle *, unsigned), cuMemGetInfo_v2(size_t *, size_t *), cuCtxSynchronize(void), cuThreadExchangeStreamCaptureMode(int *);

static Handle primary(int device) {
  Handle context = NULL;
  cuDevicePrimaryCtxRetain(&context, device);
  return context;
}

int cudaSetDevice(int device) { return cuCtxSetCurrent(primary(device)); }

int cudaGetDevice(int *device) {
  if (cuCtxGetDevice(device)) *device = 0;
  return 0;
}

/* Most calls give a thread the context of device 0 if it has none. */
static int start(void) {
  Handle context;
  return cuCtxGetCurrent(&context) || (!context && cudaSetDevice(0));
}

int cudaGetLastError(void) { return 0; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
typedef struct {
  char name[256], identity[32];
  size_t memory;
} Properties;
int cudaGetDeviceProperties(Properties *out, int device) { return strcpy(out->name, "Fake"), cuDeviceTotalMem_v2(&out->memory, device); }
int cudaGetDeviceProperties_v2(Properties *out, int device) { return cudaGetDeviceProperties(out, device); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0; }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return cuDeviceCanAccessPeer(can, device, peer); }
/* As in the real one, this gives no access to mapped pages. */
int cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return peer < 0 || flags; }
int cudaStreamIsCapturing(Handle stream, int *status) { return start() ?: cuStreamIsCapturing(stream, status); }
int cudaEventCreateWithFlags(Handle *event, unsigned flags) { return start() ?: cuEventCreate(event, flags); }
int cudaEventRecord(Handle event, Handle stream) { return start() ?: cuEventRecord(event, stream); }
int cudaEventRecordWithFlags(Handle event, Handle stream, unsigned flags) { return flags ?: cudaEventRecord(event, stream); }
int cudaEventQuery(Handle event) { return cuEventQuery(event); }
int cudaEventSynchronize(Handle event) { return cuEventSynchronize(event); }
int cudaEventDestroy(Handle event) { return cuEventDestroy_v2(event); }
int cudaStreamWaitEvent(Handle stream, Handle event, unsigned flags) { return start() ?: cuStreamWaitEvent(stream, event, flags); }
int cudaStreamCreateWithPriority(Handle *stream, unsigned flags, int priority) { return (void)priority, start() ?: cuStreamCreate(stream, flags); }
int cudaDeviceSynchronize(void) { return start() ?: cuCtxSynchronize(); }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return cuThreadExchangeStreamCaptureMode(mode); }
int cudaMemGetInfo(size_t *free, size_t *total) { return start() ?: cuMemGetInfo_v2(free, total); }
int cudaMalloc(void **block, size_t size) { return start() ?: cuMemAlloc_v2(block, size); }
int cudaFree(void *block) { return start() ?: block ? cuMemFree_v2(block) : 0; }
int cudaHostAlloc(void **block, size_t size, unsigned flags) { return start() ?: cuMemHostAlloc(block, size, flags); }
int cudaFreeHost(void *block) { return start() ?: cuMemFreeHost(block); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, Handle stream) {
  return (void)kind, start() ?: cuMemcpyAsync(to, from, size, stream);
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, Handle stream) {
  return start() ?: cuMemcpyPeerAsync(to, primary(to_device), from, primary(from_device), size, stream);
}
