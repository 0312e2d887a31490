//! A pool's account with its provider: the limit, the bytes held, padding for alignment, and what is cleared.

use crate::budget::Allowance;
use crate::contract::clearing_of;
use crate::epochs::Epochs;
use crate::inside::{Account, Holding};
use crate::params::Values;
use crate::sync::Lock;
use crate::vacant::{Vacant, WORTH_A_MAPPING};
use crate::{Contract, OwnerStreamReuse, meta};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use umpool_providers::fork::Origin;
use umpool_providers::{Clearing, Error, ErrorKind, Provider, ProviderInfo, Result, checker};

/// Memory from the provider. `address` is aligned as asked, and may lie past the provider's own pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunk {
    pub address: usize,
    pub size: usize,
    padded_address: usize,
    padded_size: usize,
}

impl Chunk {
    fn unpadded(range: Range<usize>) -> Self {
        Self { address: range.start, size: range.len(), padded_address: range.start, padded_size: range.len() }
    }

    /// What lies below a range of an elastic provider's chunk, the range, and what lies above.
    pub(crate) fn split(self, range: Range<usize>) -> [Option<Self>; 3] {
        [self.address..range.start, range.clone(), range.end..self.address + self.size]
            .map(|part| (!part.is_empty()).then(|| Self::unpadded(part)))
    }
}

pub struct Source {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) info: ProviderInfo,
    pub(crate) contract: Contract,
    pub(crate) reuse: OwnerStreamReuse,
    /// Whether a stream's freed blocks may go back to it, even though the host can touch them.
    pub(crate) reuse_on_stream: bool,
    pub(crate) epochs: Epochs,
    origin: Origin,
    is_asleep: AtomicBool,
    is_elastic: bool,
    /// With whether every small chunk goes there, and not only those that the provider fails to take.
    vacant: Option<(Vacant, bool)>,
    allowance: Arc<Allowance>,
    /// Of host pages, which do not count as held.
    overflow: Allowance,
    held: AtomicUsize,
    peak: AtomicUsize,
    calls: AtomicU64,
    refusals: AtomicU64,
    shortages: AtomicU64,
    /// The size of each chunk, by address. Listing allocates, which the global allocator's pool must not do. So only a
    /// provider with streams has its chunks listed.
    chunks: Option<Lock<BTreeMap<usize, usize>>>,
    /// The least alignment that the provider has been seen to miss by chance.
    missed_alignment: AtomicUsize,
}

/// Pools work on addresses; this is where one becomes a pointer again.
#[inline(always)]
pub(crate) fn pointer(address: usize) -> NonNull<u8> {
    NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap_or(NonNull::dangling())
}

/// Gives a release in a destructor a second chance, since nobody can be told of a failure.
pub(crate) fn persist(mut release: impl FnMut() -> Result<()>) {
    let _ = release().or_else(|_| release());
}

pub(crate) fn is_short(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory
}

/// Falls back on `then` after running out of memory, and after no other error.
pub(crate) fn or_if_short<T>(first: Result<T>, then: impl FnOnce(Error) -> Result<T>) -> Result<T> {
    first.or_else(|error| if is_short(&error) { then(error) } else { Err(error) })
}

impl Source {
    /// What the pool holds counts against `outer` too.
    pub(crate) fn new(provider: Arc<dyn Provider>, values: &Values, outer: Option<Arc<Allowance>>) -> Result<Self> {
        let (info, limit) = (provider.info().clone(), values.limit.bytes(provider.info())?);
        let is_sane = info.alignment.is_power_of_two() && info.max_alignment.is_power_of_two() && info.granularity > 0;
        if !is_sane || info.alignment > info.max_alignment.min(4096) {
            return Err(Error::argument("the provider's alignments must be powers of two, the least at most 4096"));
        }
        // Taking any lock sets up the handlers that keep locks out of a fork, which a first use must not race with.
        drop(Lock::new(()).lock());
        let source = Self {
            contract: values.contract,
            reuse: values.owner_stream_reuse,
            reuse_on_stream: values.reuse_on_stream,
            epochs: Epochs::new(),
            origin: if info.survives_fork { Origin::any() } else { Origin::here() },
            is_elastic: provider.is_elastic(),
            vacant: None,
            chunks: provider.streams().map(|_| Lock::new(BTreeMap::new())),
            provider,
            info,
            allowance: Arc::new(Allowance::new(limit, outer)),
            overflow: Allowance::new(Some(values.overflow), None),
            is_asleep: AtomicBool::new(false),
            held: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            calls: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
            shortages: AtomicU64::new(0),
            missed_alignment: AtomicUsize::new(usize::MAX),
        };
        if values.contract == Contract::OwnerStream {
            source.clearing()?;
        }
        Ok(source)
    }

    /// What the owner-stream contract needs of a provider that has streams.
    pub(crate) fn clearing(&self) -> Result<Option<&dyn Clearing>> {
        clearing_of(&*self.provider)
    }

    #[inline(always)]
    pub(crate) fn is_elastic(&self) -> bool {
        self.is_elastic
    }

