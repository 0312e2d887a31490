//! A typed buffer in pinned host memory.

use super::uses::Uses;
use super::{despite_old_errors, failed};
use crate::{Access, Buffer, Error, MemoryKind, Pool, Result};
use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, HostSlice, SyncOnDrop};
use std::{fmt, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

/// Pinned memory for cudarc's asynchronous copies. Reading, writing and dropping it wait for the copies in their way.
pub struct PinnedBuffer<T: Pod> {
    buffer: ManuallyDrop<Buffer<T>>,
    uses: Uses,
    context: Arc<CudaContext>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(pool: &Arc<dyn Pool>, context: &Arc<CudaContext>, len: usize) -> Result<Self> {
        Self::new(pool, context, || Buffer::zeroed(pool, len))
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(pool: &Arc<dyn Pool>, context: &Arc<CudaContext>, values: &[T]) -> Result<Self> {
        Self::new(pool, context, || Buffer::from_slice(pool, values))
    }

    fn new(pool: &Arc<dyn Pool>, context: &Arc<CudaContext>, make: impl FnOnce() -> Result<Buffer<T>>) -> Result<Self> {
        let info = pool.provider().info();
        if (info.memory, info.access) != (MemoryKind::Host, Access::Direct) {
            return Err(Error::argument("the pool must have pinned host memory"));
        }
        Ok(Self { buffer: ManuallyDrop::new(make()?), uses: Uses::default(), context: context.clone() })
    }

    fn finish(&mut self) -> Result<()> {
        despite_old_errors(&self.context, || self.uses.drain(CudaEvent::synchronize))
            .map_err(|error| failed("cuEventSynchronize", error))
    }

    fn readable(&self) -> Result<&Buffer<T>> {
        self.uses.finish_writes().map(|()| &*self.buffer).map_err(|error| failed("cuEventSynchronize", error))
    }

    /// As [`Buffer::write`].
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        self.finish()?;
        self.buffer.write(start, values)
    }

    /// As [`Buffer::read`].
    pub fn read(&self, start: usize, values: &mut [T]) -> Result<()> {
        self.readable()?.read(start, values)
    }

    /// As [`Buffer::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.readable()?.to_vec()
    }

    /// Lends the values, once every copy is done.
    ///
    /// # Safety
    /// The slice is given to no copy, since that would go on after the borrow has ended. Pass the buffer itself.
    pub unsafe fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.finish()?;
        // SAFETY: the values are initialised host memory, borrowed exclusively, with no copy pending.
        Ok(unsafe { self.values().as_mut() })
    }

    fn values(&self) -> NonNull<[T]> {
        NonNull::slice_from_raw_parts(self.buffer.as_ptr(), self.buffer.len())
    }

    fn begin<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> SyncOnDrop<'a> {
        stream.context().record_err(self.uses.order_before(stream, writes));
        self.uses.end(&self.context, stream, writes)
    }
}

impl<T: Pod> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.buffer.len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        // SAFETY: the caller uses the slice only for work on the stream.
        (unsafe { self.values().as_ref() }, self.begin(stream, false))
    }

    unsafe fn stream_synced_mut_slice<'a>(&'a mut self, stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
        // SAFETY: as above, and the buffer is borrowed exclusively.
        (unsafe { self.values().as_mut() }, self.begin(stream, true))
    }
}

impl<T: Pod> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        match self.finish() {
            // SAFETY: it is not used again.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.buffer) },
            Err(error) => log::error!("a pinned buffer stays live, as a copy may still use it: {error}"),
        }
    }
}

impl<T: Pod> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.fmt(f)
    }
}
