// One limit over the pool, its regions and the private pools: the lower of the pool's own and PyTorch's memory fraction.
// Each side may hold what the other leaves.
#pragma once
#include "regions.h"

namespace umpool {
class Budget {
  caching::CUDAAllocator &native;
  const DeviceIndex device;
  std::mutex mutex;
  double fraction = 1;
  size_t device_bytes = 0, native_bytes = 0;
  // The pool's own limit, and what each side was last given.
  size_t configured = SIZE_MAX, pools_share = SIZE_MAX;
  std::optional<size_t> natives_share;

  size_t device_size() { return device_bytes ? device_bytes : device_bytes = memory_of(device).second; }

  size_t whole(umpool_pool *pool) {
    // The program may have set the pool's limit itself.
    if (size_t limit = umpool_private_account(pool).limit_bytes; limit != pools_share) configured = pools_share = limit;
    return fraction < 1 ? std::min(configured, size_t(fraction * device_size())) : configured;
  }

  static size_t rest(size_t whole, size_t taken) { return whole == SIZE_MAX ? whole : whole - std::min(whole, taken); }

  void limit_pool(umpool_pool *pool) {
    size_t share = rest(whole(pool), native_bytes);
    if (share != std::exchange(pools_share, share)) check(umpool_set_limit(pool, share));
  }

 public:
  Budget(caching::CUDAAllocator &native, DeviceIndex device) : native(native), device(device) {
#if PYTORCH >= 210
    fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
#endif
  }

  double get_fraction() {
    std::lock_guard lock(mutex);
    return fraction;
  }

  void set_fraction(umpool_pool *pool, double wanted) {
    TORCH_CHECK(0 <= wanted && wanted <= 1, "invalid fraction:", wanted, ". Please set within [0, 1].");
    std::lock_guard lock(mutex);
    fraction = wanted;
    limit_pool(pool);
  }

  // SIZE_MAX if there is no limit.
  size_t limit(umpool_pool *pool) {
    std::lock_guard lock(mutex);
    return whole(pool);
  }

  void note_native(umpool_pool *pool, size_t held) {
    std::lock_guard lock(mutex);
    native_bytes = held;
    limit_pool(pool);
  }

  // For just before the native allocator may grow.
  void limit_native(const Pools &pools) {
    std::lock_guard lock(mutex);
    size_t share = rest(whole(pools[0]), pools.account().held_bytes);
    if (share == natives_share) return;
    // The half keeps the product from being rounded down by a byte.
    native.setMemoryFraction(share == SIZE_MAX ? 1 : std::min(1.0, (share + 0.5) / device_size()), device);
    natives_share = share;
  }
};
}  // namespace umpool
