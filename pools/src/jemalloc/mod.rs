//! The `jemalloc` pool. Blocks pass through three tiers: a thread's cache, an arena's slabs, and its extents.
//!
//! It can be the global allocator, so nothing on the paths of `alloc`, `free` and `release` allocates.
//! The list of caches is locked before any arena, and no two arenas are locked at once.

mod arena;
mod cache;
mod classes;
mod extents;
mod slab;
mod threads;

use crate::meta::MetaVec;
use crate::params::Values;
use crate::pool::not_live;
use crate::shell::Shell;
use crate::source::{Source, persist};
use crate::strategy::{Request, Strategy, Usage, last_byte};
use crate::sync::{Guard, Lock};
use crate::{Block, PoolKind, Stats};
use arena::Arena;
use cache::{Batch, Cache};
use classes::{GRANULE, LARGE};
use slab::{FREE, Granule, LIVE, Loose, MARKED, Map, Slab};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use threads::Threads;
use umpool_providers::{Error, ErrorKind, MemoryKind, Result, sys};

#[doc(hidden)]
#[repr(C)]
pub struct Jemalloc {
    map: Map,
    least_mask: usize,
    decay_ms: u64,
    next_decay_ms: AtomicU64,
    arenas: MetaVec<Lock<Arena>>,
    threads: Threads,
    source: Source,
    /// Exiting threads reach the pool by its address.
    _pinned: std::marker::PhantomPinned,
}

impl Jemalloc {
    pub(crate) fn open(source: Source, values: &Values) -> Result<Arc<Shell<Self>>> {
        let mut arenas = MetaVec::new();
        let count = if values.arenas == 0 { sys::processors().min(1024) } else { values.arenas as usize };
        (0..count).try_for_each(|index| arenas.push(Lock::new(Arena::new(index, values.chunk_size)?)))?;
        let pool = Arc::new(Shell::new(Self {
            map: Map::new()?,
            least_mask: source.info.alignment - 1,
            decay_ms: values.decay_ms.into(),
            next_decay_ms: AtomicU64::new(0),
            arenas,
            threads: Threads::new(values.thread_cache),
            source,
            _pinned: std::marker::PhantomPinned,
        }));
        // SAFETY: the pool never leaves its `Arc`, and delists itself when it is dropped or abandoned.
        unsafe { threads::enlist(pool.strategy()) }?;
        Ok(pool)
    }

    /// The live block that starts at `address`.
    #[inline(always)]
    fn live_block(&self, address: usize) -> Option<(&Granule, Loose)> {
        let granule = self.map.get(address)?;
        granule.block(address).filter(|block| block.state().load(Relaxed) == LIVE).map(|block| (granule, block))
    }

    /// Takes a batch from the thread's arena, gives its first block to the caller, and caches the rest.
    fn refill(&self, cache: Option<&Cache>, arena: usize, class: usize) -> Result<usize> {
        let (mut batch, wanted) = (Batch::new(), cache.map_or(1, |cache| cache.batch_size(class).max(1)));
        let mut locked = self.arenas[arena].lock();
        if locked.take(class, wanted, |block| batch.push(block)) == 0 {
            let slab;
            (locked, slab) = self.new_slab(locked, class, classes::slab_size(class), GRANULE)?;
            locked.adopt(slab);
            locked.take(class, wanted, |block| batch.push(block));
        }
        drop(locked);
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

    /// With no room to grow: a free block of any arena, or an extent from any arena's holes, or one that is smaller
    /// than the slab which was refused.
    #[cold]
    fn scrape(&self, error: Error, arena: usize, class: Option<usize>, request: Request) -> Result<usize> {
        if error.kind() != ErrorKind::OutOfMemory {
            return Err(error);
        }
        let size = class.map_or(request.size.next_multiple_of(GRANULE), classes::slab_size);
        for other in self.arenas.iter() {
            let (mut other, mut found) = (other.lock(), None);
            if class.is_none_or(|class| other.take(class, 1, |block| found = Some(block)) == 0) {
                match (other.cut_slab(&self.map, class.unwrap_or(LARGE), size, request.align)?, class) {
                    (Some(slab), None) => return Ok(slab.issue_whole()),
                    (Some(slab), Some(class)) => {
                        other.adopt(slab);
                        other.take(class, 1, |block| found = Some(block));
                    }
                    (None, _) => {}
                }
            }
            if let Some(block) = found {
                block.state().store(LIVE, Relaxed);
                return Ok(block.address);
            }
        }
        match class {
            Some(_) if size > GRANULE => self.alloc_large(arena, request),
            _ => Err(error),
        }
    }

    fn alloc_large(&self, arena: usize, request: Request) -> Result<usize> {
        let size = request.size.next_multiple_of(GRANULE);
        let issued =
            self.new_slab(self.arenas[arena].lock(), LARGE, size, request.align).map(|new| new.1.issue_whole());
        issued.or_else(|error| self.scrape(error, arena, None, request))
    }

    /// Finds an extent in the arena, or else in an idle chunk of another, or else in a new chunk.
    #[inline]
    fn new_slab<'a>(
        &'a self,
        mut arena: Guard<'a, Arena>,
        class: usize,
        size: usize,
        align: usize,
    ) -> Result<(Guard<'a, Arena>, Slab)> {
        loop {
            if let Some(slab) = arena.cut_slab(&self.map, class, size, align)? {
                return Ok((arena, slab));
            }
            let (index, step) = (arena.extents.arena, arena.extents.next_step());
            drop(arena);
            let give_up = |other: &Lock<Arena>| other.lock().give_up_chunk(&self.map, size, align);
            let others = self.arenas.iter().enumerate().filter(|(other, _)| *other != index);
            let idle = others.take(self.threads.most_at_once()).find_map(|(_, other)| give_up(other));
            if idle.is_none() && size > step {
                self.make_way_for(size)?;
            }
            let chunk = idle.map_or_else(|| self.source.take_between(size, step, align.max(GRANULE)), Ok)?;
            arena = self.arenas[index].lock();
            let added = arena.extents.add(&self.map, chunk, idle.is_some(), sys::coarse_millis());
            added.inspect_err(|_| persist(|| self.source.give(&chunk)))?;
        }
    }

