// PyTorch's allocator of pinned host memory, over umpool's pinned pool.
//
// It keeps the native one's rule: a block is reused only after the work, queued until its free, of each stream that
// has copied it. The native allocator keeps the host's private pools, such as those of graphs.
#pragma once
#include <ATen/core/CachingHostAllocator.h>

#include <map>

#include "library.h"

namespace umpool {
class Pinned final : public at::HostAllocator {
#if PYTORCH < 210
  static constexpr Stat at::HostStats::*FIGURES[] = {&at::HostStats::allocation, &at::HostStats::allocated_bytes,
                                                     &at::HostStats::segment, &at::HostStats::reserved_bytes};
#else
  static constexpr Stat at::HostStats::*FIGURES[] = {&at::HostStats::active_requests, &at::HostStats::active_bytes,
                                                     &at::HostStats::allocations, &at::HostStats::allocated_bytes};
#endif
  enum Figure { BLOCKS, BYTES, CHUNKS, HELD };
  using Duration = c10::CachingAllocator::DurationStat;
  using Clock = std::chrono::steady_clock;
  using Filter = std::function<bool(c10::Stream)>;
  // The native allocator's larger blocks start on a page, which direct I/O needs.
  static constexpr size_t PAGE = 4096;

  struct Block {
    size_t size;
    std::vector<CUDAStream> streams;
    bool is_freed = false;
  };

  static inline Pinned *only;
  // How many host pools this thread has entered.
  static inline thread_local int thread_routes = 0;
  HostAllocator &native;
  std::atomic<umpool_pool *> opened{nullptr};
  // Guards the rest. The pool is never asked for memory under it, since that can take seconds.
  std::mutex mutex;
  std::map<void *, Block> blocks;
  size_t freed_blocks = 0;
  std::vector<std::pair<MempoolId_t, Filter>> routes;
  Stat figures[std::size(FIGURES)];
  Duration growths, releases;

  // Any context serves, so none is made while there is one.
  static DeviceIndex some_device() { return c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device()); }

  umpool_pool *pool() {
    umpool_pool *pool = opened;
    if (!pool) check(umpool_private_pinned_pool(some_device(), &pool)), opened = pool;
    return pool;
  }

  bool is_for_native() {
#if PYTORCH >= 214
    // Only the native allocator records the history of pinned memory.
    if (native.is_history_enabled()) return true;
#endif
    std::lock_guard lock(mutex);
    auto claims = [](auto &route) { return route.second(c10::cuda::getCurrentCUDAStream(some_device())); };
    return thread_routes || std::ranges::any_of(routes, claims);
  }

  void forget(void *address) {
    auto block = blocks.extract(address);
    freed_blocks -= block.mapped().is_freed;
    figures[BLOCKS].decrease(1), figures[BYTES].decrease(block.mapped().size);
  }

  // Lets the pool reuse the freed blocks whose copies are done.
  void collect() {
    if (freed_blocks)
      for (void *address : list<void *>(umpool_private_settled, opened.load())) forget(address);
  }

  // Learns what the pool has taken from the driver or given back, in a call that began at that time.
  void catch_up(std::optional<Clock::time_point> began) {
    int64_t change = opened ? umpool_private_account(opened).held_bytes - figures[HELD].current : 0;
    if (!change) return;
    move_by(figures[HELD], change);
    move_by(figures[CHUNKS], list<Holding>(umpool_private_holdings, opened.load()).size() - figures[CHUNKS].current);
    if (began) (change > 0 ? growths : releases).increase((Clock::now() - *began) / std::chrono::microseconds(1));
  }

  // This runs in destructors. A failure means a broken context, and the block then stays live.
  static void release(void *address) {
    if (is_forked) return;
    std::lock_guard lock(only->mutex);
    Block &block = only->blocks.at(address);
    umpool_pool *pool = only->opened;
    if (block.streams.empty()) {
      only->forget(address);
    } else {
      block.is_freed = true, only->freed_blocks++;
      auto record = [&](CUDAStream stream) { return record_use(pool, address, stream); };
      if (umpool_private_watch(pool, address) != 0 || !std::ranges::all_of(block.streams, record)) return;
    }
    (void)umpool_free(pool, address);
  }

  static void add(Duration &sum, const Duration &more) {
    sum.min = sum.min && more.min ? std::min(sum.min, more.min) : sum.min + more.min;
    sum.total += more.total, sum.count += more.count, sum.max = std::max(sum.max, more.max);
  }

 public:
  // It must never be destroyed: tensors are freed until the very end of the process.
  explicit Pinned(HostAllocator &native) : native(native) { only = this; }

