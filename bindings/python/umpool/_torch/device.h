// One device: its pool and regions, and beside them the private pools, which the native allocator keeps.
// Each of the two gives its cache back before the other fails.
#pragma once
#include <c10/core/impl/GPUTrace.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include "books.h"
#include "budget.h"
#include "routes.h"

namespace umpool {
// Whether this thread is in `call_native`, and so may hold the native allocator's lock for one device.
inline thread_local bool is_in_native = false;

// The profiler does not hear of the call, since the native allocator's totals leave the pool out.
template <class Call>
auto call_native(Call call) {
  auto leave = c10::make_scope_exit([was = std::exchange(is_in_native, true)] { is_in_native = was; });
  c10::DebugInfoGuard guard(c10::memoryProfilingEnabled() ? std::make_shared<c10::ThreadLocalDebugInfo>() : nullptr);
  return call();
}

class Device {
  static inline const umpool_client client = umpool_client_create();
  caching::CUDAAllocator &native;
  const DeviceIndex index;
  Pools pools;
  std::atomic<bool> uses_native{false}, may_borrow{false};
  std::atomic<uint64_t> seen_shortages{0};
  Routes routes{pools};
  Statistics statistics;
  Books books;
  Budget budget;
  std::mutex opening;
  // Guards the rest.
  std::mutex mutex;
  std::vector<std::pair<Region, cudaStream_t>> attached;
  std::vector<caching::OutOfMemoryObserver> observers;

  C10_NOINLINE umpool_pool *open(Region region) {
    if (region) pool();
    std::lock_guard lock(opening);
    umpool_pool *pool = pools[region];
    if (pool) return pool;
    check(region ? umpool_region_pool(index, Regions::name_of(region).c_str(), &pool) : umpool_device_pool(index, &pool));
    TORCH_CHECK(std::strncmp(umpool_memory(pool), "cuda ", 5) == 0, "umpool: the config gives the devices ",
                umpool_memory(pool), " memory; their provider needs kind = 'cuda'");
    if (!region) budget.note_native(pool, 0);
    // On a new thread, NULL is the pool's own default stream, and not that of a green context that will be destroyed.
    std::thread([&] { (void)umpool_stream_attach(pool, nullptr); }).join();
    check(umpool_on_out_of_memory(pool, [](size_t, void *device) { static_cast<Device *>(device)->make_room(); }, this));
    routes.add(pool), pools.publish(region, pool);
    return pool;
  }

  // Says whether the stream is attached. A bare one works too. The NULL stream may be a green context's.
  bool attach(Region region, CUDAStream stream) {
    if (stream.device_index() != index || !stream.stream() || !lives_forever(stream)) return false;
    std::lock_guard lock(mutex);
    if (std::ranges::count(attached, std::pair(region, stream.stream()))) return true;
    if (is_capturing(stream) || umpool_stream_attach(pools[region], stream) != 0) return false;
    attached.emplace_back(region, stream);
    return true;
  }