    /// A block that keeps growing would leave a trail of empty chunks, each too small for the next. So a chunk of its
    /// own replaces as many bytes of those.
    #[cold]
    fn make_way_for(&self, size: usize) -> Result<()> {
        let mut rest = size;
        for arena in self.arenas.iter().take(self.threads.most_at_once().max(1)) {
            rest = rest.saturating_sub(arena.lock().extents.release_small_chunks(&self.source, size, rest)?);
        }
        Ok(())
    }

    /// Returns blocks to their slabs, taking each arena's lock once for each run of its blocks.
    fn flush(&self, mut blocks: &[Loose]) {
        let now_ms = if blocks.is_empty() { return } else { sys::coarse_millis() };
        let granule_of = |blocks: &[Loose]| self.map.get(blocks.first()?.address);
        while let Some(index) = granule_of(blocks).map(Granule::arena) {
            let mut arena = self.arenas[index].lock();
            while let Some(granule) = granule_of(blocks).filter(|granule| granule.arena() == index) {
                let slab = granule.slab().filter(|slab| slab.class() != LARGE);
                // Only racing frees can leave a block that no slab wants.
                blocks = &blocks[slab.map_or(0, |slab| arena.put(slab, blocks, now_ms)).max(1)..];
            }
        }
    }

    fn release_idle(&self, keep: usize, cutoff_ms: u64) -> Result<()> {
        self.arenas.iter().try_for_each(|arena| {
            let mut arena = arena.lock();
            arena.shed(&self.map, cutoff_ms);
            arena.extents.release(&self.source, keep, cutoff_ms)
        })
    }

    /// Locks the arena that has this granule, which then stays as it is.
    fn arena_of(&self, granule: &Granule, address: usize) -> Result<Guard<'_, Arena>> {
        let arena = self.arenas[granule.arena()].lock();
        if arena.extents.arena == granule.arena() { Ok(arena) } else { Err(not_live(address)) }
    }

    /// There is no background thread: slow paths look at the clock, and one of them does the work.
    #[inline]
    fn decay(&self, now_ms: u64) {
        let due_ms = self.next_decay_ms.load(Relaxed);
        let claim =
            || self.next_decay_ms.compare_exchange(due_ms, now_ms + self.decay_ms / 4, Relaxed, Relaxed).is_ok();
        if now_ms >= due_ms && now_ms >= self.decay_ms && claim() {
            // What the provider fails to take stays, for the next round.
            let _ = self.release_idle(0, now_ms - self.decay_ms);
        }
    }

    fn free_large(&self, granule: &Granule, address: usize, now_ms: u64) -> Result<()> {
        let mut arena = self.arena_of(granule, address)?;
        let (_, block) = self.live_block(address).ok_or_else(|| not_live(address))?;
        let slab = granule.slab().filter(|slab| slab.class() == LARGE).ok_or_else(|| not_live(address))?;
        block.state().store(FREE, Relaxed);
        arena.extents.give(&self.map, slab, now_ms);
        Ok(())
    }

    /// Caches the block, making room if need be. Gives `false` if its class is not cached or the gate is closed.
    fn cache_block(&self, class: usize, block: Loose, spilled: &mut Batch) -> bool {
        let Some(cache) = self.threads.mine(self.arenas.len()) else { return false };
        let Some(inside) = cache.gate.enter() else { return false };
        cache.push(&inside, class, block) || {
            // SAFETY: this thread is inside the gate.
            unsafe { cache.spill(class, cache.batch_size(class), spilled) };
            cache.push(&inside, class, block)
        }
    }
}

