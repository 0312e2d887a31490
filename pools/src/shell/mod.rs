//! What every pool kind shares: checks, retries under pressure, held-back frees and statistics.

mod captures;
mod inside;
mod ledger;
mod owned;
mod parked;
mod pressure;
mod resize;
mod sleep;
mod streams;

use crate::inside::Inside;
use crate::pool::not_live;
use crate::source::persist;
use crate::strategy::{Request, Strategy};
use crate::sync::{Lock, platform::may_hold_a_lock};
use crate::{Block, Client, Contract, OutOfMemoryHandler, Pool, Scope, Stats};
use ledger::Ledger;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use umpool_providers::{Bytes, Error, ErrorKind, Keep, Provider, Result, Stream};

/// A strategy, made into a pool.
#[repr(C)]
pub struct Shell<S: Strategy> {
    strategy: ManuallyDrop<S>,
    /// Whether the ledger has entries, so that most calls need not lock it.
    has_marks: AtomicBool,
    contract: Contract,
    failures: AtomicU64,
    has_overflowed: AtomicBool,
    /// Held to sleep, wake or move pages. It comes before the ledger.
    moving: Mutex<()>,
    /// Locked before any lock of the strategy.
    ledger: ManuallyDrop<Lock<Ledger>>,
    handlers: Lock<Option<Arc<[OutOfMemoryHandler]>>>,
}

#[inline(always)]
fn to_pointer(address: NonZeroUsize) -> NonNull<u8> {
    NonNull::with_exposed_provenance(address)
}

impl<S: Strategy> Shell<S> {
    pub(crate) fn new(strategy: S) -> Self {
        Self {
            contract: strategy.source().contract,
            strategy: ManuallyDrop::new(strategy),
            has_marks: AtomicBool::new(false),
            failures: AtomicU64::new(0),
            has_overflowed: AtomicBool::new(false),
            moving: Mutex::new(()),
            ledger: ManuallyDrop::new(Lock::new(Ledger::default())),
            handlers: Lock::new(None),
        }
    }

    pub(crate) fn strategy(&self) -> &S {
        &self.strategy
    }

    /// The fast path of `alloc` alone, for bindings to inline.
    #[inline(always)]
    pub fn take(&self, size: usize, align: usize) -> Option<NonNull<u8>> {
        self.strategy.take(size, align).map(to_pointer)
    }

    /// The fast path of `free` alone.
    ///
    /// # Safety
    /// As for `free`.
    #[inline(always)]
    pub unsafe fn put(&self, ptr: *mut u8) -> bool {
        self.strategy.put(ptr.addr())
    }

    /// Whether a provider is calling back into the pool, from under one of its locks.
    #[inline]
    fn is_reentered(&self) -> bool {
        may_hold_a_lock()
            && (self.ledger.is_mine()
                || self.strategy.is_locked_by_caller()
                || self.strategy.source().epochs.is_locked_by_caller())
    }

