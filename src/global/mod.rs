//! A `jemalloc` pool as the global allocator.

mod boot;
#[doc(hidden)]
pub mod heap;

use crate::concrete::Cache;
use crate::{Result, Stats};
use heap::Front;
use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

thread_local!(static CACHE: Cell<*const Cache> = const { Cell::new(std::ptr::null()) });

/// The process's own `jemalloc` pool on OS memory.
///
/// If `UMPOOL_CONFIG` names a config, its pool `malloc` gives the settings, or else `main` or the first on OS memory.
/// A program that calls [`Config::from_env`](crate::Config::from_env) keeps all but `malloc` for itself.
/// A bad free is reported on standard error, and ends the process if the pool has `abort_on_bad_free = true`.
///
/// ```
/// #[global_allocator]
/// static GLOBAL: umpool::GlobalPool = umpool::GlobalPool::new();
///
/// let text = "x".repeat(1 << 20);
/// assert!(GLOBAL.stats().live_bytes >= text.len());
/// GLOBAL.set_limit(Some(64 << 20))?;
/// assert!(Vec::<u8>::new().try_reserve(100 << 20).is_err());
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct GlobalPool;

// SAFETY: the word is thread-local, and starts null.
unsafe impl Front for GlobalPool {
    const IS_MALLOC: bool = false;

    #[inline(always)]
    fn cache() -> *const Cache {
        CACHE.get()
    }

    fn set_cache(cache: *const Cache) {
        CACHE.set(cache);
    }
}

impl GlobalPool {
    /// The allocator. Its pool opens at the first allocation.
    pub const fn new() -> Self {
        Self
    }

    /// The pool's statistics.
    pub fn stats(&self) -> Stats {
        heap::pool::<Self>().map(|pool| pool.stats()).unwrap_or_default()
    }

    /// As [`Pool::trim`](crate::Pool::trim).
    pub fn trim(&self, keep_bytes: usize) -> Result<()> {
        heap::pool::<Self>().map_or(Ok(()), |pool| pool.trim(keep_bytes))
    }

    /// As [`Pool::set_limit`](crate::Pool::set_limit). Past it, `try_reserve` fails, and other allocations end the process.
    pub fn set_limit(&self, limit_bytes: Option<usize>) -> Result<()> {
        heap::pool::<Self>().map_or(Ok(()), |pool| pool.set_limit(limit_bytes))
    }
}

// SAFETY: blocks are private host memory of a pool that is never dropped, and its paths do not unwind.
unsafe impl GlobalAlloc for GlobalPool {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        heap::alloc::<Self>(layout.size(), layout.align())
    }

    #[inline(always)]
    unsafe fn dealloc(&self, ptr: *mut u8, _layout: Layout) {
        // SAFETY: the caller owns the block.
        unsafe { heap::free::<Self>(ptr) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        heap::alloc_zeroed::<Self>(layout.size(), layout.align())
    }

    #[inline]
    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller owns the block.
        unsafe { heap::realloc::<Self>(ptr, size, layout.align()) }
    }
}
