// One device's events, for snapshots and trace callbacks. The native allocator records those of the private pools.
#pragma once
#include <deque>

#include "library.h"

namespace umpool {
struct Recording {
  bool is_on = false;
  caching::CreateContextFn gather = nullptr;
  size_t max_entries = 1;
  RecordContext when = RecordContext::NEVER;
  std::vector<TraceEntry::Action> skipped;
};

class History {
  static inline thread_local std::vector<std::string> compiled_regions;
  caching::CUDAAllocator &native;
  const DeviceIndex device;
  std::atomic<bool> has_readers{false};
  std::atomic<RecordContext> when{RecordContext::NEVER};
  std::atomic<caching::CreateContextFn> gatherer{nullptr};
  // The owner's lock guards the rest.
  Recording recording;
  std::deque<TraceEntry> entries;
  std::vector<caching::AllocatorTraceTracker> trackers;
  c10::ApproximateClockToUnixTimeConverter clock;

 public:
  History(caching::CUDAAllocator &native, DeviceIndex device) : native(native), device(device) {}

  // These four need no lock. Gathering may wait for Python's, so it must have none.
  static void enter_region(const std::string &name) { compiled_regions.push_back(name); }
  static void leave_region() {
    if (!compiled_regions.empty()) compiled_regions.pop_back();
  }
  bool is_read() const { return has_readers.load(std::memory_order_relaxed); }
  Context gather(RecordContext level) const { return when.load() >= level ? gatherer.load()() : nullptr; }

  void set(Recording wanted, bool clears) {
    recording = std::move(wanted);
    if (recording.gather) gatherer = recording.gather;
    when = recording.is_on && recording.gather ? recording.when : RecordContext::NEVER;
    has_readers = recording.is_on || !trackers.empty();
    if (clears || !recording.is_on) entries.clear();
  }

  void add_tracker(caching::AllocatorTraceTracker tracker) {
    trackers.push_back(std::move(tracker));
    has_readers = true;
  }

  void add(TraceEntry::Action action, Span span, cudaStream_t stream, const Context &context,
           [[maybe_unused]] const std::string *metadata = nullptr) {
    if (!is_read()) return;
    TraceEntry entry(action, device, span.address, span.size, stream, {0, 0}, c10::getApproximateTime(),
                     when >= RecordContext::ALLOC ? context : nullptr,
                     compiled_regions.empty() ? "N/A" : compiled_regions.back());
#if PYTORCH >= 210
    try {
      entry.user_metadata_ = metadata ? *metadata : native.getUserMetadata();
    } catch (const c10::Error &) {
      // It asks CUDA for the device, which fails for frees at the end of the process.
    }
#endif
    for (auto &tracker : trackers) tracker(entry);
    if (!recording.is_on || std::ranges::count(recording.skipped, action)) return;
    entries.push_back(std::move(entry));
    while (entries.size() > recording.max_entries) entries.pop_front();
  }

  // Adds its entries to the native allocator's. That one's failures are retried, so only ours count.
  void merge_into(std::vector<TraceEntry> &trace) {
    std::erase_if(trace, [](const TraceEntry &entry) { return entry.action_ == TraceEntry::OOM; });
    std::vector<TraceEntry> own(entries.begin(), entries.end()), merged;
    auto in_nanoseconds = clock.makeConverter();
    for (TraceEntry &entry : own) entry.time_.t_ = in_nanoseconds(entry.time_.approx_t_) / 1000;
    std::merge(trace.begin(), trace.end(), own.begin(), own.end(), std::back_inserter(merged),
               [](const TraceEntry &one, const TraceEntry &other) { return one.time_.t_ < other.time_.t_; });
    trace.assign(merged.end() - std::min(merged.size(), recording.max_entries), merged.end());
  }
};
}  // namespace umpool
