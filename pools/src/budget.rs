//! Limits, and the bytes that count against them.

use crate::Limit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool_providers::{ProviderInfo, Result};

/// A hard limit on what several pools hold together. Clones share one count.
///
/// Before one of them fails, the others give back what they have cached.
///
/// ```
/// # use umpool_pools::{Budget, Limit, PoolKind, PoolParams};
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// let (device, budget) = (ProviderParams::new(ProviderKind::Sim).build()?, Budget::new(Limit::Bytes(1 << 30)));
/// let params = PoolParams::new(PoolKind::Stream).budget(budget.clone());
/// let (weights, cache) = (params.build(device.clone())?, params.build(device)?);
/// weights.alloc(768 << 20, 0)?;
/// assert!(cache.alloc(512 << 20, 0).is_err());
/// assert_eq!(budget.held_bytes(), 768 << 20);
/// # Ok::<(), umpool_providers::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    limit: Limit,
    allowance: Arc<Allowance>,
}

impl Budget {
    /// A share refers to the provider of the first pool that is built with it.
    pub fn new(limit: Limit) -> Self {
        Self { limit, allowance: Arc::new(Allowance::new(None, None)) }
    }

    /// What its pools hold now.
    pub fn held_bytes(&self) -> usize {
        self.allowance.spent()
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        self.limit.validate()
    }

    pub(crate) fn join(&self, provider: &ProviderInfo) -> Result<Arc<Allowance>> {
        if self.allowance.limit() == usize::MAX {
            self.allowance.set_limit(self.limit.bytes(provider)?);
        }
        Ok(self.allowance.clone())
    }
}

/// One limit. What counts against it counts against the outer one too.
#[doc(hidden)]
#[derive(Debug)]
pub struct Allowance {
    /// `usize::MAX` for none.
    limit: AtomicUsize,
    spent: AtomicUsize,
    outer: Option<Arc<Self>>,
}

impl Allowance {
    pub(crate) fn new(limit: Option<usize>, outer: Option<Arc<Self>>) -> Self {
        Self { limit: limit.unwrap_or(usize::MAX).into(), spent: 0.into(), outer }
    }

    /// The least of its own and the outer ones.
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(Relaxed).min(self.outer.as_ref().map_or(usize::MAX, |outer| outer.limit()))
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn spent(&self) -> usize {
        self.spent.load(Relaxed)
    }

    /// Pools compete for room exactly if they have the same one.
    pub(crate) fn outermost(&self) -> &Self {
        self.outer.as_ref().map_or(self, |outer| outer.outermost())
    }

    pub(crate) fn room(&self) -> usize {
        let own = self.limit.load(Relaxed).saturating_sub(self.spent());
        own.min(self.outer.as_ref().map_or(usize::MAX, |outer| outer.room()))
    }

    /// Says whether there was room.
    pub(crate) fn spend(&self, size: usize) -> bool {
        let add =
            |spent: usize| spent.checked_add(size).filter(|&spent| spent <= self.limit.load(Relaxed) || size == 0);
        self.spent.fetch_update(Relaxed, Relaxed, add).is_ok()
            && (self.outer.as_ref().is_none_or(|outer| outer.spend(size)) || {
                self.spent.fetch_sub(size, Relaxed);
                false
            })
    }

    pub(crate) fn refund(&self, size: usize) {
        self.spent.fetch_sub(size, Relaxed);
        self.outer.iter().for_each(|outer| outer.refund(size));
    }
}
