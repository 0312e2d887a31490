// Regions: named pools beside each device's own, and which of them a thread allocates from.
#pragma once
#include <span>

#include "library.h"

namespace umpool {
// The same on every device. 0 is the device's own pool.
using Region = uint8_t;
constexpr size_t REGIONS = 256;

class Regions {
  static inline std::mutex mutex;
  static inline std::vector<std::string> names{""};
  static inline std::atomic<bool> are_used{false};
  static inline thread_local Region entered = 0;

 public:
  // Gives 0 if there are too many.
  static Region named(const std::string &name) {
    std::lock_guard lock(mutex);
    size_t region = std::find(names.begin() + 1, names.end(), name) - names.begin();
    if (region == REGIONS) return 0;
    if (region == names.size()) names.push_back(name);
    are_used = true;
    return region;
  }

  static std::string name_of(Region region) {
    return locked(mutex, [&] { return names[region]; });
  }

  static Region current() { return are_used.load(std::memory_order_relaxed) ? entered : 0; }
  static Region enter(Region region) { return std::exchange(entered, region); }
};

// One device's pools. Reading takes no lock, and one thread at a time adds.
class Pools {
  std::atomic<umpool_pool *> by_region[REGIONS]{};
  umpool_pool *in_order[REGIONS];
  std::atomic<size_t> count{0};

 public:
  // NULL until it is open.
  umpool_pool *operator[](Region region) const { return by_region[region].load(std::memory_order_acquire); }
  // The device's own comes first.
  std::span<umpool_pool *const> all() const { return {in_order, count.load(std::memory_order_acquire)}; }

  void list(umpool_pool *pool) { in_order[count] = pool, count++; }
  void publish(Region region, umpool_pool *pool) { by_region[region] = pool; }

  // The sums, with the limit and the peak of the device's own.
  Account account() const {
    Account sum = umpool_private_account((*this)[0]);
    for (umpool_pool *pool : all().subspan(!all().empty())) {
      Account more = umpool_private_account(pool);
      sum.held_bytes += more.held_bytes, sum.provider_calls += more.provider_calls, sum.shortages += more.shortages;
    }
    return sum;
  }

  // One of the library's lists, over all of them.
  template <class Item, class Call>
  std::vector<Item> gather(Call call) const {
    std::vector<Item> items;
    for (umpool_pool *pool : all()) std::ranges::copy(umpool::list<Item>(call, pool), std::back_inserter(items));
    return items;
  }
};
}  // namespace umpool
