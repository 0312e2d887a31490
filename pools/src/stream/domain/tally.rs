//! Counts live blocks: exactly in each domain, and to within a step for the whole pool.

use crate::stream::policy::REPORT_STEP;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The sum of what the domains have reported, which they do only once there are several.
#[derive(Default)]
pub(in crate::stream) struct Total {
    bytes: AtomicUsize,
    peak: AtomicUsize,
}

impl Total {
    pub(in crate::stream) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(in crate::stream) fn reset_peak(&self) {
        self.peak.store(self.bytes.load(Relaxed), Relaxed);
    }
}

pub(super) struct Tally {
    bytes: usize,
    peak: usize,
    /// Bytes outside `low..=low + width` are reported.
    low: usize,
    width: usize,
    allocations: u64,
    frees: u64,
    /// The highest peak before the last reset.
    earlier_peak: usize,
    reported: usize,
    total: Arc<Total>,
}

impl Tally {
    pub(super) fn new(total: Arc<Total>) -> Self {
        let (bytes, peak, low, allocations, frees, earlier_peak, reported) = Default::default();
        Self { bytes, peak, low, width: usize::MAX, allocations, frees, earlier_peak, reported, total }
    }

    /// For another domain of the same pool. From now on both report.
    pub(super) fn sibling(&mut self) -> Self {
        let mut sibling = Self::new(self.total.clone());
        self.report();
        sibling.report();
        sibling
    }

    #[inline(always)]
    pub(super) fn add(&mut self, size: usize) {
        (self.bytes, self.allocations) = (self.bytes + size, self.allocations + 1);
        self.peak = self.peak.max(self.bytes);
        if self.bytes - self.low > self.width {
            self.report();
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, size: usize) {
        (self.bytes, self.frees) = (self.bytes - size, self.frees + 1);
        if self.bytes < self.low {
            self.report();
        }
    }

    #[cold]
    fn report(&mut self) {
        let change = self.bytes.wrapping_sub(std::mem::replace(&mut self.reported, self.bytes));
        let total = self.total.bytes.fetch_add(change, Relaxed).wrapping_add(change);
        if total > self.total.peak() {
            self.total.peak.fetch_max(total, Relaxed);
        }
        self.low = self.bytes.saturating_sub(REPORT_STEP);
        self.width = self.bytes + REPORT_STEP - self.low;
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn blocks(&self) -> usize {
        (self.allocations - self.frees) as usize
    }

    pub(super) fn calls(&self) -> u64 {
        self.allocations + self.frees
    }

    pub(super) fn peak(&self) -> usize {
        self.peak
    }

    /// The most bytes that were ever live, once `more` are.
    pub(super) fn most_ever(&self, more: usize) -> usize {
        self.earlier_peak.max(self.peak).max(self.bytes + more)
    }

    pub(super) fn reset_peak(&mut self) {
        (self.earlier_peak, self.peak) = (self.most_ever(0), self.bytes);
    }
}