impl threads::Cached for Jemalloc {
    fn threads(&self) -> &Threads {
        &self.threads
    }

    fn take_back(&self, blocks: &[Loose]) {
        self.flush(blocks);
    }

    fn shed(&self, arena: usize) {
        self.arenas[arena].lock().shed(&self.map, u64::MAX);
    }

    fn is_forked(&self) -> bool {
        self.source.is_forked()
    }
}

impl Strategy for Jemalloc {
    const KIND: PoolKind = PoolKind::Jemalloc;

    #[inline(always)]
    fn source(&self) -> &Source {
        &self.source
    }

    fn is_locked_by_caller(&self) -> bool {
        self.arenas.iter().any(Lock::is_mine) || self.threads.is_locked_by_caller()
    }

    #[inline(always)]
    fn take(&self, size: usize, align: usize) -> Option<NonZeroUsize> {
        let class = classes::tabled_class(last_byte(size, align, self.least_mask)?)?;
        let cache = self.threads.at_home()?;
        cache.pop(&cache.gate.enter_quickly()?, class)
    }

    #[inline(always)]
    fn put(&self, address: usize) -> bool {
        let Some(cache) = self.threads.at_home() else { return false };
        let Some((granule, block)) = self.live_block(address) else { return false };
        cache.gate.enter_quickly().is_some_and(|inside| cache.push(&inside, granule.class(), block))
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        let cache = self.threads.mine(self.arenas.len());
        let arena = cache.map_or(0, |cache| cache.arena.load(Relaxed));
        let Some(class) = classes::class_of(request.last_byte()).filter(|_| request.align <= GRANULE) else {
            return self.alloc_large(arena, request);
        };
        if let Some(address) = cache.and_then(|cache| cache.pop(&cache.gate.enter()?, class)) {
            return Ok(address.get());
        }
        let address =
            self.refill(cache, arena, class).or_else(|error| self.scrape(error, arena, Some(class), request))?;
        self.decay(sys::coarse_millis());
        Ok(address)
    }

    fn free(&self, address: usize) -> Result<()> {
        let (granule, block) = self.live_block(address).ok_or_else(|| not_live(address))?;
        let mut batch = Batch::new();
        if granule.class() == LARGE {
            let now_ms = sys::coarse_millis();
            return self.free_large(granule, address, now_ms).map(|()| self.decay(now_ms));
        } else if !self.cache_block(granule.class(), block, &mut batch) {
            block.state().store(FREE, Relaxed);
            batch.push(block);
        }
        if !batch.blocks().is_empty() {
            self.flush(batch.blocks());
            self.decay(sys::coarse_millis());
        }
        Ok(())
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        let granule = self.map.get(address).ok_or_else(|| not_live(address))?;
        let (arena, (from, to)) =
            (self.arena_of(granule, address)?, if marked { (LIVE, MARKED) } else { (MARKED, LIVE) });
        let changed =
            granule.block(address).filter(|block| block.state().compare_exchange(from, to, Relaxed, Relaxed).is_ok());
        changed.and(granule.slab()).map(|slab| arena.extents.block_size(slab)).ok_or_else(|| not_live(address))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        // A foreign pointer usually ends here, without the lock.
        let granule = self.map.get(address)?;
        match granule.slab() {
            Some(_) => self.arena_of(granule, address).ok()?.extents.block_at(&self.map, address),
            None => self.arenas.iter().find_map(|arena| arena.lock().extents.block_at(&self.map, address)),
        }
    }

    fn blocks(&self) -> Vec<Block> {
        self.arenas.iter().flat_map(|arena| arena.lock().extents.blocks(&self.map)).collect()
    }

    fn release(&self, keep: usize) -> Result<()> {
        threads::drain_caches(self);
        self.release_idle(keep, u64::MAX)
    }

    fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.arenas.iter().for_each(|arena| arena.lock().count(&mut usage));
        let (bytes, blocks) = self.threads.cached();
        Usage {
            live_bytes: usage.live_bytes.saturating_sub(bytes),
            live_blocks: usage.live_blocks.saturating_sub(blocks),
            ..usage
        }
    }

    fn describe(&self, stats: &mut Stats) {
        let cached = self.threads.cached().0;
        let metadata: usize = self.arenas.iter().map(|arena| arena.lock().extents.metadata_bytes()).sum();
        stats.details.extend([("thread_cache_bytes", cached as u64), ("metadata_bytes", metadata as u64)]);
    }

    fn abandon(&self) {
        threads::delist(self);
    }
}

impl Drop for Jemalloc {
    fn drop(&mut self) {
        threads::delist(self);
        for arena in self.arenas.iter_mut() {
            arena.get_mut().extents.chunks().iter().for_each(|chunk| persist(|| self.source.give(chunk)));
        }
    }
}
