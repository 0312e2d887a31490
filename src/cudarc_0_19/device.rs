//! A typed buffer in device or managed memory.

use super::uses::Uses;
use super::visits::Visits;
use super::{bound, despite_old_errors, failed, handle, kept};
use crate::buffer::{reserve, size_of_values};
use crate::inside::Inside;
use crate::{Error, MemoryKind, Pool, Result, Stream};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs, PushKernelArg};
use cudarc::driver::{DriverError, SyncOnDrop, ValidAsZeroBits, result, sys::CUdeviceptr, sys::CUresult};
use std::{fmt, ptr::NonNull, sync::Arc};

/// Device memory for `len` values of `T`, allocated and freed in the order of its home stream.
///
/// Uses on the home stream cost nothing extra. Dropping it never blocks the host.
pub struct DeviceBuffer<T> {
    ptr: NonNull<T>,
    len: usize,
    is_reserved: bool,
    /// Those on other streams than `home`.
    uses: Uses,
    visits: Visits,
    home: Arc<CudaStream>,
    pool: Arc<dyn Pool>,
}

// SAFETY: the host never touches the values, and all else is `Send` and `Sync`.
unsafe impl<T> Send for DeviceBuffer<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for DeviceBuffer<T> {}

impl<T: DeviceRepr> DeviceBuffer<T> {
    /// Allocates `len` zeros on `stream`.
    pub fn zeroed(pool: &Arc<dyn Pool>, stream: &Arc<CudaStream>, len: usize) -> Result<Self>
    where
        T: ValidAsZeroBits,
    {
        // SAFETY: the values are written before the buffer is given out.
        let mut buffer = unsafe { Self::uninit(pool, stream, len) }?;
        stream.memset_zeros(&mut buffer).map_err(|error| failed("cuMemsetD8Async", error))?;
        Ok(buffer)
    }

    /// Allocates a copy of `values` on `stream`.
    pub fn from_slice(pool: &Arc<dyn Pool>, stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        // SAFETY: the values are written before the buffer is given out.
        let mut buffer = unsafe { Self::uninit(pool, stream, values.len()) }?;
        stream.memcpy_htod(values, &mut buffer).map_err(|error| failed("cuMemcpyHtoDAsync", error))?;
        Ok(buffer)
    }

    /// An empty buffer with addresses for `max_len` values, which [`resize`](Self::resize) never moves.
    /// So a captured graph stays valid while it grows. It needs a `stream` pool with pages.
    pub fn reserved(pool: &Arc<dyn Pool>, stream: &Arc<CudaStream>, max_len: usize) -> Result<Self> {
        let mut buffer = Self::own(pool, stream, 0, || reserve::<T>(&**pool, max_len))?;
        buffer.is_reserved = true;
        Ok(buffer)
    }

    /// Changes the number of values, on the home stream. New ones are zeros. A large block of a `stream` pool is not
    /// copied, though its address may change. After an error it has the values that it had.
    ///
    /// The host waits only when a reserved buffer shrinks.
    pub fn resize(&mut self, len: usize) -> Result<()>
    where
        T: ValidAsZeroBits,
    {
        let (old, new, block) = (size_of_values::<T>(self.len)?, size_of_values::<T>(len)?, self.ptr.cast());
        self.pool.inside().map_or(Ok(()), Inside::require_awake)?;
        // SAFETY: the block is this buffer's. Growth in place leaves its work alone, and otherwise the home stream comes
        // after every use.
        unsafe {
            if self.is_reserved && new >= old {
                self.pool.resize_reserved(block, new)?;
            } else if new != old {
                self.gather_uses()?;
                self.ptr = self.pool.realloc_async(block, new, align_of::<T>(), bound(&self.home)?)?.cast();
            }
        }
        let zero = || {
            self.home.context().bind_to_thread()?;
            // SAFETY: the range lies in the block, and nothing else has used it since the pool gave it.
            unsafe {
                result::memset_d8_async(
                    (self.ptr.addr().get() + old) as CUdeviceptr,
                    0,
                    new - old,
                    self.home.cu_stream(),
                )
            }
        };
        if new > old {
            despite_old_errors(self.home.context(), zero).map_err(|error| failed("cuMemsetD8Async", error))?;
        }
        self.len = len;
        Ok(())
    }

    /// Allocates on `stream` and writes nothing.
    ///
    /// # Safety
    /// No value is read before it is written.
    pub unsafe fn uninit(pool: &Arc<dyn Pool>, stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        // SAFETY: the stream is alive, and `own` has seen that it belongs to the pool's context.
        Self::own(pool, stream, len, || unsafe {
            pool.alloc_async(size_of_values::<T>(len)?, align_of::<T>(), bound(stream)?)
        })
    }

