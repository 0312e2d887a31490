//! Lending a block of one pool to another.

use crate::Pool;
use crate::source::{persist, pointer};
use std::sync::Arc;
use umpool_providers::{Region, Result};

struct Loan(Arc<dyn Pool>, usize);

impl Drop for Loan {
    fn drop(&mut self) {
        let block = pointer(self.1);
        // SAFETY: the region is gone, and each pool on it waited for its work before it went.
        persist(|| self.0.set_lent(block, false).and_then(|()| unsafe { self.0.free(block) }));
    }
}

/// Takes a block of `pool` as the region of a `fixed` provider, so that other pools can live in it.
///
/// The block goes back when they are all gone. Until then, freeing its address in `pool` is an error.
///
/// ```
/// # use umpool_pools::{PoolKind, PoolParams, lookup, nest};
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// let outer = PoolParams::new(PoolKind::Stream).build(ProviderParams::new(ProviderKind::Sim).build()?)?;
/// let part = ProviderParams::new(ProviderKind::Fixed).region(nest(&outer, 64 << 20)?).build()?;
/// let inner = PoolParams::new(PoolKind::Disjoint).build(part)?;
/// let block = inner.alloc(256, 0)?;
/// assert_eq!(lookup(block.addr().get()).unwrap().pool.kind(), "disjoint");
/// # Ok::<(), umpool_providers::Error>(())
/// ```
pub fn nest(pool: &Arc<dyn Pool>, size: usize) -> Result<Region> {
    // Inner pools start their chunks on such a boundary, and would waste what lay before it.
    let block = pool.alloc(size, size.min(64 << 10).next_power_of_two())?;
    let loan = Arc::new(Loan(pool.clone(), block.as_ptr().expose_provenance()));
    pool.set_lent(block, true)?;
    // SAFETY: only the loan frees the block.
    unsafe { Region::within(pool.provider().clone(), block, size, loan) }
}