    #[inline]
    fn check_caller(&self) -> Result<()> {
        if self.strategy.source().is_forked() {
            Err(Error::new(ErrorKind::Forked, "this pool's memory does not survive fork; open a new pool"))
        } else if self.is_reentered() {
            Err(Error::unsupported("a provider cannot call the pool that is calling it"))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn request(&self, size: usize, align: usize) -> Result<Request> {
        self.check_caller()?;
        self.strategy.source().require_awake()?;
        Request::new(size, align, self.strategy.source())
    }

    /// Runs `work` on the ledger, then frees each block that waits for nothing more.
    fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        self.check_caller()?;
        let mut ledger = self.ledger.lock();
        let result = work(&mut ledger);
        ledger.settle(&*self.strategy);
        self.has_marks.store(!ledger.is_empty(), Relaxed);
        result
    }

    #[inline]
    fn poll(&self) -> Result<()> {
        if self.has_marks.load(Relaxed) {
            self.with_ledger(|ledger| ledger.poll(self.strategy.source()))
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn alloc_slowly(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.insist(self.request(size, align)?, true, |request| self.strategy.alloc(request))
    }

    #[inline(never)]
    fn free_slowly(&self, address: usize) -> Result<()> {
        self.check_caller()?;
        match self.strategy.free(address) {
            Err(error) if error.kind() == ErrorKind::InvalidPointer => self.with_ledger(|ledger| {
                // Another thread may have lifted the mark since the first try.
                if ledger.knows(address) { ledger.free(address, self.streams()) } else { self.strategy.free(address) }
            }),
            other => other,
        }
    }

    fn is_freed(&self, block: &Block) -> bool {
        self.has_marks.load(Relaxed) && self.ledger.lock().is_freed(block.address)
    }
}

// SAFETY: strategies place blocks without overlap, and the ledger keeps a block from them while work may be pending.
unsafe impl<S: Strategy> Pool for Shell<S> {
    fn kind(&self) -> &'static str {
        S::KIND.name()
    }

    fn provider(&self) -> &Arc<dyn Provider> {
        &self.strategy.source().provider
    }

    #[inline]
    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        match self.take(size, align) {
            Some(block) => Ok(block),
            None => self.alloc_slowly(size, align),
        }
    }

    #[inline]
    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<()> {
        if self.strategy.put(ptr.addr().get()) { Ok(()) } else { self.free_slowly(ptr.addr().get()) }
    }

    #[inline]
    fn usable_size(&self, ptr: NonNull<u8>) -> Result<usize> {
        let address = ptr.addr().get();
        let quick = self.strategy.usable(address).filter(|_| !self.strategy.source().is_forked());
        let listed = || self.block_at(address).filter(|block| block.address == address).map(|block| block.size);
        quick.or_else(listed).ok_or_else(|| not_live(address))
    }

    fn alloc_zeroed(&self, count: usize, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.take_zeroed(count.checked_mul(size).ok_or_else(Error::too_large)?, align)
    }

    unsafe fn realloc(&self, ptr: NonNull<u8>, size: usize, align: usize) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.resize(ptr, size, align, None) }
    }

    unsafe fn realloc_async(&self, ptr: NonNull<u8>, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.resize_on(ptr, size, align, stream) }
    }

    fn alloc_reserved(&self, size: usize, max_size: usize) -> Result<NonNull<u8>> {
        let (paged, most) = (self.paged()?, self.request(max_size, 0)?.size);
        if size > most {
            return Err(Error::argument("the size is above the most that is to be reserved"));
        }
        self.insist(self.request(size, 0)?, true, |request| paged.alloc_reserved(request, most))
    }

    unsafe fn resize_reserved(&self, ptr: NonNull<u8>, size: usize) -> Result<()> {
        let (paged, address) = (self.paged()?, self.usable_size(ptr).map(|_| ptr.addr().get())?);
        if !paged.is_reserved(address) {
            return Err(Error::argument("the block is not a reserved one"));
        }
        self.insist(self.request(size, 0)?, true, |request| paged.resize_reserved(address, request).map(|()| address))
            .map(drop)
    }

    unsafe fn sleep(&self, keep_contents: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.fall_asleep(keep_contents) }
    }

    fn wake(&self) -> Result<()> {
        if self.strategy.source().is_asleep() { self.wake_up() } else { Ok(()) }
    }

    unsafe fn move_back(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.bring_back() }
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        self.check_caller().ok()?;
        self.strategy.block_at(address).filter(|block| !self.is_freed(block))
    }

    fn live_blocks(&self) -> Vec<Block> {
        let mut blocks = if self.is_reentered() { Vec::new() } else { self.strategy.blocks() };
        blocks.retain(|block| !self.is_freed(block));
        blocks.sort_unstable();
        blocks
    }

    fn stats(&self) -> Stats {
        // A failed query only leaves blocks counted as pending.
        let _ = self.poll();
        let source = self.strategy.source();
        let mut stats = Stats {
            held_bytes: source.held(),
            peak_held_bytes: source.peak(),
            limit_bytes: source.limit(),
            provider_calls: source.calls(),
            out_of_memory_errors: self.failures.load(Relaxed),
            ..Stats::default()
        };
        if !self.is_reentered() {
            let (usage, (pending_bytes, pending_blocks)) = (self.strategy.usage(), self.ledger.lock().pending());
            stats.live_bytes = usage.live_bytes.saturating_sub(pending_bytes);
            stats.live_blocks = usage.live_blocks.saturating_sub(pending_blocks);
            (stats.pending_bytes, stats.largest_free_bytes) = (pending_bytes, usage.largest_free_bytes);
            self.strategy.describe(&mut stats);
        }
        let shared =
            Some(source.allowance().outermost()).filter(|&outermost| !std::ptr::eq(outermost, &**source.allowance()));
        stats.details.extend(shared.map(|shared| ("budget_held_bytes", shared.spent() as u64)));
        stats
    }

    fn trim(&self, keep_bytes: usize) -> Result<()> {
        self.check_caller()?;
        let source = self.strategy.source();
        if source.held() + source.overflowed() > keep_bytes {
            self.wait_for_work().and_then(|_| self.strategy.release(keep_bytes))?;
        }
        let has_host_memory = keep_bytes == 0 || source.overflowed() > 0;
        self.strategy
            .paged()
            .filter(|_| has_host_memory)
            .map_or(Ok(()), |paged| paged.release_host_memory(keep_bytes == 0))
    }

    fn set_limit(&self, limit_bytes: Option<usize>) -> Result<()> {
        self.check_caller()?;
        self.strategy.source().set_limit(limit_bytes);
        self.trim(limit_bytes.unwrap_or(usize::MAX))
    }

    fn reset_peaks(&self) {
        self.strategy.source().reset_peak();
        if !self.is_reentered() {
            self.strategy.reset_peaks();
        }
    }

    fn on_out_of_memory(&self, handler: OutOfMemoryHandler) -> Result<()> {
        let mut handlers = self.handlers.lock();
        *handlers = Some(handlers.iter().flat_map(|old| old.iter().cloned()).chain([handler]).collect());
        Ok(())
    }

    #[inline]
    unsafe fn alloc_async(&self, size: usize, align: usize, stream: Stream) -> Result<NonNull<u8>> {
        if self.contract == Contract::OwnerStream {
            // SAFETY: the caller's promise.
            return unsafe { self.alloc_owned(size, align, stream, Client::CONFIGURED) };
        }
        let stream = self.resolve(stream)?;
        match self.strategy.take_on(size, align, stream) {
            Some(address) => Ok(to_pointer(address)),
            None => self.alloc_on(size, align, stream),
        }
    }

    #[inline]
    unsafe fn free_async(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        if self.contract == Contract::OwnerStream {
            // SAFETY: the caller promises what the pool's contract asks for.
            return unsafe { self.free_owned(ptr) };
        }
        let stream = self.resolve(stream)?;
        if self.strategy.put_on(ptr.addr().get(), stream) { Ok(()) } else { self.free_on(ptr, stream) }
    }

    #[inline]
    unsafe fn alloc_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Result<NonNull<u8>> {
        // SAFETY: the caller's promise.
        match unsafe { self.take_owned(size, align, stream, client) } {
            Some(block) => Ok(block),
            None => self.alloc_for(size, align, stream, client),
        }
    }

    #[inline]
    unsafe fn free_owned(&self, ptr: NonNull<u8>) -> Result<()> {
        if self.strategy.put_owned(ptr.addr().get()) { Ok(()) } else { self.free_to_owner(ptr) }
    }

    unsafe fn record_use(&self, ptr: NonNull<u8>, stream: Stream) -> Result<()> {
        let Some(streams) = self.streams() else { return self.usable_size(ptr).map(drop) };
        let stream = self.resolve(stream)?;
        self.with_ledger(|ledger| {
            ledger.enter(&*self.strategy, ptr.addr().get())?;
            ledger.record_use(ptr.addr().get(), stream, streams)
        })
    }

    unsafe fn attach(&self, stream: Stream, owner: Option<Keep>) -> Result<()> {
        self.attach_stream(self.resolve(stream)?, owner)
    }

    fn detach(&self, stream: Stream) -> Result<()> {
        self.detach_stream(self.resolve(stream)?)
    }

    unsafe fn begin_capture(&self, stream: Stream, scope: &Scope) -> Result<()> {
        self.announce(self.resolve(stream)?, scope)
    }

    fn end_capture(&self, stream: Stream) -> Result<()> {
        self.conclude(self.resolve(stream)?)
    }

    fn hold(&self, ptr: NonNull<u8>) -> Result<Keep> {
        let address = ptr.addr().get();
        self.with_ledger(|ledger| self.check_shareable(address).and_then(|()| ledger.token(&*self.strategy, address)))
    }

    fn set_lent(&self, ptr: NonNull<u8>, lent: bool) -> Result<()> {
        self.with_ledger(|ledger| {
            self.strategy
                .source()
                .require_awake()
                .and_then(|()| ledger.set_lent(&*self.strategy, ptr.addr().get(), lent))
        })
    }

    unsafe fn disown(&self, ptr: NonNull<u8>) -> Result<()> {
        self.check_caller().and_then(|()| self.strategy.disown(ptr.addr().get()))
    }

    #[inline(always)]
    unsafe fn take_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Option<NonNull<u8>> {
        self.strategy.take_owned(size, align, self.resolve(stream).ok()?, client).map(to_pointer)
    }

    unsafe fn reuse(&self, size: usize, align: usize, stream: Stream) -> Result<Option<NonNull<u8>>> {
        let (request, stream) = (self.request(size, align)?, self.resolve(stream)?);
        match self.strategy.ordered().and_then(|_| self.strategy.take_on(size, align, stream)) {
            Some(address) => Ok(Some(to_pointer(address))),
            None => self.retake(request, stream),
        }
    }

    fn inside(&self) -> Option<&dyn Inside> {
        Some(self)
    }
}

