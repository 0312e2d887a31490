//! Pooled SVM for the kernels of opencl3 0.12.

use crate::{Buffer, Context, DriverContext, Error, ErrorKind, Mapped, MemoryKind, Pool, ProviderKind, Result, Stream};
use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;
use opencl3::error_codes::{ClError, error_text};
use std::sync::Arc;

/// Ready pools in the caller's context, which they keep alive. Each call makes new pools, so keep the result.
pub fn context(context: &Arc<opencl3::context::Context>) -> Result<Context> {
    // SAFETY: the handle is valid while its owner lives.
    unsafe { DriverContext::from_raw(ProviderKind::OpenCl, context.get(), Some(context.clone())) }
        .map(Context::from_driver)
}

fn failed(call: &'static str) -> impl Fn(ClError) -> Error {
    move |error| Error::native(ErrorKind::Native, call, error.0, error_text(error.0))
}

/// Shared virtual memory for `len` values of `T`, which remembers the queue that last used it.
///
/// A use on another queue, a map, and the reuse of its memory after a drop all come after that queue's work.
///
/// ```no_run
/// # use umpool::opencl3_0_12::{SvmBuffer, context};
/// # fn run(cl: std::sync::Arc<opencl3::context::Context>) -> umpool::Result<()> {
/// let mut buffer = SvmBuffer::from_slice(&context(&cl)?.device_pool(0)?, &[1u32, 2, 3])?;
/// buffer.map()?[0] = 7;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct SvmBuffer<T: Pod> {
    /// Dropped first, while the queue is alive.
    buffer: Buffer<T>,
    queue: Option<Arc<CommandQueue>>,
}

impl<T: Pod> SvmBuffer<T> {
    /// Allocates `len` zeros.
    pub fn zeroed(pool: &Arc<dyn Pool>, len: usize) -> Result<Self> {
        Self::new(Buffer::zeroed(pool, len)?)
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(pool: &Arc<dyn Pool>, values: &[T]) -> Result<Self> {
        Self::new(Buffer::from_slice(pool, values)?)
    }

    fn new(buffer: Buffer<T>) -> Result<Self> {
        match buffer.pool().provider().info().memory {
            MemoryKind::Coarse | MemoryKind::Fine => Ok(Self { buffer, queue: None }),
            _ => Err(Error::argument("the pool must have OpenCL shared virtual memory")),
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The pointer for `set_arg_svm`, for work that is put on `queue` before the buffer's next use.
    pub fn on(&mut self, queue: &Arc<CommandQueue>) -> Result<*mut T> {
        self.buffer.unmap()?;
        if self.queue.as_ref().is_none_or(|last| last.get() != queue.get()) {
            if queue.context().map_err(failed("clGetCommandQueueInfo"))?.addr()
                != self.buffer.pool().provider().info().context
            {
                return Err(Error::argument("the queue and the pool belong to different contexts"));
            }
            let (provider, stream) = (self.buffer.pool().provider(), Stream::from_raw(queue.get()));
            if let (Some(last), Some(streams)) = (self.buffer.last_stream, provider.streams()) {
                // SAFETY: both queues are alive, and belong to the provider's context.
                unsafe { streams.record(last)?.order_before(stream) }?;
            }
            (self.buffer.last_stream, self.queue) = (Some(stream), Some(queue.clone()));
        }
        Ok(self.buffer.as_ptr().as_ptr())
    }

    /// Waits for the last queue, and lends the values to the host until the guard is dropped.
    pub fn map(&mut self) -> Result<Mapped<'_, T>> {
        self.queue.iter().try_for_each(|queue| queue.finish()).map_err(failed("clFinish"))?;
        (self.buffer.last_stream, self.queue) = (None, None);
        self.buffer.map()
    }
}
