// One device's `memory_stats`: the pool's figures and those of the private pools together, so that peaks are of the sums.
#pragma once
#include "gauges.h"
#include "library.h"

namespace umpool {
class Statistics {
  static constexpr StatArray DeviceStats::*LEVELS[] = {&DeviceStats::segment, &DeviceStats::reserved_bytes,
                                                       &DeviceStats::inactive_split, &DeviceStats::inactive_split_bytes};
  static constexpr int64_t DeviceStats::*COUNTS[] = {&DeviceStats::num_alloc_retries, &DeviceStats::num_device_alloc,
                                                     &DeviceStats::num_device_free};
  Gauges gauges;
  // Guards the rest. Nothing else is called under it but `gauges`.
  std::mutex mutex;
  // All that is not in `gauges`.
  DeviceStats sums;
  // The pool's part of each level, by class.
  int64_t pooled[std::size(LEVELS)][3]{};
  // The native allocator's running totals, which are never reset: as last seen, and when ours were last reset.
  DeviceStats native, native_at_reset;

  static Amounts amounts(size_t size, bool is_allocated, bool is_active) {
    int64_t bytes = rounded(size);
    return {is_allocated, bytes * is_allocated, is_active, bytes * is_active, int64_t(size) * is_active};
  }

  // Threads may bring readings out of order.
  static int64_t rise(int64_t &seen, int64_t now) { return std::max<int64_t>(now - std::exchange(seen, std::max(seen, now)), 0); }

  void move_level(size_t level, Class type, int64_t up, int64_t down) {
    for (Class part : {ALL, type}) apply((sums.*LEVELS[level])[part], up, down);
  }

  void move_level(size_t level, Class type, int64_t change) {
    for (Class part : {ALL, type}) move_by((sums.*LEVELS[level])[part], change);
  }

  void set_level(StatArray DeviceStats::*member, Class type, int64_t value) {
    size_t level = std::ranges::find(LEVELS, member) - LEVELS;
    move_level(level, type, value - std::exchange(pooled[level][type], value));
  }

  void reset(void (Stat::*how)()) {
    gauges.reset(how);
    for (auto level : LEVELS)
      for (Stat &stat : sums.*level) (stat.*how)();
  }

 public:
  void note_allocation(size_t size) { gauges.add(class_of(size), amounts(size, true, true)); }
  // A block that other streams still use stays active until `note_completion`.
  void note_free(size_t size, bool is_complete) { gauges.remove(class_of(size), amounts(size, true, is_complete)); }
  void note_completion(size_t size) { gauges.remove(class_of(size), amounts(size, false, true)); }

  void count(int64_t DeviceStats::*what, int64_t times = 1) {
    std::lock_guard lock(mutex);
    sums.*what += times;
  }

  void note_mapping(Class type, int64_t change) {
    std::lock_guard lock(mutex);
    move_level(1, type, change);
    (change > 0 ? sums.num_device_alloc : sums.num_device_free)++;
  }

  void set_segments(Class type, size_t count) {
    std::lock_guard lock(mutex);
    set_level(&DeviceStats::segment, type, count);
  }

  void set_stranded(Class type, Stranded stranded) {
    std::lock_guard lock(mutex);
    set_level(&DeviceStats::inactive_split, type, stranded.holes);
    set_level(&DeviceStats::inactive_split_bytes, type, stranded.bytes);
  }

  // Adds what has happened in the private pools. Gives the change in their allocated bytes.
  int64_t follow(const DeviceStats &now) {
    std::lock_guard lock(mutex);
    int64_t change = 0;
    for (Class type : {SMALL, LARGE}) {
      auto rise_in = [&](StatArray DeviceStats::*member, int64_t Stat::*total) {
        return rise((native.*member)[type].*total, (now.*member)[type].*total);
      };
      Amounts added, removed;
      for (size_t kind = 0; kind < KINDS; kind++)
        added[kind] = rise_in(GAUGED[kind], &Stat::allocated), removed[kind] = rise_in(GAUGED[kind], &Stat::freed);
      gauges.remove(type, removed), gauges.add(type, added);
      change += added[1] - removed[1];
      for (size_t level = 0; level < std::size(LEVELS); level++)
        move_level(level, type, rise_in(LEVELS[level], &Stat::allocated), rise_in(LEVELS[level], &Stat::freed));
    }
    for (auto count : COUNTS) sums.*count += rise(native.*count, now.*count);
    return change;
  }

  // `stats` is the native allocator's, and keeps the figures that only private pools have.
  DeviceStats read(DeviceStats stats) {
    std::lock_guard lock(mutex);
    gauges.read(stats);
    for (auto level : LEVELS) stats.*level = sums.*level;
    for (auto count : COUNTS) stats.*count = sums.*count;
    stats.num_ooms = sums.num_ooms;
    stats.num_sync_all_streams = sums.num_sync_all_streams + sums.num_alloc_retries;
    auto rebase = [](Stat &stat, const Stat &then) { stat.allocated -= then.allocated, stat.freed -= then.freed; };
    rebase(stats.oversize_allocations, native_at_reset.oversize_allocations);
    rebase(stats.oversize_segments, native_at_reset.oversize_segments);
#if PYTORCH >= 212
    stats.num_oom_rejections -= native_at_reset.num_oom_rejections;
#endif
#if PYTORCH >= 213
    for (auto &[id, array] : stats.reserved_bytes_by_private_pools)
      for (Class type : {ALL, SMALL, LARGE}) rebase(array[type], native_at_reset.reserved_bytes_by_private_pools[id][type]);
#endif
    return stats;
  }

  void reset_peaks() {
    std::lock_guard lock(mutex);
    reset(&Stat::reset_peak);
  }

  void reset_accumulated(DeviceStats native_now) {
    std::lock_guard lock(mutex);
    reset(&Stat::reset_accumulated);
    for (auto count : COUNTS) sums.*count = 0;
    sums.num_ooms = sums.num_sync_all_streams = 0;
    native_at_reset = std::move(native_now);
  }
};
}  // namespace umpool
