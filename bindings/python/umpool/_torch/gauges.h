// The statistics that change with every block. They are exact, peaks included, yet threads share no cache line.
//
// Each thread counts in a shard of its own, which also has a part of the room between each figure and its peak. While
// every shard stays within its part, no peak can be passed. One that does not takes room from another, and only if
// that fails does it stop them all, to see whether there is a new peak.
#pragma once
#include <span>

#include "pytorch.h"

namespace umpool {
// What `Amounts` holds, in order. The first two end at a free, and the others once the block's uses are done too.
constexpr StatArray DeviceStats::*GAUGED[] = {&DeviceStats::allocation, &DeviceStats::allocated_bytes, &DeviceStats::active,
                                              &DeviceStats::active_bytes, &DeviceStats::requested_bytes};
constexpr size_t KINDS = std::size(GAUGED);
using Amounts = std::array<int64_t, KINDS>;

class Gauges {
  static constexpr size_t SHARDS = 64;
  // How many others a shard asks for room before it stops them all.
  static constexpr size_t LENDERS = 4;

  // Several are locked in the order of their addresses.
  struct alignas(128) Shard {
    std::atomic<bool> is_locked;
    // The next to ask for room.
    uint32_t lender;
    // By class. `added` and `removed` are since the last stop, and have nothing in ALL.
    Amounts room[3], added[3], removed[3];

    void lock() {
      while (is_locked.exchange(true, std::memory_order_acquire))
        for (int spins = 0; is_locked.load(std::memory_order_relaxed); spins++)
          if (spins > 4096) std::this_thread::yield();
    }
    void unlock() { is_locked.store(false, std::memory_order_release); }

    bool is_over(Class type) const {
      int64_t signs = 0;
      for (size_t kind = 0; kind < KINDS; kind++) signs |= room[ALL][kind] | room[type][kind];
      return signs < 0;
    }

    // Evens out room that is ample for additions like `step`. Of any other it takes only what it lacks, so that threads
    // whose needs just fit come to rest.
    void borrow(Shard &other, Class type, const Amounts &step) {
      for (Class part : {ALL, type})
        for (size_t kind = 0; kind < KINDS; kind++) {
          int64_t &mine = room[part][kind], &theirs = other.room[part][kind];
          int64_t wanted = mine + theirs > 2 * step[kind] ? (theirs - mine) / 2 : -mine;
          int64_t taken = std::max<int64_t>(std::min(wanted, theirs), 0);
          mine += taken, theirs -= taken;
        }
    }
  };

  static inline std::atomic<size_t> threads{0};
  Shard shards[SHARDS]{};
  // Guarded by the first shard's lock.
  StatArray totals[KINDS];

  Shard &own() {
    static thread_local size_t number = 0;
    if (!number) [[unlikely]] number = ++threads;
    return shards[(number - 1) % SHARDS];
  }

  std::span<Shard> in_use() { return {shards, std::clamp<size_t>(threads, 1, SHARDS)}; }

  void take_counts(Shard &shard) {
    for (Class type : {SMALL, LARGE})
      for (size_t kind = 0; kind < KINDS; kind++) {
        int64_t added = std::exchange(shard.added[type][kind], 0), removed = std::exchange(shard.removed[type][kind], 0);
        for (Stat *stat : {&totals[kind][ALL], &totals[kind][type]})
          stat->allocated += added, stat->freed += removed, stat->current += added - removed;
      }
  }

  // Runs `work` while no thread counts, and the totals are right.
  template <class Work>
  void stop(Work work) {
    shards[0].lock();
    // No thread can start to use a shard that an earlier stop has seen and this one does not.
    std::span<Shard> all = in_use();
    for (Shard &shard : all.subspan(1)) shard.lock();
    for (Shard &shard : all) take_counts(shard);
    auto note_peaks = [&] {
      for (size_t kind = 0; kind < KINDS; kind++)
        for (Class type : {ALL, SMALL, LARGE})
          if (Stat &stat = totals[kind][type]; stat.current >= stat.peak) {
            stat.peak = stat.current;
            for (Shard &shard : all) shard.room[type][kind] = 0;
          }
    };
    note_peaks(), work(all), note_peaks();
    for (Shard &shard : all) shard.unlock();
  }

  C10_NOINLINE void find_room(Shard &shard, Class type, const Amounts &step) {
    std::span<Shard> all = in_use();
    for (size_t tries = 0; tries < std::min(LENDERS, all.size()); tries++) {
      Shard &other = all[locked(shard, [&] { return shard.lender += tries > 0; }) % all.size()];
      if (&other == &shard) continue;
      std::lock_guard first(*std::min(&shard, &other)), second(*std::max(&shard, &other));
      shard.borrow(other, type, step);
      if (!shard.is_over(type)) return;
    }
    stop([&](std::span<Shard> all) {
      for (Shard &other : all)
        if (shard.is_over(type)) shard.borrow(other, type, step), shard.lender = &other - shards;
    });
  }

 public:
  C10_ALWAYS_INLINE void add(Class type, const Amounts &amounts) {
    Shard &shard = own();
    shard.lock();
    for (size_t kind = 0; kind < KINDS; kind++)
      shard.added[type][kind] += amounts[kind], shard.room[ALL][kind] -= amounts[kind], shard.room[type][kind] -= amounts[kind];
    bool is_over = shard.is_over(type);
    shard.unlock();
    if (is_over) find_room(shard, type, amounts);
  }

  C10_ALWAYS_INLINE void remove(Class type, const Amounts &amounts) {
    Shard &shard = own();
    std::lock_guard lock(shard);
    for (size_t kind = 0; kind < KINDS; kind++)
      shard.removed[type][kind] += amounts[kind], shard.room[ALL][kind] += amounts[kind], shard.room[type][kind] += amounts[kind];
  }

  void read(DeviceStats &stats) {
    stop([&](auto) {
      for (size_t kind = 0; kind < KINDS; kind++) stats.*GAUGED[kind] = totals[kind];
    });
  }

  void reset(void (Stat::*how)()) {
    stop([&](auto) {
      for (StatArray &array : totals)
        for (Stat &stat : array) (stat.*how)();
    });
  }
};
}  // namespace umpool
