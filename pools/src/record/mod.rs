//! Recording a pool's allocations in the layout of RMM's log.
//!
//! The pool may be the process's heap, and may be full. So a trace that is running takes nothing from the heap.

mod clock;
mod entry;
mod journal;
mod label;
mod notes;
mod queue;
mod sampler;
mod sheet;
mod texts;

use crate::budget::Allowance;
use crate::inside::Inside;
use crate::pool::forward;
use crate::sync::Lock;
use crate::{Block, Client, OutOfMemoryHandler, Pool, Scope, Stats};
use entry::Action;
pub use label::Label;
use notes::Shortage;
use queue::Queue;
pub use sampler::FOREIGN_STACK;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use umpool_providers::{Error, ErrorKind, Keep, Provider, Result, Stream};

/// The events that `--explain` keeps: a few steps of a large model.
const EXPLAINED_EVENTS: u32 = 500_000;

/// Puts a trace on a pool, for `umpool replay`, `report` and `tune`, or for RMM's tools.
///
/// The file is written every 10 ms, so a crash loses no more than that. If it cannot be written, as on a full disk, or
/// the system has no memory for it, the trace stops with a warning and the pool goes on. A forked child records nothing.
///
/// ```
/// # use umpool_pools::{PoolKind, PoolParams, Recorder};
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// # let path = std::env::temp_dir().join(format!("umpool-example-{}.csv", std::process::id()));
/// let pool = PoolParams::new(PoolKind::Stream).build(ProviderParams::new(ProviderKind::Sim).build()?)?;
/// let pool = Recorder::new(&path).record(pool)?;
/// pool.alloc(4096, 0)?;
/// drop(pool);
/// assert!(std::fs::read_to_string(&path)?.contains(",allocate,"));
/// # std::fs::remove_file(path)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Recorder {
    path: PathBuf,
    flight_recorder: u32,
    call_sites: bool,
}

impl Recorder {
    /// Records to this file, replacing what it holds. `{pid}` and `{device}` in the path stand for those numbers.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), flight_recorder: 0, call_sites: false }
    }

    /// The flight recorder that `--explain` has asked for, if it has. `owner` tells those of one process apart.
    #[doc(hidden)]
    pub fn for_explaining(owner: &str) -> Option<Self> {
        let folder = PathBuf::from(std::env::var_os("UMPOOL_EXPLAIN").filter(|folder| !folder.is_empty())?);
        let recorder = Self::new(folder.join(format!("{{pid}}-{owner}.csv")));
        Some(recorder.flight_recorder(EXPLAINED_EVENTS).call_sites(true))
    }

    /// Keeps the stacks of allocations too, in a second file whose name adds `.notes`. They are sampled by bytes, as
    /// sparsely as it takes to spend under 2% of the time on them. Off by default.
    #[must_use]
    pub fn call_sites(self, are_kept: bool) -> Self {
        Self { call_sites: are_kept, ..self }
    }

    /// Keeps only this many of the latest events, in memory, and writes them with the live blocks each time the pool
    /// runs out. 0, the default, writes every event.
    #[must_use]
    pub fn flight_recorder(self, events: u32) -> Self {
        Self { flight_recorder: events, ..self }
    }

    /// The same pool, with calls through the result recorded.
    pub fn record(&self, pool: Arc<dyn Pool>) -> Result<Arc<dyn Pool>> {
        Ok(self.start(pool.provider().info().device.unwrap_or(0))?.record(pool))
    }

    #[doc(hidden)]
    pub fn start(&self, device: u32) -> Result<Arc<Recording>> {
        let device = device.to_string();
        let fill = |text: &str| text.replace("{pid}", &std::process::id().to_string()).replace("{device}", &device);
        let path = self.path.to_str().map_or_else(|| self.path.clone(), |text| fill(text).into());
        let queue = Queue::start(journal::Journal::open(path, self.flight_recorder as usize)?, self.call_sites)?;
        Ok(Arc::new(Recording { queue, allowances: Lock::new(Vec::new()) }))
    }
}

/// An open trace, which several pools can write to.
#[doc(hidden)]
pub struct Recording {
    queue: Arc<Queue>,
    /// Its pools'. That of a pool covers those that were built beside it.
    allowances: Lock<Vec<Weak<Allowance>>>,
}

impl Recording {
    pub fn record(self: &Arc<Self>, pool: Arc<dyn Pool>) -> Arc<dyn Pool> {
        let recorded = self.record_privately(pool);
        crate::register(&recorded);
        recorded
    }

    /// The same, for a pool that `lookup` does not know.
    pub fn record_privately(self: &Arc<Self>, pool: Arc<dyn Pool>) -> Arc<dyn Pool> {
        self.queue.describe(pool.provider().info());
        let mut allowances = self.allowances.lock();
        allowances.retain(|known| known.strong_count() > 0);
        allowances.extend(pool.inside().map(|inside| Arc::downgrade(&inside.allowance())));
        Arc::new(Recorded { recording: self.clone(), queue: self.queue.clone(), pool })
    }

