// The allocator's functions that only C++ reaches, and an allocator for MemPools.
#include <c10/cuda/CUDACachingAllocator.h>

namespace caching = c10::cuda::CUDACachingAllocator;
using caching::TraceEntry;

extern "C" {
int64_t events[16], mapped_bytes, custom_bytes;

void track() {
  caching::attachAllocatorTraceTracker([](const TraceEntry &entry) {
    events[entry.action_]++;
    if (entry.action_ == TraceEntry::SEGMENT_ALLOC || entry.action_ == TraceEntry::SEGMENT_MAP) mapped_bytes += entry.size_;
    if (entry.action_ == TraceEntry::SEGMENT_FREE || entry.action_ == TraceEntry::SEGMENT_UNMAP) mapped_bytes -= entry.size_;
  });
}

bool base_holds(char *block, size_t size) {
  size_t whole;
  auto *base = static_cast<char *>(caching::getBaseAllocation(block, &whole));
  return base <= block && block + size <= base + whole;
}

bool cache_info_fits() {
  size_t largest = 0;
  caching::get()->cacheInfo(0, &largest);
  return largest > 0 && caching::get()->allocate(std::min<size_t>(largest / 2, 1 << 30));
}

// `torch.accelerator` finds the allocator this way. PyTorch 2.8 registers none.
bool is_registered() { return !c10::GetAllocator(c10::kCUDA) || c10::GetAllocator(c10::kCUDA) == caching::get(); }

bool raw_calls_pair() {
  c10::Allocator *allocator = caching::get();
  void *block = allocator->raw_allocate(4096);
  allocator->raw_deallocate(block);
  caching::raw_delete(caching::raw_alloc(0));
  return allocator->is_simple_data_ptr(allocator->allocate(4096)) && block;
}

void *custom_alloc(size_t size, int, cudaStream_t) {
  void *block = nullptr;
  if (cudaMalloc(&block, size) == cudaSuccess) custom_bytes += size;
  return block;
}

void custom_free(void *block, size_t size, int, cudaStream_t) {
  if (cudaFree(block) == cudaSuccess) custom_bytes -= size;
}
}
