//! The `jemalloc` pool. Blocks pass through three tiers: a thread's cache, an arena's slabs, and the heap's extents.
//!
//! It can be the global allocator, so nothing on the paths of `alloc`, `free` and `release` allocates.
//! Locks are taken in this order: the list of caches, one arena, the heap.

mod arena;
mod cache;
mod chunks;
mod classes;
mod dirt;
mod heap;
mod huge;
mod peaks;
mod slab;
mod tender;
mod threads;

use crate::meta::MetaVec;
use crate::params::Values;
use crate::pool::not_live;
use crate::shell::Shell;
use crate::source::{Source, or_if_short, persist};
use crate::strategy::{Request, Strategy, Usage, last_byte};
use crate::sync::Lock;
use crate::{Block, PoolKind, Stats};
use arena::Arena;
use cache::Batch;
pub use cache::Cache;
use classes::{GRANULE, LARGE};
use heap::{Cut, Heap, Order};
use slab::{FREE, Granule, LIVE, Loose, MARKED, Map, Slab, live_block};
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use threads::{Sweep, Threads};
use umpool_providers::sys::{self, HUGE_PAGE};
use umpool_providers::{Error, MemoryKind, Result};

/// A pool that holds less than this grows by chunks too small for huge pages, and has no thread to tend it.
const SMALL_POOL: usize = 16 << 20;

#[doc(hidden)]
#[repr(C)]
pub struct Jemalloc {
    map: Map,
    least_mask: usize,
    chunk_size: usize,
    decay_ms: u64,
    wants_tender: bool,
    next_decay_ms: AtomicU64,
    last_sweep_ms: AtomicU64,
    arenas: MetaVec<Arena>,
    threads: Threads,
    heap: Lock<Heap>,
    source: Source,
    /// Exiting threads reach the pool by its address.
    _pinned: std::marker::PhantomPinned,
}

impl Jemalloc {
    pub(crate) fn open(source: Source, values: &Values) -> Result<Arc<Shell<Self>>> {
        let mut arenas = MetaVec::new();
        let count = if values.arenas == 0 { (4 * sys::processors()).min(1024) } else { values.arenas as usize };
        arenas.reserve(count).and_then(|()| (0..count).try_for_each(|_| arenas.push(Arena::new())))?;
        let pool = Arc::new(Shell::new(Self {
            map: Map::new()?,
            least_mask: source.info.alignment - 1,
            chunk_size: values.chunk_size.next_multiple_of(GRANULE),
            decay_ms: values.decay_ms.into(),
            wants_tender: values.decay_thread.unwrap_or(true) && source.is_elastic(),
            next_decay_ms: AtomicU64::new(0),
            last_sweep_ms: AtomicU64::new(0),
            arenas,
            threads: Threads::new(values)?,
            heap: Lock::new(Heap::new(values.decay_ms.into())?),
            source,
            _pinned: std::marker::PhantomPinned,
        }));
        // SAFETY: the pool never leaves its `Arc`, and delists itself when it is dropped or abandoned.
        unsafe { threads::enlist(pool.strategy()) }?;
        Ok(pool)
    }

    #[inline]
    fn cache(&self) -> Option<&Cache> {
        self.threads.mine(self.arenas.len(), &self.map)
    }

    /// The arenas that can have slabs.
    fn arenas_in_use(&self) -> &[Arena] {
        &self.arenas[..self.threads.most_at_once().clamp(1, self.arenas.len())]
    }

