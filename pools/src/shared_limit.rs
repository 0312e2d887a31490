//! A cap that several `disjoint` pools share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Caps the bytes of empty slabs that several `disjoint` pools keep. It does not cap live blocks.
/// Clones share one count.
#[derive(Clone, Debug)]
pub struct SharedLimit {
    limit: usize,
    kept: Arc<AtomicUsize>,
}

impl SharedLimit {
    /// A cap of `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self { limit: bytes, kept: Arc::default() }
    }

    /// The bytes that the pools keep now.
    pub fn kept_bytes(&self) -> usize {
        self.kept.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn charge(&self, bytes: usize) -> bool {
        self.kept
            .fetch_update(Relaxed, Relaxed, |kept| kept.checked_add(bytes).filter(|&kept| kept <= self.limit))
            .is_ok()
    }

    #[inline(always)]
    pub(crate) fn credit(&self, bytes: usize) {
        self.kept.fetch_sub(bytes, Relaxed);
    }
}
