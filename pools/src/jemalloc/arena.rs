//! An arena: the slabs of some threads.

use super::classes::{CLASSES, block_size};
use super::slab::{List, Loose, Slab};
use crate::strategy::Usage;
use crate::sync::{Guard, Lock};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Other arenas take empty slabs once they are this old. Younger ones are about to be used again.
pub(super) const GRACE_MS: u64 = 8;
/// Empty slabs beyond these bytes get no grace, or else a quicker machine would hold more.
const GRACE_BYTES: usize = 24 << 20;

#[derive(Clone, Copy, Default)]
struct Bin {
    /// Slabs with some blocks out. Full ones are in no list.
    partial: List,
    /// Kept until they decay or the pool would grow, newest first.
    empty: List,
    /// Blocks in caches or with callers.
    out: usize,
}

pub(super) struct Bins {
    bins: [Bin; CLASSES],
    /// One bit for each class that may have empty slabs.
    with_empty: u128,
    empty_bytes: usize,
}

pub(super) struct Arena {
    bins: Lock<Bins>,
    /// No slab has been empty for longer than since this time. Written under the lock.
    empty_since_ms: AtomicU64,
}

impl Arena {
    pub(super) fn new() -> Self {
        Self {
            bins: Lock::new(Bins { bins: [Bin::default(); CLASSES], with_empty: 0, empty_bytes: 0 }),
            empty_since_ms: u64::MAX.into(),
        }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, Bins> {
        self.bins.lock()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.bins.is_held()
    }

    pub(super) fn is_locked_by_caller(&self) -> bool {
        self.bins.is_mine()
    }

    /// Whether `shed` may find something. It takes no lock.
    pub(super) fn has_empty(&self, cutoff_ms: u64) -> bool {
        self.empty_since_ms.load(Relaxed) <= cutoff_ms.min(u64::MAX - 1)
    }

    /// Takes back the leading blocks that belong to `slab`, and gives their number.
    #[inline(always)]
    pub(super) fn put(&self, bins: &mut Bins, slab: Slab, blocks: &[Loose], now_ms: u64) -> usize {
        let (bin, was_full) = (&mut bins.bins[slab.class()], slab.is_full());
        if slab.is_empty() {
            return 0;
        }
        let count = slab.put(blocks);
        bin.out = bin.out.saturating_sub(count);
        if slab.is_empty() {
            if !was_full {
                bin.partial.remove(slab);
            }
            bins.empty_bytes += slab.bytes();
            let emptied_ms = now_ms.saturating_sub(if bins.empty_bytes > GRACE_BYTES { GRACE_MS } else { 0 });
            slab.emptied_ms.store(emptied_ms, Relaxed);
            bin.empty.push(slab);
            bins.with_empty |= 1 << slab.class();
            self.empty_since_ms.store(self.empty_since_ms.load(Relaxed).min(emptied_ms), Relaxed);
        } else if was_full && count > 0 {
            bin.partial.push(slab);
        }
        count
    }

    /// Parts with each slab that has been empty since `cutoff_ms` or before. `receive` runs under the lock.
    pub(super) fn shed(&self, cutoff_ms: u64, receive: impl FnOnce(List)) {
        if !self.has_empty(cutoff_ms) {
            return;
        }
        let (mut bins, mut shed, mut since_ms) = (self.lock(), List::default(), u64::MAX);
        let mut classes = std::mem::take(&mut bins.with_empty);
        while classes != 0 {
            let class = classes.trailing_zeros() as usize;
            let Bins { bins: all, empty_bytes, .. } = &mut *bins;
            let empty = &mut all[class].empty;
            let mut next = empty.first();
            while let Some(slab) = next {
                next = List::after(slab);
                if slab.emptied_ms.load(Relaxed) <= cutoff_ms {
                    empty.remove(slab);
                    shed.push(slab);
                    *empty_bytes -= slab.bytes();
                } else {
                    since_ms = since_ms.min(slab.emptied_ms.load(Relaxed));
                }
            }
            let has_more = empty.first().is_some();
            bins.with_empty |= u128::from(has_more) << class;
            classes &= classes - 1;
        }
        receive(shed);
        // Only now, so that a trim waits for the slabs that are on their way.
        self.empty_since_ms.store(since_ms, Relaxed);
    }
}

impl Bins {
    /// Takes up to `wanted` blocks from the slabs that it has. It starts on an empty slab only if it has no other.
    #[inline(always)]
    pub(super) fn take(&mut self, class: usize, wanted: usize, mut receive: impl FnMut(Loose)) -> usize {
        let (bin, mut taken) = (&mut self.bins[class], 0);
        if let Some(slab) = bin.partial.first().is_none().then(|| bin.empty.pop()).flatten() {
            bin.partial.push(slab);
            self.empty_bytes -= slab.bytes();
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

    /// Takes a new slab, from which `take` must follow at once.
    pub(super) fn adopt(&mut self, slab: Slab) {
        self.bins[slab.class()].partial.push(slab);
    }

    /// Adds the blocks that are out, in caches or with callers.
    pub(super) fn count(&self, usage: &mut Usage) {
        for (class, bin) in self.bins.iter().enumerate() {
            usage.live_bytes += bin.out * block_size(class);
            usage.live_blocks += bin.out;
        }
    }
}