    fn own(
        pool: &Arc<dyn Pool>,
        stream: &Arc<CudaStream>,
        len: usize,
        alloc: impl FnOnce() -> Result<NonNull<u8>>,
    ) -> Result<Self> {
        let info = pool.provider().info();
        if !matches!(info.memory, MemoryKind::Device | MemoryKind::Managed)
            || info.context != stream.context().cu_ctx().addr()
        {
            return Err(Error::argument("the pool must have device or managed memory of the stream's context"));
        } else if handle(stream) == Stream::PER_THREAD {
            return Err(Error::argument("the per-thread stream cannot be a buffer's home: it differs on each thread"));
        }
        Ok(Self {
            ptr: alloc()?.cast(),
            len,
            is_reserved: false,
            uses: Uses::default(),
            visits: Visits::default(),
            home: stream.clone(),
            pool: pool.clone(),
        })
    }
}

impl<T> DeviceBuffer<T> {
    /// An argument for a kernel on `stream` that only reads the buffer.
    pub fn on<'a>(&'a self, stream: &'a CudaStream) -> KernelArg<'a> {
        let (ptr, _end) = self.begin(stream, false);
        KernelArg { ptr, _end }
    }

    /// An argument for a kernel on `stream` that may write the buffer.
    pub fn on_mut<'a>(&'a mut self, stream: &'a CudaStream) -> KernelArg<'a> {
        let (ptr, _end) = self.device_ptr_mut(stream);
        KernelArg { ptr, _end }
    }

    /// Puts the home stream after every use.
    fn gather_uses(&mut self) -> Result<()> {
        despite_old_errors(self.home.context(), || self.uses.drain(|event| self.home.wait(event)))
            .map_err(|error| failed("cuStreamWaitEvent", error))?;
        self.visits.order_before(&self.home, &**self.pool.provider())
    }

    /// Gives the stream's device access to the buffer, or logs why it can have none.
    fn admit(&self, stream: &CudaStream) -> Result<(), DriverError> {
        let device = stream.context().ordinal();
        if device == self.home.context().ordinal() {
            return Ok(());
        }
        self.pool.provider().allow_peer(device as u32).map_err(kept(CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED))
    }

    /// Errors are kept in the stream's context, as cudarc keeps its own.
    fn begin<'a>(&'a self, stream: &'a CudaStream, writes: bool) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let is_home = handle(stream) == handle(&self.home) && stream.context().cu_ctx() == self.home.context().cu_ctx();
        let joined = if is_home { Ok(()) } else { self.admit(stream).and_then(|()| stream.join(&self.home)) };
        stream.context().record_err(joined.and_then(|()| self.uses.order_before(stream, writes)));
        let end = if is_home { SyncOnDrop::Record(None) } else { self.uses.end(self.home.context(), stream, writes) };
        (self.ptr.addr().get() as CUdeviceptr, end)
    }
}

impl<T> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.home
    }
}

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if Arc::ptr_eq(stream.context(), self.home.context()) {
            stream.context().record_err(self.visits.note_read(self.home.context(), &**self.pool.provider()));
        }
        self.begin(stream, false)
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let visited = self.visits.order_before(&self.home, &**self.pool.provider());
        stream.context().record_err(visited.map_err(kept(CUresult::CUDA_ERROR_ILLEGAL_STATE)));
        stream.context().record_err(self.uses.drain(|event| self.home.wait(event)));
        self.visits.note_write(stream);
        let (ptr, end) = self.begin(stream, true);
        let Some(detour) = self.visits.detour() else { return (ptr, end) };
        stream.context().record_err(stream.synchronize());
        (ptr, SyncOnDrop::sync_stream(detour))
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        // SAFETY: the block is this buffer's, and the home stream now comes after every use of it.
        let freed =
            self.gather_uses().and_then(|()| unsafe { self.pool.free_async(self.ptr.cast(), bound(&self.home)?) });
        if let Err(error) = freed {
            log::error!("a device buffer could not be freed: {error}");
        }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values at {:p} from a {:?}", self.len, self.ptr, self.pool)
    }
}

/// A buffer as a kernel's argument: `builder.arg(&argument)`. Launch on the stream that it was made for, then drop it.
#[derive(Debug)]
pub struct KernelArg<'a> {
    ptr: CUdeviceptr,
    _end: SyncOnDrop<'a>,
}

impl KernelArg<'_> {
    pub(super) fn moved_by(self, bytes: usize) -> Self {
        Self { ptr: self.ptr + bytes as CUdeviceptr, ..self }
    }
}

// SAFETY: the argument is a device pointer, which outlives the builder.
unsafe impl<'a, 'b: 'a> PushKernelArg<&'b KernelArg<'_>> for LaunchArgs<'a> {
    fn arg(&mut self, argument: &'b KernelArg<'_>) -> &mut Self {
        self.arg(&argument.ptr)
    }
}
