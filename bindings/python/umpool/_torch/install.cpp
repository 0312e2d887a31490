// Puts PyTorch on umpool. `docs/pytorch.md` explains the parts.
#include "allocator.h"
#include "pinned.h"

namespace {
void set(umpool::caching::CUDAAllocator *allocator) {
  umpool::caching::allocator = allocator;
  c10::SetAllocator(c10::DeviceType::CUDA, allocator);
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
    at::setHostAllocator(at::kCUDA, pinned);
    return nullptr;
  } catch (const c10::Error &error) {
    return (failure = error.what_without_backtrace()).c_str();
  }
}

// Lets a process that keeps its own allocator open umpool's tensors. It may have started CUDA.
extern "C" C10_EXPORT void umpool_torch_receive() {
  if (!dynamic_cast<umpool::Receiver *>(umpool::caching::get())) set(new umpool::Receiver(*umpool::caching::get()));
}