  // Frees the tensors that other processes have let go.
  static void run_free_callbacks() {
    for (const std::string &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
      c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }

  // The pool calls this before it fails, for any client. What cannot be done leaves it to fail with its own error.
  void make_room() noexcept try {
    run_free_callbacks();
    routes.end_failed_captures();
    // As by itself, the native allocator releases nothing while a route is open.
    if (uses_native && !routes.any()) native.emptyCache({0, 0}), follow_native();
  } catch (const std::exception &) {
  }

  // Gives NULL if it runs out, and the pool's last error then says why.
  C10_NOINLINE void *take_slowly(Region region, size_t size, cudaStream_t stream, const Context &context) {
    if (has_shared_tensors) run_free_callbacks();
    void *block = umpool_alloc_owned(pools[region], size, UNIT, stream, client);
    if (!block) check(umpool_last_error_kind() != UMPOOL_OUT_OF_MEMORY);
    books.collect(), books.catch_up(context);
    if (uint64_t shortages = pools.account().shortages; shortages != seen_shortages)
      seen_shortages = shortages, statistics.count(&DeviceStats::num_alloc_retries);
    if (CUDAStream current = c10::cuda::getCurrentCUDAStream(index); block && current.stream() == stream) attach(region, current);
    return block;
  }

  // Gives NULL if it runs out.
  template <class Allocate>
  void *try_natively(Allocate allocate) {
    uses_native = true;
    pool(), budget.limit_native(pools);
    void *block = nullptr;
    try {
      block = call_native(allocate);
    } catch (const c10::OutOfMemoryError &) {
    }
    follow_native(block);
    return block;
  }

  // PyTorch keeps some blocks for all later work, so those must not sleep with the region that first needs them:
  // each stream's cuBLAS workspaces, and the two words through which every graph gets its random seed.
  static std::optional<Region> unless_shared(Region region, size_t size, cudaStream_t stream, const void *caller) {
    if (size == sizeof(int64_t)) return is_capturing(stream) ? region : 0;
    if (!is_workspace(size, caller)) return region;
    return is_capturing(stream) ? std::nullopt : std::optional<Region>(0);
  }

  void profile(void *block, int64_t change) {
    DeviceStats now = statistics.read({});
    c10::reportMemoryUsageToProfiler(block, change, now.allocated_bytes[ALL].current, now.reserved_bytes[ALL].current,
                                     {c10::DeviceType::CUDA, index});
  }

  // Tools match on the first words, which are PyTorch's.
  [[noreturn]] void run_out(size_t size, cudaStream_t stream, const std::string &why) {
    auto [free, total] = memory_of(index);
    size_t limit = budget.limit(pools[0]);
    Context context = books.gather(RecordContext::STATE);
    books.with_history([&](History &history) { history.add(TraceEntry::OOM, {free, size}, stream, context); });
    statistics.count(&DeviceStats::num_ooms);
    DeviceStats now = stats();
    int64_t allocated = now.allocated_bytes[ALL].current, reserved = now.reserved_bytes[ALL].current;
    c10::reportOutOfMemoryToProfiler(size, allocated, reserved, {c10::DeviceType::CUDA, index});
    for (auto &observer : locked(mutex, [&] { return observers; })) observer(index, size, std::min(limit, total), free);
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", int(index),
                     " has a total capacity of ", format_size(total), " of which ", format_size(free), " is free. ",
                     limit < total ? format_size(limit) + " allowed; " : "", "Of the allocated memory ", format_size(allocated),
                     " is allocated by PyTorch, and ", format_size(std::max<int64_t>(reserved - allocated, 0)),
                     " is reserved by PyTorch but unallocated. umpool: ", why);
  }

  void trim(const Context &context) {
    routes.end_failed_captures();
    books.collect(), books.catch_up(context), books.measure_stranded();
    // A trim to 0 would also move live blocks, and drop the host memory that makes the next sleep quick.
    for (umpool_pool *pool : pools.all()) check(umpool_trim(pool, 1));
    books.collect(), books.catch_up(context);
  }

 public:
  // Whether this process has sent a tensor to another.
  static inline std::atomic<bool> has_shared_tensors{false};

  Device(caching::CUDAAllocator &native, DeviceIndex index)
      : native(native), index(index), books(native, index, pools, statistics), budget(native, index) {}

  // It is opened on first use, since that gives the device a context.
  umpool_pool *pool(Region region = 0) {
    umpool_pool *pool = pools[region];
    return pool ? pool : open(region);
  }

  // `caller` is an address in the code that asks.
  void *allocate(size_t size, cudaStream_t stream, const void *caller) {
    auto natively = [&] { return native.raw_alloc_with_stream(size, stream); };
    std::optional<Region> target = routes.any() ? routes.follow(stream, Regions::current()) : Regions::current();
    if (target > 0) target = unless_shared(*target, size, stream, caller);
    if (!target) return allocate_privately(size, stream, natively);
    Context context = books.gather(RecordContext::STATE);
    Region region = *target;
    umpool_pool *pool = this->pool(region);
    books.collect();
    void *block = umpool_private_take_cached(pool, size, UNIT, stream, client);
    if (!block && !(block = take_slowly(region, size, stream, context))) [[unlikely]] {
      std::string why = umpool_last_error();
      if (may_borrow && !region && (block = try_natively(natively))) return block;
      run_out(size, stream, why);
    }
    if (!books.add(block, {size, index, region, stream, false}, context)) {
      (void)umpool_free_owned(pool, block);
      throw std::bad_alloc();
    }
    if (c10::memoryProfilingEnabled()) profile(block, rounded(size));
    if (auto *python = c10::impl::GPUTrace::get_trace())
      (*python)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    return block;
  }