impl<S: Strategy> Shell<S> {
    fn report_leaks(&self) {
        let stats = self.stats();
        if stats.live_blocks > 0 && log::log_enabled!(log::Level::Warn) {
            let mut blocks = self.live_blocks();
            blocks.sort_by_key(|block| std::cmp::Reverse(block.size));
            let describe = |block: &Block| format!("{} at {:#x}", Bytes(block.size), block.address);
            let largest = blocks.iter().take(8).map(describe).collect::<Vec<_>>().join(", ");
            let (pool, count, bytes) = (self as &dyn Pool, stats.live_blocks, Bytes(stats.live_bytes));
            log::warn!("a {pool:?} was dropped with {count} live blocks, {bytes} in all; the largest: {largest}");
        }
    }
}

impl<S: Strategy> Drop for Shell<S> {
    fn drop(&mut self) {
        if self.strategy.source().is_forked() {
            self.strategy.abandon();
            return;
        }
        self.report_leaks();
        self.ledger.get_mut().captures.forget_announced();
        // The wait may end a graph's last launch, and so stamp its memory. No work can follow that any more.
        let (source, mut has_waited) = (self.strategy.source(), false);
        persist(|| self.wait_for_work().map(|is_cleared| has_waited = is_cleared));
        if !has_waited && source.held() + source.overflowed() > 0 && !source.epochs.are_all_cleared() {
            log::warn!(
                "a {:?} keeps its memory: it cannot wait for the work on it, as in a capture",
                self as &dyn Pool
            );
            self.strategy.abandon();
            return;
        }
        // SAFETY: neither is used again. The ledger goes last, as it keeps attached streams alive.
        unsafe {
            ManuallyDrop::drop(&mut self.strategy);
            ManuallyDrop::drop(&mut self.ledger);
        }
    }
}
