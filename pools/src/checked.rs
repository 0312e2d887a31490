//! Shows a host pool's blocks to AddressSanitizer or Valgrind. A pool is wrapped in this only when one of them is running.

use crate::inside::Inside;
use crate::pool::forward;
use crate::{Block, Client, OutOfMemoryHandler, Pool, Scope, Stats};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool_providers::{Access, Error, Keep, MemoryKind, Provider, Result, Stream, checker};

/// Forbidden bytes after each block, so that an overrun cannot land in a neighbour.
const GUARD: usize = 16;

struct Checked(Arc<dyn Pool>);

/// The pool to give out.
#[doc(hidden)]
pub fn checked(pool: Arc<dyn Pool>) -> Arc<dyn Pool> {
    let info = pool.provider().info();
    let is_host = info.access == Access::Direct
        && matches!(info.memory, MemoryKind::System | MemoryKind::Shared | MemoryKind::Host);
    if is_host && checker::is_running() { Arc::new(Checked(pool)) } else { pool }
}

fn without_guard(block: Block) -> Block {
    Block::new(block.address, block.size.saturating_sub(GUARD))
}

impl Checked {
    fn opening(&self, size: usize, alloc: impl FnOnce(usize) -> Result<NonNull<u8>>) -> Result<NonNull<u8>> {
        let block = alloc(size.max(1).checked_add(GUARD).ok_or_else(Error::too_large)?)?;
        checker::forbid(block.addr().get(), self.0.usable_size(block)?);
        checker::allow(block.addr().get(), size, false);
        Ok(block)
    }

    fn closing(&self, ptr: NonNull<u8>, free: impl FnOnce() -> Result<()>) -> Result<()> {
        let size = self.0.usable_size(ptr)?.saturating_sub(GUARD);
        checker::forbid(ptr.addr().get(), size);
        free().inspect_err(|_| checker::allow(ptr.addr().get(), size, true))
    }
}

// SAFETY: every block is the start of one of the inner pool's.
unsafe impl Pool for Checked {
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.opening(size, |size| self.0.alloc(size, align))
    }

    fn alloc_zeroed(&self, count: usize, size: usize, align: usize) -> Result<NonNull<u8>> {
        let size = count.checked_mul(size).ok_or_else(Error::too_large)?;
        let block = self.alloc(size, align)?;
        // SAFETY: the block is new, and nobody else has it.
        unsafe { self.provider().zero(block, size).inspect_err(|_| drop(self.free(block))) }?;
        checker::allow(block.addr().get(), size, true);
        Ok(block)
    }

    unsafe fn alloc_async(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.opening(size, |size| unsafe { self.0.alloc_async(size, align, stream) })
    }

    unsafe fn alloc_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Result<NonNull<u8>> {
        // SAFETY: as above.
        self.opening(size, |size| unsafe { self.0.alloc_owned(size, align, stream, client) })
    }

    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: as above.
        self.closing(ptr, || unsafe { self.0.free(ptr) })
    }

    unsafe fn free_async(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        // SAFETY: as above.
        self.closing(ptr, || unsafe { self.0.free_async(ptr, stream) })
    }

    unsafe fn free_owned(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: as above.
        self.closing(ptr, || unsafe { self.0.free_owned(ptr) })
    }

    unsafe fn disown(&self, ptr: NonNull<u8>) -> Result<()> {
        let size = self.0.usable_size(ptr)?;
        // SAFETY: as above.
        unsafe { self.0.disown(ptr) }.map(|()| checker::allow(ptr.addr().get(), size, true))
    }

    /// Whoever asks may use all of it.
    fn usable_size(&self, ptr: NonNull<u8>) -> Result<usize> {
        let size = self.0.usable_size(ptr)?.saturating_sub(GUARD);
        checker::allow(ptr.addr().get(), size, true);
        Ok(size)
    }

    /// It always moves, so that a stale pointer is caught.
    unsafe fn realloc(&self, ptr: NonNull<u8>, size: usize, align: usize) -> Result<NonNull<u8>> {
        let usable = self.usable_size(ptr)?;
        // SAFETY: the caller's promise.
        self.alloc(size, align).and_then(|to| unsafe { crate::pool::move_block(self, to, ptr, size.min(usable)) })
    }

    fn alloc_reserved(&self, size: usize, max_size: usize) -> Result<NonNull<u8>> {
        self.opening(size, |size| self.0.alloc_reserved(size, max_size.max(1).saturating_add(GUARD)))
    }

    unsafe fn resize_reserved(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        let (address, old) = (ptr.addr().get(), self.0.usable_size(ptr)?);
        // SAFETY: the caller's promise.
        unsafe { self.0.resize_reserved(ptr, size.max(1).saturating_add(GUARD)) }?;
        checker::allow(address, size, true);
        checker::forbid(address + size, old.max(self.0.usable_size(ptr)?) - size);
        Ok(())
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        self.0.block_at(address).map(without_guard).filter(|block| block.contains(address))
    }

    fn live_blocks(&self) -> Vec<Block> {
        self.0.live_blocks().into_iter().map(without_guard).collect()
    }

    fn stats(&self) -> Stats {
        let stats = self.0.stats();
        Stats { live_bytes: stats.live_bytes.saturating_sub(stats.live_blocks * GUARD), ..stats }
    }

    fn trim(&self, keep_bytes: usize) -> Result<()> {
        self.0.trim(keep_bytes)
    }

    forward!(0);
}
