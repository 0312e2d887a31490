//! Finds the pool of a pointer.

use crate::sync::Lock;
use crate::{Block, Pool};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Weak};
use umpool_providers::{Error, Result};

type Pools = Arc<[Weak<dyn Pool>]>;

/// Oldest first. Readers clone the list, so that no pool is called or dropped under the lock.
static POOLS: LazyLock<Lock<Pools>> = LazyLock::new(|| Lock::new(Arc::new([])));

/// Makes a pool of your own known to [`lookup`] and [`free`]. Built-in pools are known already.
pub fn register(pool: &Arc<dyn Pool>) {
    let (mut pools, new) = (POOLS.lock(), Arc::downgrade(pool));
    let others = pools.iter().filter(|known| known.strong_count() > 0 && !known.ptr_eq(&new));
    *pools = others.cloned().chain([new.clone()]).collect();
}

/// The pool and live block that hold `address`. Where pools nest, it is the inner one.
pub fn lookup(address: usize) -> Option<(Arc<dyn Pool>, Block)> {
    let pools = POOLS.lock().clone();
    // An inner pool is made after the pool that it lives in.
    pools.iter().rev().filter_map(Weak::upgrade).find_map(|pool| pool.block_at(address).map(|block| (pool, block)))
}

/// Frees a block of any pool. It asks each pool in turn, so [`Pool::free`] is quicker.
///
/// # Safety
/// As for [`Pool::free`].
pub unsafe fn free(ptr: NonNull<u8>) -> Result<()> {
    let (pool, _) = lookup(ptr.addr().get()).ok_or_else(|| Error::pointer(ptr.addr().get(), "is in no live block"))?;
    // SAFETY: the caller's promise.
    unsafe { pool.free(ptr) }
}
