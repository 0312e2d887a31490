//! A block of SVM, and the order among the queues that use it.
//!
//! A use covers the work that is put on its queue before the block's next use. So a queue's event is recorded only then.

use crate::{Buffer, Error, ErrorKind, Event, Mapped, MemoryKind, Pool, Result, Stream, Streams};
use bytemuck::Pod;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::error_codes::{ClError, error_text};
use std::{mem::ManuallyDrop, ptr::NonNull, sync::Arc};

pub(super) type Queue = Arc<CommandQueue>;

pub(super) struct Block<T: Pod> {
    buffer: ManuallyDrop<Buffer<T>>,
    /// Its zeros are not written yet. Nobody knows its address, so it can still trade its memory.
    is_blank: bool,
    /// The queues that have used it since the last write, which was on the first or else by the host.
    users: Vec<Queue>,
    write: Write,
}

enum Write {
    Done,
    /// The first user may still be queueing it.
    Open,
    Until(Box<dyn Event>),
}

pub(super) fn stream(queue: &CommandQueue) -> Stream {
    Stream::from_raw(queue.get())
}

fn failed(call: &'static str) -> impl Fn(ClError) -> Error {
    move |error| Error::native(ErrorKind::Native, call, error.0, error_text(error.0))
}

pub(super) fn streams_of(pool: &dyn Pool) -> Result<&dyn Streams> {
    let is_svm = matches!(pool.provider().info().memory, MemoryKind::Coarse | MemoryKind::Fine);
    pool.provider()
        .streams()
        .filter(|_| is_svm)
        .ok_or_else(|| Error::argument("the pool must have OpenCL shared virtual memory"))
}

fn check(pool: &dyn Pool, queue: &CommandQueue) -> Result<()> {
    if queue.context().map_err(failed("clGetCommandQueueInfo"))?.addr() != pool.provider().info().context {
        return Err(Error::argument("the queue and the pool belong to different contexts"));
    }
    Ok(())
}

/// On a queue that is out of order, only a barrier keeps later commands behind earlier ones.
fn fence(pool: &dyn Pool, queue: &CommandQueue) -> Result<()> {
    if queue.properties().map_err(failed("clGetCommandQueueInfo"))? & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0 {
        return Ok(());
    }
    // SAFETY: the queue is alive, and of the pool's context.
    unsafe { streams_of(pool)?.record(stream(queue))?.order_before(stream(queue)) }
}

fn size_of_values<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>()).ok_or_else(Error::too_large)
}

impl<T: Pod> Block<T> {
    pub(super) fn written(buffer: Buffer<T>) -> Self {
        Self { buffer: ManuallyDrop::new(buffer), is_blank: false, users: Vec::new(), write: Write::Done }
    }

    /// Zeros, which its first use writes.
    pub(super) fn blank(pool: &Arc<dyn Pool>, len: usize) -> Result<Self> {
        streams_of(&**pool)?;
        let block = pool.alloc(size_of_values::<T>(len)?, align_of::<T>())?;
        // SAFETY: the block is new, and `is_blank` has it written before any read.
        let mut new = Self::written(unsafe { Buffer::own(pool, block, len) });
        new.is_blank = true;
        Ok(new)
    }

    /// # Safety
    /// No value is read before it is written.
    pub(super) unsafe fn uninit(pool: &Arc<dyn Pool>, queue: &Queue, len: usize) -> Result<Self> {
        streams_of(&**pool).and_then(|_| check(&**pool, queue))?;
        let (size, align) = (size_of_values::<T>(len)?, align_of::<T>());
        // SAFETY: the queue is alive, and the host will wait for it, as it counts as the writer.
        let mut new = unsafe {
            let block = pool
                .reuse(size, align, stream(queue))?
                .map_or_else(|| pool.alloc_async(size, align, stream(queue)), Ok)?;
            Self::written(Buffer::own(pool, block, len))
        };
        (new.users, new.write) = (vec![queue.clone()], Write::Open);
        Ok(new)
    }

    pub(super) fn pool(&self) -> &Arc<dyn Pool> {
        self.buffer.pool()
    }

    /// Sets the values from `start` on to zero, in the order of the queue.
    pub(super) fn zero_from(&mut self, start: usize, queue: &Queue) -> Result<()> {
        let (at, count) = (at(self.write_on(queue)?, start), self.buffer.len() - start);
        // SAFETY: the bytes are the block's, and the queue comes after every other use.
        unsafe { self.pool().provider().fill_on(at, 0, count * size_of::<T>(), stream(queue)) }?;
        fence(&**self.pool(), queue)
    }

