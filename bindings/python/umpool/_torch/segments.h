// The pool's memory in the form of PyTorch's expandable segments: each is a range of addresses that are all backed.
//
// PyTorch's viewers need each block inside a segment, and each byte in one. So a stitched block is a segment of its
// own, and the pieces under it are cut out of the others for as long as it lives.
#pragma once
#include "library.h"

namespace umpool {
// What is left of some spans without others. Both are in address order.
inline std::vector<Span> without(const std::vector<Span> &spans, const std::vector<Span> &cuts) {
  std::vector<Span> left;
  auto cut = cuts.begin();
  for (Span span : spans)
    for (uintptr_t at = span.address; at < span.end();) {
      while (cut != cuts.end() && cut->end() <= at) ++cut;
      uintptr_t end = cut == cuts.end() ? span.end() : std::clamp(cut->address, at, span.end());
      if (end > at) left.push_back({at, end - at});
      at = end < span.end() ? cut->end() : end;
    }
  return left;
}

// A block that is allocated, or whose uses are not yet done.
struct ActiveBlock {
  // With the size that was asked for.
  Span span;
  caching::BlockInfo info;
  std::vector<Span> pieces;
};

class Segments {
  // By class, in address order. No two of a class touch.
  std::vector<Span> held[3];

  static void add_gap(caching::SegmentInfo &segment, uintptr_t from, uintptr_t to) {
    if (from < to) segment.blocks.emplace_back().size = to - from;
  }

  static caching::SegmentInfo describe(DeviceIndex device, Span span, Class type, const std::vector<ActiveBlock> &blocks) {
    caching::SegmentInfo segment;
    segment.device = device, segment.address = span.address, segment.total_size = span.size;
    segment.is_large = type == LARGE, segment.is_expandable = true;
    uintptr_t at = span.address;
    auto block = std::ranges::lower_bound(blocks, at, {}, [](const ActiveBlock &block) { return block.span.address; });
    for (; block != blocks.end() && block->span.end() <= span.end(); ++block) {
      add_gap(segment, at, block->span.address);
      caching::BlockInfo &info = segment.blocks.emplace_back(block->info);
      // A `proxy` pool's chunk may end with the request.
      info.size = std::min(rounded(block->span.size), span.end() - block->span.address);
      segment.allocated_size += info.allocated ? info.size : 0;
      segment.active_size += info.size, segment.requested_size += info.requested_size;
      at = block->span.address + info.size;
    }
    add_gap(segment, at, span.end());
    return segment;
  }

 public:
  size_t count(Class type) const { return held[type].size(); }

  // Calls `changed(class, span, is_new)` for each difference from the last time: first for all that are gone.
  template <class Changed>
  bool update(const std::vector<Holding> &holdings, Changed changed) {
    std::vector<Span> now[3];
    for (auto [span, is_small] : holdings) {
      auto &spans = now[is_small ? SMALL : LARGE];
      if (!spans.empty() && spans.back().end() == span.address) spans.back().size += span.size;
      else spans.push_back(span);
    }
    if (std::ranges::equal(now, held)) return false;
    std::swap(now, held);
    for (Class type : {SMALL, LARGE})
      for (Span gone : without(now[type], held[type])) changed(type, gone, false);
    for (Class type : {SMALL, LARGE})
      for (Span added : without(held[type], now[type])) changed(type, added, true);
    return true;
  }

  void describe(DeviceIndex device, std::vector<ActiveBlock> blocks, std::vector<caching::SegmentInfo> &segments) const {
    std::ranges::sort(blocks, {}, &ActiveBlock::span);
    std::vector<Span> pieces;
    for (const ActiveBlock &block : blocks)
      if (!block.pieces.empty()) {
        segments.push_back(describe(device, {block.span.address, rounded(block.span.size)}, LARGE, blocks));
        pieces.insert(pieces.end(), block.pieces.begin(), block.pieces.end());
      }
    std::ranges::sort(pieces);
    for (Class type : {SMALL, LARGE})
      for (Span span : without(held[type], pieces)) segments.push_back(describe(device, span, type, blocks));
  }
};
}  // namespace umpool
