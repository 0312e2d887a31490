//! An arena: the slabs of some threads.

use super::classes::{CLASSES, block_size};
use super::slab::{List, Loose, Slab};
use std::sync::atomic::Ordering::Relaxed;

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
}

impl Arena {
    pub(super) fn new() -> Self {
        Self { bins: [Bin::default(); CLASSES], with_empty: 0 }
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

    pub(super) fn has_empty_slabs(&self) -> bool {
        self.with_empty != 0
    }

    /// Gives up each slab that has been empty since `cutoff_ms` or before.
    pub(super) fn shed(&mut self, cutoff_ms: u64, mut receive: impl FnMut(Slab)) {
        for (class, bin) in self.bins.iter_mut().enumerate() {
            let mut next = bin.empty.first();
            while let Some(slab) = next {
                next = List::after(slab);
                if slab.emptied_ms.load(Relaxed) <= cutoff_ms {
                    bin.empty.remove(slab);
                    receive(slab);
                }
            }
            self.with_empty &= !((bin.empty.first().is_none() as u64) << class);
        }
    }

    /// The bytes and number of the blocks that are out.
    pub(super) fn out(&self) -> (usize, usize) {
        let add =
            |(bytes, blocks), (class, bin): (usize, &Bin)| (bytes + bin.out * block_size(class), blocks + bin.out);
        self.bins.iter().enumerate().fold((0, 0), add)
    }
}
