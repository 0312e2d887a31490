//! A typed buffer in shared virtual memory.

use super::block::{Block, Queue, streams_of};
use crate::{Buffer, Mapped, Pool, Result};
use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;
use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

/// Freed memory that the host lets pile up before it waits, if the pool has less than this live.
const LEAST_BACKLOG: usize = 8 << 20;
/// The queues may be waiting for the host, so the host does not wait for ever.
const PATIENCE: Duration = Duration::from_millis(100);

/// The host can write only to memory with no work pending. So one that is far ahead of its queues waits for them, and
/// does not make the pool grow with every step.
fn keep_pace(pool: &dyn Pool) {
    // The backlog at which this thread last waited in vain, until it has shrunk.
    thread_local!(static STUCK_AT: Cell<usize> = const { Cell::new(usize::MAX) });
    let backlog = || Some(pool.stats()).filter(|stats| stats.pending_bytes > stats.live_bytes.max(LEAST_BACKLOG));
    let (began, stuck_at) = (Instant::now(), STUCK_AT.replace(usize::MAX));
    while let Some(stats) = backlog() {
        if stats.pending_bytes >= stuck_at || began.elapsed() > PATIENCE {
            return STUCK_AT.set(stats.pending_bytes);
        }
        thread::sleep(Duration::from_micros(20));
    }
}

/// Shared virtual memory for `len` values of `T`. It is safe to drop while queues are using it.
///
/// Each pointer that it gives is for work that is put on that queue before the buffer's next use. Reads do not count as
/// the next use of each other.
pub struct SvmBuffer<T: Pod> {
    block: Mutex<Block<T>>,
    len: usize,
}

impl<T: Pod> SvmBuffer<T> {
    /// Allocates `len` zeros. Whoever uses them first writes them, so this waits for nothing.
    pub fn zeroed(pool: &Arc<dyn Pool>, len: usize) -> Result<Self> {
        Ok(Self { block: Block::blank(pool, len)?.into(), len })
    }

    /// Allocates a copy of `values`. If queues still use more freed memory than is live, it first gives them up to 100 ms.
    pub fn from_slice(pool: &Arc<dyn Pool>, values: &[T]) -> Result<Self> {
        streams_of(&**pool).map(|_| keep_pace(&**pool))?;
        Ok(Self { block: Block::written(Buffer::from_slice(pool, values)?).into(), len: values.len() })
    }

    /// Allocates in the order of `queue`, and writes nothing.
    ///
    /// # Safety
    /// No value is read or mapped before it is written.
    pub unsafe fn uninit(pool: &Arc<dyn Pool>, queue: &Arc<CommandQueue>, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { block: unsafe { Block::uninit(pool, queue, len) }?.into(), len })
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn shared(&self) -> MutexGuard<'_, Block<T>> {
        umpool_providers::lock(&self.block)
    }

    pub(super) fn block(&mut self) -> &mut Block<T> {
        self.block.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn read_on(&self, queue: &Queue) -> Result<std::ptr::NonNull<T>> {
        self.shared().read_on(queue)
    }

    /// The pointer for `set_arg_svm`, for work on `queue` that may write. It comes after every earlier use.
    pub fn on(&mut self, queue: &Arc<CommandQueue>) -> Result<*mut T> {
        Ok(self.block().write_on(queue)?.as_ptr())
    }

    /// The same for work that only reads. It comes after the last write, and overlaps with reads on other queues.
    pub fn on_read(&self, queue: &Arc<CommandQueue>) -> Result<*const T> {
        Ok(self.read_on(queue)?.as_ptr())
    }

    /// Waits for its queues, and lends the values to the host until the guard is dropped.
    pub fn map(&mut self) -> Result<Mapped<'_, T>> {
        self.block().map()
    }

    /// Waits for its queues, and copies `values` in, from index `start` on.
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        self.block().for_host()?.write(start, values)
    }

    /// Changes the number of values, in the order of `queue`. New ones are zeros. After an error it is as it was.
    pub fn resize(&mut self, queue: &Arc<CommandQueue>, len: usize) -> Result<()> {
        if len != self.len {
            let (kept, from) = (len.min(self.len), self.block().write_on(queue)?.cast());
            // SAFETY: the copy and the fill together write every value, and both blocks have those that are kept.
            let mut new = unsafe {
                let mut new = Block::uninit(self.block().pool(), queue, len)?;
                new.copy_in(0, from, kept, queue).map(|()| new)?
            };
            new.zero_from(kept, queue)?;
            *self = Self { block: new.into(), len };
        }
        Ok(())
    }
}

impl<T: Pod> fmt::Debug for SvmBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values from a {:?}", self.len, self.shared().pool())
    }
}
