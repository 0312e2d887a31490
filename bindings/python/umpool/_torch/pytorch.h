// PyTorch's names, and questions to it. PYTORCH is its version, such as 208 for 2.8.
#pragma once
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <unordered_map>

namespace umpool {
namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;
using caching::RecordContext;
using caching::TraceEntry;
// A call stack, if any was gathered.
using Context = std::shared_ptr<c10::GatheredContext>;

// Whether this is the child of a process that had started CUDA. It frees nothing: another thread may have held any lock.
inline bool is_forked = false;

// The places in a StatArray.
enum Class { ALL, SMALL, LARGE };
inline Class class_of(size_t size) { return size <= 1 << 20 ? SMALL : LARGE; }

// PyTorch's own allocator aligns to this, and counts in it.
constexpr size_t UNIT = 512;
inline size_t rounded(size_t size) { return (size + UNIT - 1) / UNIT * UNIT; }

// Counts rises and falls whose order is not known.
inline void apply(Stat &stat, int64_t up, int64_t down) {
  stat.allocated += up, stat.freed += down, stat.current += up - down;
  stat.peak = std::max(stat.peak, stat.current);
}
inline void move_by(Stat &stat, int64_t change) { apply(stat, std::max<int64_t>(change, 0), std::max<int64_t>(-change, 0)); }

template <class Mutex, class Work>
auto locked(Mutex &mutex, Work work) {
  std::lock_guard lock(mutex);
  return work();
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess) return status != cudaStreamCaptureStatusNone;
  (void)cudaGetLastError();
  return true;
}

// PyTorch never destroys its own streams. An external stream's id is its handle.
inline bool lives_forever(CUDAStream stream) {
  return stream.id() == 0 || stream.id() != reinterpret_cast<intptr_t>(stream.stream());
}

// The free bytes of a device, and all of them.
inline std::pair<size_t, size_t> memory_of(DeviceIndex device) {
  c10::cuda::CUDAGuard on_it(device);
  size_t free, total;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return {free, total};
}

// Whether an address lies in one of PyTorch's libraries, such as "libc10_cuda".
inline bool is_in(const char *library, const void *code) {
  Dl_info found;
  return dladdr(code, &found) && std::strstr(found.dli_fname, library);
}

// Whether this looks like a request for a workspace of cuBLAS or cuBLASLt.
inline bool is_workspace(size_t size, const void *caller) {
  static thread_local std::unordered_map<const void *, bool> known;
  auto [found, is_new] = known.try_emplace(caller);
  if (is_new) found->second = is_in("libtorch_cuda", caller);
  auto has_size = [&](const char *getter) {
    static void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    auto get = reinterpret_cast<size_t (*)()>(dlsym(library, getter));
    return size == (get ? get() : size_t(1) << 20);
  };
  return found->second && (has_size("_ZN2at4cuda22getChosenWorkspaceSizeEv") || has_size("_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv"));
}
}  // namespace umpool
