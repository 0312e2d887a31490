//! Blocks shared between processes of one user.
//!
//! An exporter serves a Unix socket in the abstract namespace, so nothing is left behind when it dies. An opener keeps
//! one connection to it, over which it asks for blocks and gets file descriptors. The exporter holds each block, by
//! [`Pool::hold`], until the opener closes it or the connection ends. While its pulse is steady, an opener can open
//! a block again without asking.

mod connection;
mod exporter;
mod handle;
mod opener;
mod pulse;
mod socket;
mod wire;

use crate::{Error, Pool, ProviderInfo, Result};
pub use handle::IpcHandle;
use std::{fmt, ptr::NonNull, sync::Arc};

impl IpcHandle {
    /// Exports the live block that starts at `ptr`. It must be shared OS memory, a file, or CUDA device memory.
    ///
    /// The handle goes stale when the block is freed. [`Buffer::export`](crate::Buffer::export) is the safe way.
    ///
    /// # Safety
    /// The caller owns the block, and allows for other processes reading and writing it at any time.
    pub unsafe fn export(pool: &Arc<dyn Pool>, ptr: NonNull<u8>) -> Result<Self> {
        Self::of_range(pool, ptr, pool.usable_size(ptr)?)
    }

    pub(crate) fn of_range(pool: &Arc<dyn Pool>, ptr: NonNull<u8>, size: usize) -> Result<Self> {
        exporter::export(pool, ptr, size)
    }

    /// Maps the block here. Opening it again while it is open gives the same address, and it closes with the last.
    ///
    /// It is an error if the block has been freed, or if its exporter has gone or does not answer within ten seconds.
    pub fn open(&self) -> Result<IpcBlock> {
        opener::open(self).map(IpcBlock)
    }
}

/// Another process's block, open here. Its exporter gives the bytes to nobody else until every opener has dropped it.
///
/// It is never a slice, since other processes may write to it. Nothing orders their work and yours: agree on that by
/// other means. Work that you queue on [`as_ptr`](Self::as_ptr) must be done before the drop.
#[derive(Clone)]
pub struct IpcBlock(Arc<opener::Opened>);

impl IpcBlock {
    /// Its address in this process, which the host may be unable to touch.
    pub fn as_ptr(&self) -> NonNull<u8> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.0.address)).unwrap_or(NonNull::dangling())
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.handle.size()
    }

    /// The kind of its memory, and its device as this process numbers them.
    pub fn info(&self) -> &ProviderInfo {
        self.0.import.provider.info()
    }

    /// How many values in this process have it open.
    pub fn opens(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    fn copy(&self, start: usize, len: usize, copy: impl FnOnce(NonNull<u8>) -> Result<()>) -> Result<()> {
        if start.checked_add(len).is_none_or(|end| end > self.size()) {
            return Err(Error::argument(format!(
                "{len} bytes from {start} pass the end of a block of {}",
                self.size()
            )));
        }
        let _turn = self.0.turn()?;
        copy(self.as_ptr().map_addr(|address| address.saturating_add(start)))
    }

    /// Fills `bytes` with those from `start` on.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is mapped, and no other copy in this process runs on it.
        self.copy(start, bytes.len(), |from| unsafe { self.0.import.provider.read(bytes, from) })
    }

    /// Copies `bytes` in, from `start` on.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: as in `read`.
        self.copy(start, bytes.len(), |to| unsafe { self.0.import.provider.write(to, bytes) })
    }
}

impl fmt::Debug for IpcBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of another process's {} memory at {:p}", self.size(), self.info().memory, self.as_ptr())
    }
}
