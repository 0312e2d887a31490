//! Purged addresses that a pool keeps mapped, for its next small chunks.
//!
//! Linux joins neighbouring mappings, and allows a process about 65,000. Unmapping every other small chunk would use them up.

use crate::sync::Lock;
use std::ops::Range;
use umpool_providers::ranges::Ranges;

/// Smaller chunks are kept, until this much lies side by side.
pub(crate) const WORTH_A_MAPPING: usize = 2 << 20;

pub(crate) struct Vacant(Lock<Ranges>);

impl Vacant {
    pub(crate) fn new() -> Self {
        Self(Lock::new(Ranges::default()))
    }

    pub(crate) fn take(&self, size: usize, align: usize) -> Option<usize> {
        self.0.lock().take(size, align)
    }

    /// Keeps a range. If it has become part of a long one, it offers that to `unmap`, which says whether it has taken it.
    pub(crate) fn keep(&self, range: Range<usize>, unmap: impl FnOnce(Range<usize>) -> bool) {
        let mut ranges = self.0.lock();
        ranges.give(range.start, range.len());
        let joined = ranges.around(range.start);
        if joined.len() >= WORTH_A_MAPPING && unmap(joined.clone()) {
            ranges.take_at(joined.start, joined.len());
        }
    }

    /// Offers each range to `unmap`.
    pub(crate) fn clear(&self, unmap: impl Fn(Range<usize>) -> bool) {
        let (mut ranges, mut below) = (self.0.lock(), usize::MAX);
        while let Some(range) = Some(ranges.around(below)).filter(|range| !range.is_empty()) {
            below = range.start - 1;
            unmap(range.clone()).then(|| ranges.take_at(range.start, range.len()));
        }
    }
}