    /// For a first use on a queue. Memory that this queue has freed is of no use to anyone else yet, so it is preferred.
    fn fill_blank(&mut self, queue: &Queue) -> Result<()> {
        let (pool, len) = (self.pool().clone(), self.buffer.len());
        // SAFETY: the queue is alive. It becomes the writer at once, and writes zeros before any read.
        let traded = unsafe {
            pool.reuse(len * size_of::<T>(), align_of::<T>(), stream(queue))?
                .map(|block| Buffer::own(&pool, block, len))
        };
        traded.into_iter().for_each(|traded| *self.buffer = traded);
        (self.is_blank, self.users, self.write) = (false, vec![queue.clone()], Write::Open);
        self.zero_from(0, queue).inspect_err(|_| self.is_blank = true)
    }

    /// Says whether the queue is new among the users.
    fn admit(&mut self, queue: &Queue) -> Result<bool> {
        self.buffer.unmap()?;
        let is_new = |users: &[Queue]| users.iter().all(|user| user.get() != queue.get());
        is_new(&self.users).then(|| check(&**self.pool(), queue)).transpose()?;
        if self.is_blank {
            self.finish()?;
            self.fill_blank(queue)?;
        }
        Ok(is_new(&self.users))
    }

    /// Puts the queue behind every earlier use.
    pub(super) fn write_on(&mut self, queue: &Queue) -> Result<NonNull<T>> {
        self.admit(queue)?;
        let streams = streams_of(&**self.buffer.pool())?;
        for other in self.users.iter().filter(|user| user.get() != queue.get()) {
            // SAFETY: both queues are alive, and belong to the provider's context.
            unsafe { streams.record(stream(other))?.order_before(stream(queue)) }?;
        }
        self.users.clear();
        self.users.push(queue.clone());
        self.write = Write::Open;
        Ok(self.buffer.as_ptr())
    }

    /// Puts the queue behind the last write.
    pub(super) fn read_on(&mut self, queue: &Queue) -> Result<NonNull<T>> {
        let is_new = self.admit(queue)?;
        // SAFETY: the queues are alive, and belong to the provider's context.
        unsafe {
            if let (Write::Open, Some(writer)) = (&self.write, self.users.first()) {
                self.write = Write::Until(streams_of(&**self.pool())?.record(stream(writer))?);
            }
            if let (Write::Until(event), true) = (&self.write, is_new) {
                event.order_before(stream(queue))?;
            }
        }
        self.users.extend(is_new.then(|| queue.clone()));
        Ok(self.buffer.as_ptr())
    }

    /// Queues a copy of `count` values, from an address that the queue may read.
    ///
    /// # Safety
    /// Both sides have that many, and do not overlap.
    pub(super) unsafe fn copy_in(
        &mut self,
        start: usize,
        from: NonNull<u8>,
        count: usize,
        queue: &Queue,
    ) -> Result<()> {
        let to = at(self.write_on(queue)?, start);
        fence(&**self.pool(), queue)?;
        // SAFETY: the caller's promise, and the queue comes after every other use of this side.
        unsafe { self.pool().provider().copy_on(to, from, count * size_of::<T>(), stream(queue)) }?;
        fence(&**self.pool(), queue)
    }

    fn finish(&mut self) -> Result<()> {
        self.users.iter().try_for_each(|queue| queue.finish()).map_err(failed("clFinish"))?;
        (self.users, self.write) = (Vec::new(), Write::Done);
        Ok(())
    }

    /// Waits for every queue that has used it.
    pub(super) fn for_host(&mut self) -> Result<&mut Buffer<T>> {
        self.finish()?;
        if self.is_blank {
            // SAFETY: the bytes are the block's, and nothing else uses them.
            unsafe { self.pool().provider().fill(self.buffer.as_ptr().cast(), 0, self.buffer.len() * size_of::<T>()) }?;
            self.is_blank = false;
        }
        Ok(&mut self.buffer)
    }

    pub(super) fn map(&mut self) -> Result<Mapped<'_, T>> {
        self.for_host()?.map()
    }
}

/// The address of one value.
pub(super) fn at<T>(first: NonNull<T>, index: usize) -> NonNull<u8> {
    first.cast().map_addr(|address| address.saturating_add(index * size_of::<T>()))
}

impl<T: Pod> Drop for Block<T> {
    fn drop(&mut self) {
        let (pool, block) = (self.buffer.pool(), self.buffer.as_ptr().cast());
        // SAFETY: the block is live, and the queues are alive.
        let noted = self.users.iter().skip(1).try_for_each(|other| unsafe { pool.record_use(block, stream(other)) });
        if let Err(error) = noted.or_else(|_| self.finish()) {
            return log::error!("a buffer stays live, as a queue may still use it: {error}");
        }
        self.buffer.last_stream = self.users.first().map(|queue| stream(queue));
        // SAFETY: it is not used again, and the queue is still alive.
        unsafe { ManuallyDrop::drop(&mut self.buffer) };
    }
}