  c10::DataPtr allocate(size_t size) override {
    if (size == 0 || is_for_native()) return native.allocate(size);
    locked(mutex, [&] { collect(); });
    auto began = Clock::now();
    void *address = umpool_alloc(pool(), size, size > PAGE / 2 ? PAGE : UNIT);
    TORCH_CHECK_WITH(OutOfMemoryError, address || umpool_last_error_kind() != UMPOOL_OUT_OF_MEMORY,
                     "Out of pinned host memory. Tried to allocate ", format_size(size), ". umpool: ", umpool_last_error());
    check(!address);
    std::lock_guard lock(mutex);
    collect(), catch_up(began);
    blocks.emplace(address, Block{size, {}});
    figures[BLOCKS].increase(1), figures[BYTES].increase(size);
    return {address, address, release, c10::DeviceType::CPU};
  }

  bool record_event(void *address, void *context, c10::Stream used) override {
    std::unique_lock lock(mutex);
    auto found = blocks.upper_bound(address);
    if (found != blocks.begin()) --found;
    if (found == blocks.end() || found->second.is_freed || uintptr_t(address) - uintptr_t(found->first) >= found->second.size) {
      lock.unlock();
      return native.record_event(address, context, used);
    }
    CUDAStream stream(used);
    if (!std::ranges::count(found->second.streams, stream)) found->second.streams.push_back(stream);
    // A graph that copies the block keeps it from reuse for as long as it lives.
    if (stream.stream() && is_capturing(stream)) check(umpool_record_use(opened, found->first, stream));
    return true;
  }

  void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }

  void empty_cache() override {
    native.empty_cache();
    auto began = Clock::now();
    if (opened) check(umpool_trim(opened, 0));
    std::lock_guard lock(mutex);
    collect(), catch_up(began);
  }

  at::HostStats get_stats() override {
    at::HostStats stats = native.get_stats();
    std::lock_guard lock(mutex);
    collect(), catch_up(std::nullopt);
    for (size_t figure = 0; figure < std::size(FIGURES); figure++)
      for (auto part : {&Stat::current, &Stat::peak, &Stat::allocated, &Stat::freed})
        (stats.*FIGURES[figure]).*part += figures[figure].*part;
    stats.num_host_alloc += figures[CHUNKS].allocated, stats.num_host_free += figures[CHUNKS].freed;
    add(stats.host_alloc_time, growths), add(stats.host_free_time, releases);
    return stats;
  }

  void reset_accumulated_stats() override {
    native.reset_accumulated_stats();
    std::lock_guard lock(mutex);
    for (Stat &figure : figures) figure.reset_accumulated();
    growths.reset_accumulated(), releases.reset_accumulated();
  }

  void reset_peak_stats() override {
    native.reset_peak_stats();
    std::lock_guard lock(mutex);
    for (Stat &figure : figures) figure.reset_peak();
    growths.reset_peak(), releases.reset_peak();
  }

#if PYTORCH >= 211
  void begin_allocate_to_pool(MempoolId_t id, Filter filter) override {
    native.begin_allocate_to_pool(id, filter);
    std::lock_guard lock(mutex);
    routes.emplace_back(id, std::move(filter));
  }
  void end_allocate_to_pool(MempoolId_t id) override {
    native.end_allocate_to_pool(id);
    std::lock_guard lock(mutex);
    if (auto route = std::ranges::find_if(routes, [&](auto &route) { return route.first == id; }); route != routes.end())
      routes.erase(route);
  }
  void release_pool(MempoolId_t id) override { native.release_pool(id); }
#endif
#if PYTORCH >= 214
  void record_history(bool is_on, caching::CreateContextFn gather, size_t max_entries, RecordContext when, bool clears) override {
    native.record_history(is_on, gather, max_entries, when, clears);
  }
  bool is_history_enabled() const override { return native.is_history_enabled(); }
  std::vector<TraceEntry> get_traces() override { return native.get_traces(); }
  std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
    auto segments = native.get_segments();
    std::lock_guard lock(mutex);
    collect();
    for (auto &[address, block] : blocks) {
      auto &segment = segments.emplace_back();
      segment.address = uintptr_t(address), segment.size = block.size, segment.allocated = !block.is_freed, segment.active = true;
    }
    return segments;
  }
  void record_external_register(void *address, size_t size) override { native.record_external_register(address, size); }
  void record_external_unregister(void *address) override { native.record_external_unregister(address); }
#endif
#if PYTORCH >= 216
  void create_pool(MempoolId_t id) override { native.create_pool(id); }
  void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
    native.begin_allocate_current_thread_to_pool(id);
    thread_routes++;
  }
  void end_allocate_current_thread_to_pool(MempoolId_t id) override {
    native.end_allocate_current_thread_to_pool(id);
    thread_routes--;
  }
  int get_pool_use_count(MempoolId_t id) override { return native.get_pool_use_count(id); }
  bool retain_pool(MempoolId_t id) override { return native.retain_pool(id); }
  bool is_host_mem_pool(MempoolId_t id) override { return native.is_host_mem_pool(id); }
#endif
};
}  // namespace umpool