    /// Takes a batch from the thread's arena, gives its first block to the caller, and caches the rest.
    fn refill(&self, cache: Option<&Cache>, arena: usize, class: usize) -> Result<usize> {
        let widened = |cache: &Cache| {
            let inside = cache.gate.enter()?;
            self.threads.widen(cache, &inside, class);
            Some(cache.batch_size(&inside, class))
        };
        let (mut batch, wanted) = (Batch::new(), cache.and_then(widened).unwrap_or(0).max(1));
        if self.arenas[arena].lock().take(class, wanted, |block| batch.push(block)) == 0 {
            let cut = self.cut(Order { class, arena, size: classes::slab_size(class), align: GRANULE })?;
            let mut bins = self.arenas[arena].lock();
            bins.adopt(cut.slab);
            bins.take(class, wanted, |block| batch.push(block));
        }
        if self.source.info.memory == MemoryKind::System {
            batch.blocks().iter().for_each(|block| sys::warm(block.address));
        }
        let (first, rest) = (batch.blocks()[0], &batch.blocks()[1..]);
        if !cache.is_some_and(|cache| cache.gate.enter().is_some_and(|inside| cache.fill(&inside, class, rest))) {
            self.flush(rest);
        }
        first.state().store(LIVE, Relaxed);
        Ok(first.address)
    }

    /// With no room for a slab: a free block of any arena, or an extent that is smaller than the slab.
    #[cold]
    fn scrape(&self, error: Error, arena: usize, class: usize, request: Request) -> Result<usize> {
        let mut found = None;
        self.arenas_in_use().iter().any(|other| other.lock().take(class, 1, |block| found = Some(block)) > 0);
        match found.inspect(|block| block.state().store(LIVE, Relaxed)) {
            Some(block) => Ok(block.address),
            None if classes::slab_size(class) > GRANULE => self.alloc_large(arena, request).map(|large| large.0),
            None => Err(error),
        }
    }

    /// Gives the block, and whether it is clean.
    fn alloc_large(&self, arena: usize, request: Request) -> Result<(usize, bool)> {
        let order = Order { class: LARGE, arena, size: request.size.next_multiple_of(GRANULE), align: request.align };
        self.cut(order).map(|cut| (cut.slab.issue_whole(), cut.is_clean))
    }

    fn shed(&self, arena: &Arena, cutoff_ms: u64, now_ms: u64) {
        arena.shed(cutoff_ms, |mut slabs| {
            let mut heap = self.heap.lock();
            std::iter::from_fn(|| slabs.pop()).for_each(|slab| heap.give(&self.map, slab, now_ms));
        });
    }

    /// Finds an extent: in dirty holes, then in empty slabs, then in any hole, and then in a new chunk.
    fn cut(&self, order: Order) -> Result<Cut> {
        let now_ms = sys::coarse_millis();
        let take = |may_grow, may_return| {
            let mut heap = self.heap.lock();
            let cut = heap.take(&self.map, order, may_grow, now_ms)?;
            (may_grow && cut.is_some()).then(|| heap.keep_near_peak(&self.source, may_return));
            Ok(cut)
        };
        if let Some(cut) = take(false, false)? {
            return Ok(cut);
        }
        for (index, arena) in self.arenas_in_use().iter().enumerate() {
            self.shed(
                arena,
                if index == order.arena { u64::MAX } else { now_ms.saturating_sub(arena::GRACE_MS) },
                now_ms,
            );
        }
        let mut has_own_chunk = false;
        loop {
            if let Some(cut) = take(true, has_own_chunk)? {
                self.decay(now_ms);
                return Ok(cut);
            }
            has_own_chunk = self.grow(order)?;
        }
    }