    /// For a pool of many small chunks, which may use the heap.
    pub(crate) fn spare_mappings(&mut self, always: bool) {
        self.vacant = self.is_elastic.then(|| (Vacant::new(), always));
    }

    /// For memory that a child would share with its parent.
    pub(crate) fn end_at_fork(&mut self) {
        self.origin = Origin::here();
    }

    /// From now on it is as in a forked child: every call is refused, and none reaches the provider.
    pub(crate) fn abandon(&self) {
        self.origin.end();
    }

    #[inline(always)]
    pub(crate) fn is_forked(&self) -> bool {
        self.origin.is_forked()
    }

    #[inline(always)]
    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Acquire)
    }

    pub(crate) fn set_asleep(&self, is_asleep: bool) {
        self.is_asleep.store(is_asleep, Release);
    }

    #[inline]
    pub(crate) fn require_awake(&self) -> Result<()> {
        if self.is_asleep() { Err(Error::new(ErrorKind::Asleep, "the pool is asleep; wake it first")) } else { Ok(()) }
    }

    pub(crate) fn may_overflow(&self) -> bool {
        self.overflow.limit() > 0
    }

    /// The bytes of its host pages.
    pub(crate) fn overflowed(&self) -> usize {
        self.overflow.spent()
    }

    pub(crate) fn overflow_room(&self) -> usize {
        self.overflow.room()
    }

    /// Like `gain`, for host pages.
    pub(crate) fn gain_on_host<T>(&self, size: usize, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.overflow.spend(size).then_some(()).ok_or_else(Self::over_overflow)?;
        self.call(call).inspect_err(|_| self.overflow.refund(size))
    }

    pub(crate) fn lose_on_host(&self, size: usize, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.call(call).map(|()| self.overflow.refund(size))
    }

    pub(crate) fn over_overflow() -> Error {
        Error::new(ErrorKind::OutOfMemory, "the pool has no room, and its overflow has none either")
    }

    pub(crate) fn limit(&self) -> Option<usize> {
        Some(self.allowance.limit()).filter(|&limit| limit != usize::MAX)
    }

    pub(crate) fn set_limit(&self, limit: Option<usize>) {
        self.allowance.set_limit(limit);
    }

    pub(crate) fn allowance(&self) -> &Arc<Allowance> {
        &self.allowance
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// How much more the limit allows.
    pub(crate) fn room(&self) -> usize {
        self.allowance.room()
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(crate) fn reset_peak(&self) {
        self.peak.store(self.held(), Relaxed);
    }

    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// Counts a call to the provider.
    pub(crate) fn call<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.calls.fetch_add(1, Relaxed);
        call()
    }

    /// How often the provider has failed to give memory. Requests that the limit stops do not count.
    pub(crate) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    pub(crate) fn note_shortage(&self) {
        self.shortages.fetch_add(1, Relaxed);
    }

    pub(crate) fn account(&self) -> Account {
        Account {
            held_bytes: self.held(),
            peak_held_bytes: self.peak(),
            limit_bytes: self.allowance.limit(),
            provider_calls: self.calls(),
            shortages: self.shortages.load(Relaxed),
        }
    }

    pub(crate) fn chunks(&self) -> Vec<Holding> {
        let Some(chunks) = &self.chunks else { return Vec::new() };
        chunks.lock().iter().map(|(&address, &size)| Holding { address, size, is_small: false }).collect()
    }

    fn list(&self, chunk: &Chunk) {
        self.chunks.iter().for_each(|chunks| _ = chunks.lock().insert(chunk.padded_address, chunk.padded_size));
    }

    fn unlist(&self, chunk: &Chunk) {
        self.chunks.iter().for_each(|chunks| _ = chunks.lock().remove(&chunk.padded_address));
    }

    pub(crate) fn has_chunk_at(&self, address: usize) -> bool {
        let end =
            |chunks: &Lock<BTreeMap<_, _>>| chunks.lock().range(..=address).next_back().map(|(at, size)| at + size);
        self.chunks.as_ref().and_then(end).is_some_and(|end: usize| address < end)
    }

    fn over_limit(&self) -> Error {
        let is_shared =
            self.allowance.outermost().spent() > self.held() && self.allowance.outermost().room() == self.room();
        let why =
            if is_shared { "the pool and others are at the limit that they share" } else { "the pool is at its limit" };
        Error::new(ErrorKind::OutOfMemory, why)
    }

    /// Whether an empty pool would have room for this much.
    pub(crate) fn could_hold(&self, size: usize) -> bool {
        size <= self.allowance.limit().min(self.info.capacity.unwrap_or(usize::MAX))
    }

    /// Refuses a growth that cannot succeed. Asking page by page would take long, and on the OS would not even fail.
    pub(crate) fn admit(&self, size: usize) -> Result<()> {
        if size > self.room() {
            Err(self.over_limit())
        } else if !self.could_hold(self.held() + size) {
            Err(Error::new(ErrorKind::OutOfMemory, "the device is not that large"))
        } else {
            Ok(())
        }
    }

    /// Makes a call that gains `size` bytes, if the limit allows.
    pub(crate) fn gain<T>(&self, size: usize, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.allowance.spend(size).then_some(()).ok_or_else(|| self.over_limit())?;
        let (before, gained) = (self.held.fetch_add(size, Relaxed), self.call(call));
        if gained.is_ok() {
            self.peak.fetch_max(before + size, Relaxed);
        } else {
            self.refund(size);
            self.refusals.fetch_add(1, Relaxed);
        }
        gained
    }

    /// Makes a call that gives `size` bytes back.
    pub(crate) fn lose(&self, size: usize, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.call(call).map(|()| self.refund(size))
    }

    fn refund(&self, size: usize) {
        self.held.fetch_sub(size, Relaxed);
        self.allowance.refund(size);
    }

    pub(crate) fn take(&self, size: usize, align: usize) -> Result<Chunk> {
        if align <= self.info.max_alignment {
            return self.take_padded(size, align, 0);
        }
        // Drivers start large chunks on large pages without promising to, and padding would cost a further page.
        if size >= 1 << 20 && align < self.missed_alignment.load(Relaxed) {
            let chunk = self.take_padded(size, self.info.max_alignment, 0)?;
            if chunk.address % align == 0 {
                return Ok(chunk);
            }
            self.missed_alignment.fetch_min(align, Relaxed);
            persist(|| self.give(&chunk));
        }
        self.take_padded(size, align, align - self.info.max_alignment)
    }

    fn take_padded(&self, size: usize, align: usize, padding: usize) -> Result<Chunk> {
        let padded_size = (size + padding).next_multiple_of(self.info.granularity);
        let vacant = self.vacant.as_ref().filter(|_| padded_size < WORTH_A_MAPPING);
        let start = self.gain(padded_size, || match vacant.and_then(|vacant| vacant.0.take(padded_size, align)) {
            Some(address) => Ok(pointer(address)),
            None => self.provider.alloc(padded_size, align.min(self.info.max_alignment)),
        })?;
        let padded_address = start.as_ptr().expose_provenance();
        let address = padded_address.next_multiple_of(align);
        Ok(Chunk { address, size: padded_size - padding, padded_address, padded_size })
            .inspect(|chunk| self.list(chunk))
    }

    /// Takes `wanted` bytes or, if there is no room for that, `needed`.
    pub(crate) fn take_between(&self, needed: usize, wanted: usize, align: usize) -> Result<Chunk> {
        // Halving what is left of a limit keeps room for blocks that no chunk so far can hold.
        let wanted = wanted.min((self.room() / 2) & !0xffff).max(needed);
        or_if_short(
            self.take(wanted, align),
            |error| if wanted > needed { self.take(needed, align) } else { Err(error) },
        )
    }

    /// Stops counting a chunk, which someone else will return.
    pub(crate) fn disown(&self, chunk: &Chunk) -> Result<()> {
        if chunk.address != chunk.padded_address {
            return Err(Error::unsupported("the block does not start its chunk"));
        }
        self.unlist(chunk);
        self.refund(chunk.padded_size);
        Ok(())
    }

    /// Returns a chunk that holds no live block and no pending work. After an error it is still held.
    pub(crate) fn give(&self, chunk: &Chunk) -> Result<()> {
        // The provider may give this address to another thread as soon as it has it back.
        self.unlist(chunk);
        let range = chunk.padded_address..chunk.padded_address + chunk.padded_size;
        checker::allow(range.start, range.len(), true);
        let free = || match &self.vacant {
            Some((vacant, true)) if range.len() < WORTH_A_MAPPING => {
                self.vacate(vacant, &range).or_else(|_| self.free(range.clone()))
            }
            Some((vacant, _)) => self.free(range.clone()).or_else(|_| self.vacate(vacant, &range)),
            None => self.free(range.clone()),
        };
        self.lose(range.len(), free).inspect_err(|_| self.list(chunk))
    }

    fn free(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: it is one `alloc`, or whole pages of an elastic provider's. Pools return only idle memory, once.
        unsafe { self.provider.free(pointer(range.start), range.len()) }
    }

    fn vacate(&self, vacant: &Vacant, range: &Range<usize>) -> Result<()> {
        // SAFETY: the range is an idle chunk.
        meta::check_heap().and_then(|()| unsafe { self.provider.purge(pointer(range.start), range.len()) })?;
        vacant.keep(range.clone(), |long| self.free(long).is_ok());
        Ok(())
    }

    /// Changes the size of an elastic provider's chunk, which may move. Its contents are the caller's alone meanwhile.
    pub(crate) fn resize(
        &self,
        chunk: &Chunk,
        size: usize,
        align: usize,
        accept: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Chunk> {
        let size = size.next_multiple_of(self.info.granularity);
        // SAFETY: an elastic provider's chunks have no padding, and the caller owns this one.
        let resize = || unsafe { self.provider.resize(pointer(chunk.address), [chunk.size, size], align, accept) };
        let address = self.gain(size.saturating_sub(chunk.size), resize)?.as_ptr().expose_provenance();
        self.refund(chunk.size.saturating_sub(size));
        Ok(Chunk::unpadded(address..address + size))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.vacant.iter().for_each(|(vacant, _)| vacant.clear(|range| self.free(range).is_ok()));
    }
}
