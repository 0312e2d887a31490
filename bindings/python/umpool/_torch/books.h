// What PyTorch can learn of one device's pools: their blocks, segments and history.
//
// Most blocks pass through with no lock. It is taken while anyone reads the history, and for blocks with notes.
// The pool is never asked for memory under it, because its out-of-memory handlers free tensors.
#pragma once
#include "history.h"
#include "requests.h"
#include "segments.h"
#include "statistics.h"

namespace umpool {
class Books {
  using Lock = std::lock_guard<std::recursive_mutex>;

  struct Notes {
    Context context;
    // Whether another stream has used it, so that the pool will say when it has settled.
    bool is_watched = false;
    // Those of the streams that the pool can be told of only at the free, as they are not attached.
    std::vector<CUDAStream> bare_streams;
  };
  // A block that is freed.
  struct Leaving {
    Request request;
    Context context;
    std::vector<Span> pieces;
  };

  const DeviceIndex device;
  const Pools &pools;
  Statistics &statistics;
  std::atomic<bool> has_leaving{false};
  // The pool's account when `segments` was last updated.
  std::atomic<uint64_t> seen_calls{0};
  std::atomic<size_t> seen_bytes{0};
  // Trace callbacks run under it, and may ask for statistics.
  std::recursive_mutex mutex;
  History history;
  Segments segments;
  std::unordered_map<void *, Notes> notes;
  std::unordered_map<void *, Leaving> leaving;

  static Span span_of(const void *block, size_t size) { return {reinterpret_cast<uintptr_t>(block), size}; }

  std::vector<Span> pieces_of(void *block, Request request) {
    return class_of(request.size) == LARGE ? list<Span>(umpool_private_pieces, pools[request.region], block) : std::vector<Span>();
  }

  // Records that bytes have moved to other addresses.
  void record_move(const std::vector<Span> &from, const std::vector<Span> &to, const Context &context) {
    if (from.empty() || to.empty()) return;
    for (Span span : from) history.add(TraceEntry::SEGMENT_UNMAP, span, nullptr, context);
    for (Span span : to) history.add(TraceEntry::SEGMENT_MAP, span, nullptr, context);
  }

  void record_completion(void *block, const Leaving &left) {
    history.add(TraceEntry::FREE_COMPLETED, span_of(block, left.request.size), left.request.stream, left.context);
    record_move({span_of(block, rounded(left.request.size))}, left.pieces, left.context);
  }

  void collect_locked() {
    if (leaving.empty()) return;
    for (void *block : pools.gather<void *>(umpool_private_settled))
      if (auto left = leaving.extract(block)) {
        statistics.note_completion(left.mapped().request.size);
        record_completion(block, left.mapped());
      }
    has_leaving = !leaving.empty();
  }

  C10_NOINLINE bool add_slowly(void *block, Request request, const Context &context) {
    Lock lock(mutex);
    request.has_notes = bool(context);
    if (!requests.insert(block, request)) return false;
    if (context) notes[block].context = context;
    collect_locked();
    catch_up(context);
    record_move(pieces_of(block, request), {span_of(block, rounded(request.size))}, context);
    history.add(TraceEntry::ALLOC, span_of(block, request.size), request.stream, context);
    return true;
  }

  C10_NOINLINE void free_slowly(void *block, Request request) {
    Context context = history.gather(RecordContext::ALL);
    Lock lock(mutex);
    auto entry = notes.extract(block);
    Notes noted = entry ? std::move(entry.mapped()) : Notes();
    Leaving left{request, context ? context : noted.context, pieces_of(block, request)};
    // An earlier block at this address may have settled unseen.
    if (leaving.contains(block)) collect_locked();
    statistics.note_free(request.size, !noted.is_watched);
    history.add(TraceEntry::FREE_REQUESTED, span_of(block, request.size), request.stream, left.context);
    if (noted.is_watched) leaving.emplace(block, std::move(left)), has_leaving = true;
    else record_completion(block, left);
    // A failure means a broken context, and the block then stays live.
    if (std::ranges::all_of(noted.bare_streams, [&](CUDAStream stream) { return record_use(pools[request.region], block, stream); }))
      (void)umpool_free_owned(pools[request.region], block);
  }

