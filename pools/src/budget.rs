//! A limit, and the bytes that count against it. Pools that are built beside each other have the same one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[doc(hidden)]
pub struct Budget {
    /// `usize::MAX` for none.
    limit: AtomicUsize,
    spent: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(limit: Option<usize>) -> Self {
        Self { limit: limit.unwrap_or(usize::MAX).into(), spent: 0.into() }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn room(&self) -> usize {
        self.limit().saturating_sub(self.spent.load(Relaxed))
    }

    /// Says whether there was room.
    pub(crate) fn spend(&self, size: usize) -> bool {
        let add = |spent: usize| spent.checked_add(size).filter(|&spent| spent <= self.limit() || size == 0);
        self.spent.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(crate) fn refund(&self, size: usize) {
        self.spent.fetch_sub(size, Relaxed);
    }
}
