//! Pools as allocators for containers.

use crate::{Access, Error, MemoryKind, Pool, Result};
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::{ptr::NonNull, sync::Arc};

/// An allocator for the `Vec` and `Box` of allocator-api2 0.2, and for hashbrown's maps.
///
/// ```
/// # use umpool::{Platform, PoolAllocator, ProviderKind};
/// let pool = Platform::new(ProviderKind::Os)?.device_pool(0)?;
/// let mut numbers = allocator_api2::vec::Vec::new_in(PoolAllocator::new(pool.clone())?);
/// numbers.extend(0..1000u32);
/// assert!(pool.stats().live_bytes >= 4000);
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PoolAllocator(Arc<dyn Pool>);

impl PoolAllocator {
    /// An allocator over a pool of private OS memory.
    pub fn new(pool: Arc<dyn Pool>) -> Result<Self> {
        if pool.provider().info().memory != MemoryKind::System {
            return Err(Error::unsupported(
                "a device or another process can reach this memory; see PoolAllocator::new_shared",
            ));
        }
        // SAFETY: nothing but this process's own code reaches system memory.
        unsafe { Self::new_shared(pool) }
    }

    /// An allocator over any memory that the host can touch directly, such as pinned or managed memory.
    ///
    /// # Safety
    /// No device or other process uses a container's bytes while the host reads, changes, moves or frees them.
    /// Mind that a copy to or from pinned memory goes on after the call that starts it.
    pub unsafe fn new_shared(pool: Arc<dyn Pool>) -> Result<Self> {
        match pool.provider().info().access {
            Access::Direct => Ok(Self(pool)),
            _ => Err(Error::unsupported("the host cannot touch this memory directly")),
        }
    }
}

// SAFETY: blocks are host memory that stays valid while any clone keeps the pool alive.
unsafe impl Allocator for PoolAllocator {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = self.0.alloc(layout.size(), layout.align()).or(Err(AllocError))?;
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, ptr: NonNull<u8>, _layout: Layout) {
        // SAFETY: the caller owns the block.
        if let Err(error) = unsafe { self.0.free(ptr) } {
            log::error!("a container's block could not be freed: {error}");
        }
    }
}
