/* As much of the CUDA runtime as PyTorch needs to copy between devices, over the fake driver. It is preloaded. */
#include <stddef.h>
#include <string.h>

typedef void *Handle;
int cuDeviceGetCount(int *), cuDeviceCanAccessPeer(int *, int, int), cuDevicePrimaryCtxRetain(Handle *, int);
int cuCtxGetCurrent(Handle *), cuCtxSetCurrent(Handle), cuCtxGetDevice(int *), cuStreamIsCapturing(Handle, int *);
int cuEventCreate(Handle *, unsigned), cuEventRecord(Handle, Handle), cuEventDestroy_v2(Handle);
int cuStreamWaitEvent(Handle, Handle, unsigned), cuMemcpyAsync(void *, const void *, size_t, Handle);
int cuMemcpyPeerAsync(void *, Handle, const void *, Handle, size_t, Handle);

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
int cudaGetDeviceProperties(char *name, int device) { return strcpy(name, "Fake") == NULL || device < 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0; }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return cuDeviceCanAccessPeer(can, device, peer); }
/* As in the real one, this gives no access to mapped pages. */
int cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return peer < 0 || flags; }
int cudaStreamIsCapturing(Handle stream, int *status) { return start() ?: cuStreamIsCapturing(stream, status); }
int cudaEventCreateWithFlags(Handle *event, unsigned flags) { return start() ?: cuEventCreate(event, flags); }
int cudaEventRecord(Handle event, Handle stream) { return start() ?: cuEventRecord(event, stream); }
int cudaEventRecordWithFlags(Handle event, Handle stream, unsigned flags) { return flags ?: cudaEventRecord(event, stream); }
int cudaEventDestroy(Handle event) { return cuEventDestroy_v2(event); }
int cudaStreamWaitEvent(Handle stream, Handle event, unsigned flags) { return start() ?: cuStreamWaitEvent(stream, event, flags); }

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, Handle stream) {
  return (void)kind, start() ?: cuMemcpyAsync(to, from, size, stream);
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, Handle stream) {
  return start() ?: cuMemcpyPeerAsync(to, primary(to_device), from, primary(from_device), size, stream);
}