 public:
  Books(caching::CUDAAllocator &native, DeviceIndex device, const Pools &pools, Statistics &statistics)
      : device(device), pools(pools), statistics(statistics), history(native, device) {}

  Context gather(RecordContext level) const { return history.gather(level); }

  // Runs `work` on the history.
  template <class Work>
  void with_history(Work work) {
    Lock lock(mutex);
    work(history);
  }

  // Takes a block that the pool has just given. Gives false if the host has no memory for that.
  bool add(void *block, Request request, const Context &context) {
    if (!(history.is_read() ? add_slowly(block, request, context) : requests.insert(block, request))) return false;
    statistics.note_allocation(request.size);
    return true;
  }

  // Gives back to the pool a block that is no longer in `requests`. This runs in destructors.
  void free(void *block, Request request) {
    if (request.has_notes || history.is_read()) return free_slowly(block, request);
    statistics.note_free(request.size, true);
    (void)umpool_free_owned(pools[request.region], block);
  }

  void add_use(void *block, Request request, CUDAStream stream, bool is_attached) {
    Lock lock(mutex);
    Notes &noted = notes[block];
    request.has_notes = true;
    requests.insert(block, request);
    if (!noted.is_watched) check(umpool_private_watch(pools[request.region], block));
    noted.is_watched = true;
    if (is_attached) check(umpool_record_use(pools[request.region], block, stream));
    else if (!std::ranges::count(noted.bare_streams, stream)) noted.bare_streams.push_back(stream);
  }

  // Lets the pool reuse the freed blocks whose uses are done.
  void collect() {
    if (!has_leaving.load(std::memory_order_relaxed)) return;
    Lock lock(mutex);
    collect_locked();
  }

  // Learns what the pool has taken from the driver and given back, for whichever client.
  void catch_up(const Context &context) {
    Account account = pools.account();
    if (account.provider_calls == seen_calls && account.held_bytes == seen_bytes) return;
    Lock lock(mutex);
    auto holdings = pools.gather<Holding>(umpool_private_holdings);
    std::ranges::sort(holdings, {}, &Holding::span);
    collect_locked();
    seen_calls = account.provider_calls;
    bool has_changed = segments.update(holdings, [&](Class type, Span span, bool is_new) {
      seen_bytes += is_new ? span.size : -span.size;
      statistics.note_mapping(type, is_new ? span.size : -span.size);
      history.add(is_new ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP, span, nullptr, context);
    });
    if (!has_changed) return;
    for (Class type : {SMALL, LARGE}) statistics.set_segments(type, segments.count(type));
    measure_stranded();
  }

  void measure_stranded() {
    Lock lock(mutex);
    Stranded sums[2]{};
    for (umpool_pool *pool : pools.all())
      if (Stranded own[2]; umpool_private_stranded(pool, own))
        for (int zone : {0, 1}) sums[zone].bytes += own[zone].bytes, sums[zone].holes += own[zone].holes;
    statistics.set_stranded(LARGE, sums[0]), statistics.set_stranded(SMALL, sums[1]);
  }

  Context context_of(void *block) {
    Lock lock(mutex);
    auto noted = notes.find(block);
    return noted == notes.end() ? nullptr : noted->second.context;
  }

  // Other clients' blocks show as free.
  void describe(std::vector<caching::SegmentInfo> &into) {
    Lock lock(mutex);
    catch_up(nullptr);
    std::vector<ActiveBlock> blocks;
    auto add = [&](void *block, size_t size, bool is_allocated, Context context, std::vector<Span> pieces) {
      caching::BlockInfo info;
      info.requested_size = size, info.allocated = is_allocated, info.active = true;
      info.context_when_allocated = std::move(context);
      blocks.push_back({span_of(block, size), std::move(info), std::move(pieces)});
    };
    for (Span live : pools.gather<Span>(umpool_private_blocks)) {
      auto block = reinterpret_cast<void *>(live.address);
      if (auto request = requests.find(block); request && !leaving.contains(block))
        add(block, request->size, true, context_of(block), pieces_of(block, *request));
    }
    for (auto &[block, left] : leaving) add(block, left.request.size, false, left.context, left.pieces);
    segments.describe(device, std::move(blocks), into);
  }
};
}  // namespace umpool
