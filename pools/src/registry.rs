//! Finds the pool of a pointer.

use crate::sync::Lock;
use crate::{Block, Pool};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Weak};
use umpool_providers::{Error, MemoryKind, ProviderInfo, Result};

type Pools = Arc<[Weak<dyn Pool>]>;

/// Oldest first. Readers clone the list, so that no pool is called or dropped under the lock.
static POOLS: LazyLock<Lock<Pools>> = LazyLock::new(|| Lock::new(Arc::new([])));

/// Makes a pool of your own known to [`lookup`] and [`free`]. Built-in pools are known already.
pub fn register(pool: &Arc<dyn Pool>) {
    let (mut pools, new) = (POOLS.lock(), Arc::downgrade(pool));
    let others = pools.iter().filter(|known| known.strong_count() > 0 && !known.ptr_eq(&new));
    *pools = others.cloned().chain([new.clone()]).collect();
}

/// What is known of an address in a live block.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PointerProperties {
    /// The block's pool, whose `provider()` is the block's too.
    pub pool: Arc<dyn Pool>,
    /// The block's base address and usable size.
    pub block: Block,
    /// Where the block lives.
    pub memory: MemoryKind,
    /// The device's index, if there is a device.
    pub device: Option<u32>,
}

/// Finds the live block that holds `address`, in any pool. Where pools nest, it is the inner one.
///
/// It holds each pool while it asks it, so a pool that another thread drops meanwhile goes a moment later.
pub fn lookup(address: usize) -> Option<PointerProperties> {
    let pools = POOLS.lock().clone();
    // An inner pool is made after the pool that it lives in.
    pools.iter().rev().filter_map(Weak::upgrade).find_map(|pool| {
        let (block, &ProviderInfo { memory, device, .. }) = (pool.block_at(address)?, pool.provider().info());
        Some(PointerProperties { pool, block, memory, device })
    })
}

/// Frees a block of any pool. It asks each pool in turn, so [`Pool::free`] is quicker.
///
/// # Safety
/// As for [`Pool::free`].
pub unsafe fn free(ptr: NonNull<u8>) -> Result<()> {
    let found = lookup(ptr.addr().get()).ok_or_else(|| Error::pointer(ptr.addr().get(), "is in no live block"))?;
    // SAFETY: the caller's promise.
    unsafe { found.pool.free(ptr) }
}