    /// Adds a chunk, and says whether it is larger than the usual step.
    #[cold]
    fn grow(&self, Order { size, align, .. }: Order) -> Result<bool> {
        let (source, held) = (&self.source, self.source.held());
        // Each arena has slabs that are barely touched, and a huge page would make those resident whole.
        let is_small = held < SMALL_POOL * self.arenas_in_use().len().min(4) && source.is_elastic();
        let step = if is_small { HUGE_PAGE - GRANULE } else { (held / 4 + 1).next_multiple_of(HUGE_PAGE) }
            .min(self.chunk_size);
        // Under a limit, a remainder that cannot be given back by itself would keep an equal block out.
        let wanted = if source.limit().is_some() && !source.is_elastic() {
            step.min(source.room() / 2) / size * size
        } else {
            step
        };
        let take = || source.take_between(size, wanted, align.max(GRANULE));
        let chunk = or_if_short(take(), |error| {
            // What the limit lacks, or else what the process's addresses do.
            let lacking = Some(size.saturating_sub(source.room()))
                .filter(|&lacking| lacking > 0)
                .unwrap_or(size + align + HUGE_PAGE);
            let may_help = source.could_hold(size) && self.heap.lock().return_holes(source, lacking)?;
            if may_help { take() } else { Err(error) }
        })?;
        // A large block may never be written, and so nothing is made resident for one.
        let is_timed = source.info.advises_huge_pages && (size + 1..=chunk.size).contains(&HUGE_PAGE);
        let is_slow = is_timed.then(|| huge::is_slow_to_start(&chunk));
        let added = self.heap.lock().add(&self.map, chunk, is_slow);
        added.inspect_err(|_| persist(|| source.give(&chunk)))?;
        (self.wants_tender && source.held() >= SMALL_POOL).then(tender::summon);
        Ok(size > step)
    }

    /// Returns blocks to their slabs, taking each arena's lock once for each run of its blocks.
    fn flush(&self, mut blocks: &[Loose]) {
        let now_ms = if blocks.is_empty() { return } else { sys::coarse_millis() };
        let granule_of = |blocks: &[Loose]| self.map.get(blocks.first()?.address);
        while let Some(index) = granule_of(blocks).map(Granule::arena) {
            let (arena, mut bins) = (&self.arenas[index], self.arenas[index].lock());
            while let Some(granule) = granule_of(blocks).filter(|granule| granule.arena() == index) {
                let slab = granule.slab().filter(|slab| slab.class() != LARGE);
                // Only racing frees can leave a block that no slab wants.
                blocks = &blocks[slab.map_or(0, |slab| arena.put(&mut bins, slab, blocks, now_ms)).max(1)..];
            }
        }
    }

    /// Slow paths look at the clock, and one of them does the work.
    #[inline]
    fn decay(&self, now_ms: u64) {
        let (due_ms, period_ms) = (self.next_decay_ms.load(Relaxed), self.decay_ms / peaks::PERIODS as u64);
        if now_ms >= due_ms && self.next_decay_ms.compare_exchange(due_ms, now_ms + period_ms, Relaxed, Relaxed).is_ok()
        {
            self.decay_now(now_ms, period_ms);
        } else if self.threads.is_short_of_room()
            && self.last_sweep_ms.load(Relaxed) < now_ms
            && self.last_sweep_ms.fetch_max(now_ms, Relaxed) < now_ms
        {
            threads::sweep(self, Sweep::IdleAndLarge);
        }
    }

    #[cold]
    fn decay_now(&self, now_ms: u64, period_ms: u64) {
        // With no period, a cache would always look idle.
        (period_ms > 0).then(|| threads::sweep(self, Sweep::Idle));
        self.arenas_in_use().iter().for_each(|arena| self.shed(arena, now_ms.saturating_sub(period_ms), now_ms));
        // What the provider fails to take stays, for the next round.
        let _ = self.heap.lock().decay(&self.source, now_ms);
    }

    /// The live large block at `address`. It stays so while the heap is locked.
    fn large_block(&self, _locked: &Heap, address: usize) -> Option<(Slab, Loose)> {
        let (granule, block) = live_block(&self.map, address)?;
        Some((granule.slab().filter(|slab| slab.class() == LARGE)?, block))
    }

