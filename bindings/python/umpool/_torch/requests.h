// What PyTorch asked for at each live address: its statistics need that at the free, and the pool does not keep it.
// It takes no lock, since only a block's owner changes its entry.
#pragma once
#include "regions.h"

namespace umpool {
struct Request {
  size_t size;
  DeviceIndex device;
  Region region;
  cudaStream_t stream;
  // Whether its device's books have more on it.
  bool has_notes;
};

class Requests {
  struct Entry {
    // From the top: the size, the address's bits in PLACE, the device and `has_notes`. 0 if there is no block.
    std::atomic<uint64_t> word;
    // The stream, shifted up past the region.
    uintptr_t origin;
  };
  static constexpr int SIZE_SHIFT = 20, LEAF_SHIFT = 32, LEAVES = 1 << 16;
  static constexpr uint64_t PLACE = (1 << SIZE_SHIFT) - UNIT;
  // Each map has an entry for every 2**n bytes, and takes blocks of at least that size. In one fine map, every large
  // block would cost a page of host memory.
  static constexpr int GRAINS[] = {SIZE_SHIFT, 15, 9};
  std::atomic<Entry *> leaves[std::size(GRAINS)][LEAVES];

  std::atomic<Entry *> &leaf_of(int map, uintptr_t address) { return leaves[map][(address >> LEAF_SHIFT) % LEAVES]; }

  Entry *entry_of(const void *block) {
    auto address = reinterpret_cast<uintptr_t>(block);
    if (address % UNIT || address >> LEAF_SHIFT >= LEAVES) return nullptr;
    for (size_t map = 0; map < std::size(GRAINS); map++)
      if (Entry *leaf = leaf_of(map, address).load(std::memory_order_acquire)) {
        Entry &entry = leaf[uint32_t(address) >> GRAINS[map]];
        uint64_t word = entry.word.load(std::memory_order_acquire);
        if (word && (word & PLACE) == (address & PLACE)) return &entry;
      }
    return nullptr;
  }

  static Request read(const Entry &entry) {
    uint64_t word = entry.word.load(std::memory_order_relaxed);
    return {word >> SIZE_SHIFT, DeviceIndex(word >> 1), Region(entry.origin), cudaStream_t(entry.origin / REGIONS), bool(word & 1)};
  }

  // Only the pages of a leaf that are written take memory.
  C10_NOINLINE static Entry *add_leaf(std::atomic<Entry *> &place, int grain) {
    Entry *added = static_cast<Entry *>(std::calloc(size_t(1) << (LEAF_SHIFT - grain), sizeof(Entry))), *other = nullptr;
    if (!added || place.compare_exchange_strong(other, added)) return added;
    std::free(added);
    return other;
  }

 public:
  // Gives false if the host has no memory for it.
  bool insert(const void *block, Request request) {
    auto address = reinterpret_cast<uintptr_t>(block);
    int map = request.size >> GRAINS[0] ? 0 : request.size >> GRAINS[1] ? 1 : 2;
    Entry *leaf = leaf_of(map, address).load(std::memory_order_acquire);
    if (!leaf && !(leaf = add_leaf(leaf_of(map, address), GRAINS[map]))) return false;
    Entry &entry = leaf[uint32_t(address) >> GRAINS[map]];
    entry.origin = reinterpret_cast<uintptr_t>(request.stream) * REGIONS + request.region;
    uint64_t word = request.size << SIZE_SHIFT | (address & PLACE) | request.device << 1 | request.has_notes;
    entry.word.store(word, std::memory_order_release);
    return true;
  }

  std::optional<Request> find(const void *block) {
    Entry *entry = entry_of(block);
    return entry ? std::optional(read(*entry)) : std::nullopt;
  }

  std::optional<Request> remove(const void *block) {
    Entry *entry = entry_of(block);
    if (!entry) return std::nullopt;
    Request request = read(*entry);
    entry->word.store(0, std::memory_order_release);
    return request;
  }
};

inline constinit Requests requests{};
}  // namespace umpool