    /// Notes a request that `pool` has refused, or that was refused on its behalf under a further limit.
    pub fn note_failure(&self, pool: &dyn Pool, size: usize, stream: Stream, further_limit: Option<usize>) {
        self.queue.fail(size, stream, || {
            let (held_bytes, limit) = match pool.inside().map(Inside::allowance) {
                Some(own) => {
                    let all = self.allowances.lock().iter().filter_map(Weak::upgrade).map(|one| one.spent()).max();
                    let held = all.unwrap_or(0);
                    (held, (own.limit() != usize::MAX).then(|| held.saturating_add(own.room())))
                }
                None => (pool.stats().held_bytes, pool.stats().limit_bytes),
            };
            let free_bytes = pool.provider().pages().and_then(|pages| pages.available());
            Shortage { held_bytes, limit_bytes: limit.into_iter().chain(further_limit).min(), free_bytes }
        });
    }

    pub fn stop(&self) {
        self.queue.stop();
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.stop();
    }
}

/// An allocation is noted after it is made and a free before, so no address is ever live twice in the trace.
struct Recorded {
    recording: Arc<Recording>,
    pool: Arc<dyn Pool>,
    queue: Arc<Queue>,
}

impl Recorded {
    fn allocated(&self, result: Result<NonNull<u8>>, size: usize, stream: Stream) -> Result<NonNull<u8>> {
        match &result {
            Ok(block) => self.queue.push(Action::Allocate, block.addr().get(), size, stream),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.recording.note_failure(&*self.pool, size, stream, None);
            }
            Err(_) => {}
        }
        result
    }

    /// No stream means the one that the block was allocated on.
    fn freeing(&self, ptr: NonNull<u8>, stream: Option<Stream>, free: impl FnOnce() -> Result<()>) -> Result<()> {
        let (action, stream) = stream.map_or((Action::FreeOwned, Stream::DEFAULT), |stream| (Action::Free, stream));
        self.queue.push(action, ptr.addr().get(), 0, stream);
        let still_live = |_: &Error| drop(self.pool.usable_size(ptr).map(|size| self.allocated(Ok(ptr), size, stream)));
        free().inspect_err(still_live)
    }

    fn resizing(
        &self,
        ptr: NonNull<u8>,
        size: usize,
        stream: Stream,
        resize: impl FnOnce() -> Result<NonNull<u8>>,
    ) -> Result<NonNull<u8>> {
        let mut resized = Ok(ptr);
        let _ = self.freeing(ptr, Some(stream), || {
            resized = resize();
            resized.clone().map(drop)
        });
        self.allocated(resized, size, stream)
    }
}

// SAFETY: every block is the inner pool's.
unsafe impl Pool for Recorded {
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.allocated(self.pool.alloc(size, align), size, Stream::DEFAULT)
    }

    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.freeing(ptr, Some(Stream::DEFAULT), || unsafe { self.pool.free(ptr) })
    }

    unsafe fn alloc_async(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.allocated(unsafe { self.pool.alloc_async(size, align, stream) }, size, stream)
    }

    unsafe fn free_async(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.freeing(ptr, Some(stream), || unsafe { self.pool.free_async(ptr, stream) })
    }

    unsafe fn alloc_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.allocated(unsafe { self.pool.alloc_owned(size, align, stream, client) }, size, stream)
    }

    unsafe fn take_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Option<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.allocated(Ok(unsafe { self.pool.take_owned(size, align, stream, client) }?), size, stream).ok()
    }

    unsafe fn free_owned(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.freeing(ptr, None, || unsafe { self.pool.free_owned(ptr) })
    }

    unsafe fn disown(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise is the same. The address stays the caller's, so the note may come second.
        unsafe { self.pool.disown(ptr) }.and_then(|()| self.freeing(ptr, None, || Ok(())))
    }

    unsafe fn reuse(&self, size: usize, align: usize, stream: Stream) -> Result<Option<NonNull<u8>>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.pool.reuse(size, align, stream) }?
            .map(|block| self.allocated(Ok(block), size, stream))
            .transpose()
    }

    fn alloc_zeroed(&self, count: usize, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.allocated(self.pool.alloc_zeroed(count, size, align), count.saturating_mul(size), Stream::DEFAULT)
    }

    unsafe fn realloc(&self, ptr: NonNull<u8>, size: usize, align: usize) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.resizing(ptr, size, Stream::DEFAULT, || unsafe { self.pool.realloc(ptr, size, align) })
    }

    unsafe fn realloc_async(&self, ptr: NonNull<u8>, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise is the same.
        self.resizing(ptr, size, stream, || unsafe { self.pool.realloc_async(ptr, size, align, stream) })
    }

    fn alloc_reserved(&self, size: usize, max_size: usize) -> Result<NonNull<u8>> {
        self.allocated(self.pool.alloc_reserved(size, max_size), size, Stream::DEFAULT)
    }

    unsafe fn resize_reserved(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        self.resizing(ptr, size, Stream::DEFAULT, || unsafe { self.pool.resize_reserved(ptr, size) }.map(|()| ptr))
            .map(drop)
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        self.pool.block_at(address)
    }

    fn stats(&self) -> Stats {
        self.pool.stats()
    }

    fn live_blocks(&self) -> Vec<Block> {
        self.pool.live_blocks()
    }

    fn usable_size(&self, ptr: NonNull<u8>) -> Result<usize> {
        self.pool.usable_size(ptr)
    }

    fn trim(&self, keep_bytes: usize) -> Result<()> {
        self.queue.trim();
        self.pool.trim(keep_bytes)
    }

    forward!(pool);
}