    /// Caches the block, making room if need be. Gives `false` if its class is not cached or the gate is closed.
    fn cache_block(&self, granule: &Granule, block: Loose, spilled: &mut Batch) -> bool {
        let Some(cache) = self.cache() else { return false };
        let (Some(inside), class) = (cache.gate.enter(), cache.bin_for(granule)) else { return false };
        cache.push(&inside, class, block) || {
            if !self.threads.widen(cache, &inside, class) {
                // SAFETY: this thread is inside the gate.
                unsafe { cache.spill(class, cache.batch_size(&inside, class), spilled) };
            }
            cache.push(&inside, class, block)
        }
    }
}

impl Shell<Jemalloc> {
    /// The calling thread's cache, for one caller to keep and call directly. It must stop when `on_leaving` runs on
    /// that thread, or when the pool goes.
    pub fn lend_cache(&self, on_leaving: fn()) -> Option<NonNull<Cache>> {
        self.strategy().threads.on_leaving.get_or_init(|| on_leaving);
        self.strategy().cache().map(NonNull::from)
    }
}

impl threads::Cached for Jemalloc {
    fn threads(&self) -> &Threads {
        &self.threads
    }

    fn take_back(&self, blocks: &[Loose]) {
        self.flush(blocks);
    }

    fn is_busy(&self, arena: usize) -> bool {
        self.arenas[arena].is_busy()
    }

    fn shed(&self, arena: usize) {
        Self::shed(self, &self.arenas[arena], u64::MAX, sys::coarse_millis());
    }

    fn is_forked(&self) -> bool {
        self.source.is_forked()
    }

    fn tend(&self) -> Option<u64> {
        let now_ms = (self.wants_tender && self.source.held() >= SMALL_POOL).then(sys::coarse_millis)?;
        self.decay(now_ms);
        Some(self.next_decay_ms.load(Relaxed).saturating_sub(now_ms))
    }
}

impl Strategy for Jemalloc {
    const KIND: PoolKind = PoolKind::Jemalloc;
    const ROUNDS_UP_TO: usize = classes::MAX_SMALL;

    #[inline(always)]
    fn source(&self) -> &Source {
        &self.source
    }

    fn is_locked_by_caller(&self) -> bool {
        self.heap.is_mine() || self.arenas.iter().any(Arena::is_locked_by_caller) || self.threads.is_locked_by_caller()
    }

    #[inline(always)]
    fn take(&self, size: usize, align: usize) -> Option<NonZeroUsize> {
        // SAFETY: the cache is this thread's.
        unsafe { self.threads.at_home()?.take(last_byte(size, align, self.least_mask)?) }
    }

    #[inline(always)]
    fn put(&self, address: usize) -> bool {
        // SAFETY: the cache is this thread's, and the shell's caller gives the block up.
        self.threads.at_home().is_some_and(|cache| unsafe { cache.put(address) })
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        self.alloc_noting_zeros(request).map(|(address, _)| address)
    }

    #[inline]
    fn alloc_noting_zeros(&self, request: Request) -> Result<(usize, bool)> {
        let cache = self.cache();
        let arena = cache.map_or(0, Cache::arena);
        let Some(class) = classes::class_of(request.last_byte()).filter(|_| request.align <= GRANULE) else {
            return self
                .alloc_large(arena, request)
                .map(|(address, is_clean)| (address, is_clean && self.source.is_elastic()));
        };
        let address = match cache.and_then(|cache| cache.pop(&cache.gate.enter()?, class)) {
            Some(address) => address.get(),
            None => or_if_short(self.refill(cache, arena, class), |error| self.scrape(error, arena, class, request))?,
        };
        self.decay(sys::coarse_millis());
        Ok((address, false))
    }

    fn free(&self, address: usize) -> Result<()> {
        let (granule, block) = live_block(&self.map, address).ok_or_else(|| not_live(address))?;
        let mut batch = Batch::new();
        if granule.class() == LARGE {
            let (now_ms, mut heap) = (sys::coarse_millis(), self.heap.lock());
            let (slab, block) = self.large_block(&heap, address).ok_or_else(|| not_live(address))?;
            block.state().store(FREE, Relaxed);
            heap.give(&self.map, slab, now_ms);
            drop(heap);
            self.decay(now_ms);
        } else if !self.cache_block(granule, block, &mut batch) {
            block.state().store(FREE, Relaxed);
            batch.push(block);
        }
        if !batch.blocks().is_empty() {
            self.flush(batch.blocks());
            self.decay(sys::coarse_millis());
        }
        Ok(())
    }

