//! A `jemalloc` pool as the global allocator.

use crate::concrete::JemallocPool;
use crate::{Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Result, Stats};
use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};
use umpool_providers::sys;

/// From this size, fresh zero pages are cheaper than writing zeros.
const PURGE_TO_ZERO: usize = 4 << 20;

static POOL: OnceLock<Option<Arc<JemallocPool>>> = OnceLock::new();
thread_local!(static IS_OPENING: Cell<bool> = const { Cell::new(false) });

/// The process's own `jemalloc` pool on OS memory, with default settings.
///
/// ```
/// #[global_allocator]
/// static GLOBAL: umpool::GlobalPool = umpool::GlobalPool::new();
///
/// let text = "x".repeat(1 << 20);
/// assert!(GLOBAL.stats().live_bytes >= text.len());
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct GlobalPool;

#[inline(always)]
fn opened() -> Option<&'static JemallocPool> {
    POOL.get()?.as_deref()
}

fn open() -> Option<&'static JemallocPool> {
    let build = || {
        IS_OPENING.set(true);
        let pool = ProviderParams::new(ProviderKind::Os)
            .build()
            .and_then(|os| PoolParams::new(PoolKind::Jemalloc).build_private(os));
        IS_OPENING.set(false);
        pool.ok()
    };
    POOL.get_or_init(build).as_deref()
}

impl GlobalPool {
    /// The allocator. Its pool opens at the first allocation.
    pub const fn new() -> Self {
        Self
    }

    /// The pool's statistics.
    pub fn stats(&self) -> Stats {
        open().map(Pool::stats).unwrap_or_default()
    }

    /// As [`Pool::trim`].
    pub fn trim(&self, keep_bytes: usize) -> Result<()> {
        open().map_or(Ok(()), |pool| pool.trim(keep_bytes))
    }
}

#[inline(never)]
fn alloc_slowly(layout: Layout) -> *mut u8 {
    // The few blocks that the pool itself consists of come straight from the OS, and are never freed.
    let block = match opened() {
        None if IS_OPENING.get() => sys::map(layout.size(), layout.align()).ok(),
        _ => open().and_then(|pool| pool.alloc(layout.size(), layout.align()).ok()),
    };
    block.map_or(null_mut(), NonNull::as_ptr)
}

/// # Safety
/// The caller owns the block.
#[inline(never)]
unsafe fn free_slowly(ptr: *mut u8) {
    if let (Some(pool), Some(ptr)) = (opened(), NonNull::new(ptr)) {
        // SAFETY: the caller's promise. A block that the pool does not know is left alone.
        let _ = unsafe { pool.free(ptr) };
    }
}

// SAFETY: blocks are private host memory of a pool that is never dropped, and its paths do not allocate or unwind.
unsafe impl GlobalAlloc for GlobalPool {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        opened()
            .and_then(|pool| pool.take(layout.size(), layout.align()))
            .map_or_else(|| alloc_slowly(layout), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn dealloc(&self, ptr: *mut u8, _layout: Layout) {
        // SAFETY: the caller owns the block.
        unsafe {
            if !opened().is_some_and(|pool| pool.put(ptr)) {
                free_slowly(ptr);
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the block is new. One this large is whole pages of a private mapping, which read as zeros once purged.
        unsafe {
            let Some(block) = NonNull::new(self.alloc(layout)) else { return null_mut() };
            if layout.size() < PURGE_TO_ZERO || sys::purge(block, layout.size()).is_err() {
                block.write_bytes(0, layout.size());
            }
            block.as_ptr()
        }
    }
}
