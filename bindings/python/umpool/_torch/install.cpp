// Puts PyTorch on umpool. `docs/pytorch.md` explains the parts.
#include <pthread.h>

#include "allocator.h"
#include "pinned.h"

namespace {
// PyTorch silently keeps an allocator of a higher priority, and its own one's differs between releases. The lowest that
// works lets the program replace ours in turn.
template <class Allocator, class Get, class Set>
void enrol(Allocator *allocator, Get get, Set set) {
  for (int priority = 0; priority <= UINT8_MAX; priority++)
    if (set(c10::kCUDA, allocator, priority); get(c10::kCUDA) == allocator) return;
}

void set(umpool::caching::CUDAAllocator *allocator) {
  umpool::caching::allocator = allocator;
  enrol(allocator, c10::GetAllocator, c10::SetAllocator);
  pthread_atfork(nullptr, nullptr, [] { umpool::is_forked = umpool::caching::get()->initialized(); });
}
}  // namespace

// The caller has seen that PyTorch is on its native allocator, and has not started CUDA. Gives NULL, or why it failed.
extern "C" C10_EXPORT const char *umpool_torch_install() {
  static std::string failure;
  try {
    auto *native = umpool::caching::get();
    if (auto *receiver = dynamic_cast<umpool::Receiver *>(native)) native = &receiver->get_native();
    TORCH_CHECK(!native->initialized(), "it is too late to install umpool: PyTorch has started CUDA");
    auto *pinned = new umpool::Pinned(*at::getHostAllocator(at::kCUDA));
    set(new umpool::Allocator(*native));
    enrol(pinned, at::getHostAllocator, at::setHostAllocator);
    return nullptr;
  } catch (const c10::Error &error) {
    return (failure = error.what_without_backtrace()).c_str();
  }
}

// Lets a process that keeps its own allocator open umpool's tensors. It may have started CUDA.
extern "C" C10_EXPORT void umpool_torch_receive() {
  if (!dynamic_cast<umpool::Receiver *>(umpool::caching::get())) set(new umpool::Receiver(*umpool::caching::get()));
}

// The number of the region with this name, or 0 if there are too many.
extern "C" C10_EXPORT int umpool_torch_region(const char *name) { return umpool::Regions::named(name); }

// Makes the calling thread allocate in a region, and gives the one that it was in.
extern "C" C10_EXPORT int umpool_torch_enter(int region) { return umpool::Regions::enter(region); }