  // Makes one of the native allocator's calls for a block.
  template <class Allocate>
  C10_NOINLINE void *allocate_privately(size_t size, cudaStream_t stream, Allocate allocate) {
    if (void *block = try_natively(allocate)) return block;
    // A capture on this stream need not have been announced.
    if (!is_capturing(stream)) trim(books.gather(RecordContext::STATE));
    if (void *block = try_natively(allocate)) return block;
    umpool_private_note_failure(index, size, stream);
    run_out(size, stream, "the request was for a private pool, such as a graph's or a MemPool");
  }

  void free(void *block, Request request) {
    if (auto *python = c10::impl::GPUTrace::get_trace())
      (*python)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    books.free(block, request);
    if (c10::memoryProfilingEnabled()) profile(block, -rounded(request.size));
  }

  // For after any call that may have changed the private pools, with the block that it was about.
  void follow_native(void *block = nullptr) {
    if (!uses_native) return;
    DeviceStats now = native.getDeviceStats(index);
    int64_t change = statistics.follow(now);
    if (block && change && c10::memoryProfilingEnabled()) profile(block, change);
    // A free never makes it hold less, and must not throw.
    if (!block || change > 0) budget.note_native(pools[0], now.reserved_bytes[ALL].current);
  }

  void record_stream(void *block, Request request, CUDAStream stream) {
    if (stream.device_index() != index || stream.stream() != request.stream)
      books.add_use(block, request, stream, attach(request.region, stream));
  }

  void begin_route(MempoolId_t id, Filter filter) {
    pool();
    uses_native = true;
    native.beginAllocateToPool(index, id, filter);
    routes.open(id, std::move(filter), c10::cuda::getCurrentCUDAStream(index));
  }

  void end_route(MempoolId_t id) {
    routes.close(id);
    native.endAllocateToPool(index, id);
  }

  void release_pool(MempoolId_t id) {
    if (routes.has_scope(id) && native.getPoolUseCount(index, id) == 1) routes.drop_scope(id);
    native.releasePool(index, id);
  }

  // A MemPool has offered its free blocks to requests that would otherwise fail.
  void allow_borrowing() { may_borrow = true; }

  // The native allocator has had its turn.
  void empty_cache(MempoolId_t id) {
    statistics.count(&DeviceStats::num_sync_all_streams);
    follow_native();
    if (!pools[0] || id != MempoolId_t(0, 0)) return;
    trim(books.gather(RecordContext::ALL));
    for (umpool_pool *pool : pools.all()) check(umpool_move_back(pool));
  }

  // The most that a request could get.
  size_t room() {
    uint64_t live = 0;
    pool();
    for (umpool_pool *pool : pools.all()) {
      uint64_t own, sleeping = 0;
      check(umpool_stat(pool, "live_bytes", &own)), (void)umpool_stat(pool, "sleeping_bytes", &sleeping);
      live += own - std::min(own, sleeping);
    }
    Account account = pools.account();
    size_t reachable = std::min(account.held_bytes + memory_of(index).first, account.limit_bytes);
    return reachable - std::min<size_t>(reachable, live);
  }

  double get_fraction() { return budget.get_fraction(); }
  void set_fraction(double fraction) { budget.set_fraction(pool(), fraction); }

  void add_observer(caching::OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex);
    observers.push_back(std::move(observer));
  }

  DeviceStats stats() {
    umpool_pool *pool = pools[0];
    if (pool) books.catch_up(nullptr), books.measure_stranded();
    DeviceStats own = native.getDeviceStats(index);
    statistics.follow(own);
    DeviceStats stats = statistics.read(std::move(own));
    // Another client may have made a peak that has passed unseen.
    int64_t &peak = stats.reserved_bytes[ALL].peak;
    if (pool) peak = std::max<int64_t>(peak, umpool_private_account(pool).peak_held_bytes);
    return stats;
  }

  void reset_peaks() {
    stats();
    for (umpool_pool *pool : pools.all()) check(umpool_reset_peaks(pool));
    native.resetPeakStats(index);
    statistics.reset_peaks();
  }

  void reset_accumulated() {
    stats();
    statistics.reset_accumulated(native.getDeviceStats(index));
  }

  void describe(std::vector<caching::SegmentInfo> &segments) {
    if (pools[0]) books.describe(segments);
  }

  Books &get_books() { return books; }
};
}  // namespace umpool
