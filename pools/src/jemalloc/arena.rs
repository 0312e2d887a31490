//! An arena: the slabs and extents of some threads.

use super::classes::{CLASSES, block_size};
use super::extents::Extents;
use super::slab::{List, Loose, Map, Slab};
use crate::source::Chunk;
use crate::strategy::Usage;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::Result;

#[derive(Clone, Copy, Default)]
struct Bin {
    /// Slabs with some blocks out. Full ones are in no list.
    partial: List,
    /// Kept until they decay or the pool would grow, newest first.
    empty: List,
    /// Blocks in caches or with callers.
    out: usize,
}

pub(super) struct Arena {
    bins: [Bin; CLASSES],
    /// One bit for each class that may have empty slabs.
    with_empty: u64,
    pub extents: Extents,
}

impl Arena {
    pub(super) fn new(index: usize, chunk_size: usize) -> Result<Self> {
        Ok(Self { bins: [Bin::default(); CLASSES], with_empty: 0, extents: Extents::new(index, chunk_size)? })
    }

    /// Takes up to `wanted` blocks from the slabs that it has. It starts on an empty slab only if it has no other.
    #[inline(always)]
    pub(super) fn take(&mut self, class: usize, wanted: usize, mut receive: impl FnMut(Loose)) -> usize {
        let (bin, mut taken) = (&mut self.bins[class], 0);
        if bin.partial.first().is_none() {
            bin.empty.pop().into_iter().for_each(|slab| bin.partial.push(slab));
        }
        while let Some(slab) = bin.partial.first().filter(|_| taken < wanted) {
            taken += slab.take(wanted - taken, &mut receive);
            if slab.is_full() {
                bin.partial.remove(slab);
            }
        }
        bin.out += taken;
        taken
    }

    pub(super) fn adopt(&mut self, slab: Slab) {
        self.bins[slab.class()].empty.push(slab);
        self.with_empty |= 1 << slab.class();
    }

    /// Takes back the leading blocks that belong to `slab`, and gives their number.
    #[inline(always)]
    pub(super) fn put(&mut self, slab: Slab, blocks: &[Loose], now_ms: u64) -> usize {
        let (bin, was_full) = (&mut self.bins[slab.class()], slab.is_full());
        if slab.is_empty() {
            return 0;
        }
        let count = slab.put(blocks);
        bin.out = bin.out.saturating_sub(count);
        if slab.is_empty() {
            if !was_full {
                bin.partial.remove(slab);
            }
            slab.emptied_ms.store(now_ms, Relaxed);
            self.adopt(slab);
        } else if was_full && count > 0 {
            bin.partial.push(slab);
        }
        count
    }

    /// Turns each slab that has been empty since `cutoff_ms` or before back into a hole.
    pub(super) fn shed(&mut self, map: &Map, cutoff_ms: u64) {
        let with_empty = self.with_empty;
        for (class, bin) in self.bins.iter_mut().enumerate().take_while(|(class, _)| with_empty >> class != 0) {
            let mut next = bin.empty.first();
            while let Some(slab) = next {
                next = List::after(slab);
                if slab.emptied_ms.load(Relaxed) <= cutoff_ms {
                    bin.empty.remove(slab);
                    self.extents.give(map, slab, slab.emptied_ms.load(Relaxed));
                }
            }
            self.with_empty &= !((bin.empty.first().is_none() as u64) << class);
        }
    }

    /// Makes a slab from a hole or, failing that, from the empty slabs of other classes.
    #[inline]
    pub(super) fn cut_slab(&mut self, map: &Map, class: usize, size: usize, align: usize) -> Result<Option<Slab>> {
        match self.extents.take(map, class, size, align)? {
            None if self.with_empty != 0 => {
                self.shed(map, u64::MAX);
                self.extents.take(map, class, size, align)
            }
            slab => Ok(slab),
        }
    }

    /// Parts with a chunk that has no blocks out and can hold such an extent.
    pub(super) fn give_up_chunk(&mut self, map: &Map, size: usize, align: usize) -> Option<Chunk> {
        self.shed(map, u64::MAX);
        self.extents.give_up_chunk(size, align)
    }

    /// Adds the blocks that are out, in caches or with callers.
    pub(super) fn count(&self, usage: &mut Usage) {
        for (class, bin) in self.bins.iter().enumerate() {
            usage.live_bytes += bin.out * block_size(class);
            usage.live_blocks += bin.out;
        }
        usage.live_bytes += self.extents.large_bytes;
        usage.live_blocks += self.extents.large_blocks;
        usage.largest_free_bytes = usage.largest_free_bytes.max(self.extents.largest_hole());
    }
}