    #[inline]
    fn usable(&self, address: usize) -> Option<usize> {
        live_block(&self.map, address)?.0.block_size()
    }

    fn resize(&self, address: usize, request: Request) -> Result<Option<usize>> {
        let (size, now_ms) = (request.size.next_multiple_of(GRANULE), sys::coarse_millis());
        if request.size <= classes::MAX_SMALL || self.map.get(address).is_none_or(|granule| granule.class() != LARGE) {
            return Ok(None);
        }
        let mut heap = self.heap.lock();
        let Some((slab, _)) = self.large_block(&heap, address) else { return Ok(None) };
        let is_resized = heap.resize_in_place(slab, size, now_ms)?
            || request.align <= GRANULE && heap.remap(&self.map, &self.source, slab, size, now_ms)?;
        heap.keep_near_peak(&self.source, false);
        drop(heap);
        (is_resized && self.wants_tender && self.source.held() >= SMALL_POOL && size > HUGE_PAGE).then(tender::summon);
        Ok(is_resized.then(|| slab.base.load(Relaxed)))
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        let (_heap, (from, to)) = (self.heap.lock(), if marked { (LIVE, MARKED) } else { (MARKED, LIVE) });
        let change = |block: Loose| block.state().compare_exchange(from, to, Relaxed, Relaxed).is_ok();
        let changed = self.map.get(address).filter(|granule| granule.block(address).is_some_and(change));
        changed.and_then(Granule::block_size).ok_or_else(|| not_live(address))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        // A foreign pointer usually ends here, without the lock.
        self.map.get(address)?;
        self.heap.lock().block_at(&self.map, address)
    }

    fn blocks(&self) -> Vec<Block> {
        self.heap.lock().blocks(&self.map)
    }

    fn release(&self, keep: usize) -> Result<()> {
        threads::sweep(self, Sweep::All);
        let now_ms = sys::coarse_millis();
        self.arenas_in_use().iter().for_each(|arena| self.shed(arena, u64::MAX, now_ms));
        self.heap.lock().release(&self.source, keep)
    }

    fn give_way(&self, keep: usize) -> Result<()> {
        self.release(keep)?;
        // Purged holes are of use to a pool that lacks memory, and not to one that lacks room in a budget.
        let excess = self.source.limit().map_or(0, |_| self.source.held().saturating_sub(keep));
        self.heap.lock().return_holes(&self.source, excess).map(drop)
    }

    fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.arenas_in_use().iter().for_each(|arena| arena.lock().count(&mut usage));
        self.heap.lock().count(&mut usage);
        let (bytes, blocks) = self.threads.cached();
        Usage {
            live_bytes: usage.live_bytes.saturating_sub(bytes),
            live_blocks: usage.live_blocks.saturating_sub(blocks),
            ..usage
        }
    }

    fn describe(&self, stats: &mut Stats) {
        let (cached, heap) = (self.threads.cached().0, self.heap.lock());
        let figures = [
            ("thread_cache_bytes", cached),
            ("metadata_bytes", heap.metadata_bytes()),
            ("dirty_bytes", heap.dirty_bytes()),
        ];
        drop(heap);
        stats.details.extend(figures.map(|(name, bytes)| (name, bytes as u64)));
    }

    fn abandon(&self) {
        threads::delist(self);
    }
}

impl Drop for Jemalloc {
    fn drop(&mut self) {
        threads::delist(self);
        self.heap.get_mut().chunks().iter().for_each(|chunk| persist(|| self.source.give(chunk)));
    }
}
