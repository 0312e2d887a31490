//! A thread's cache: one stack of free blocks for each class.
//!
//! Each stack starts with no room, and gets more when it often runs empty or full. So a thread caches only what it keeps using.
//! A stack that grows moves to the end of those in use, so that shallow ones share pages.
//!
//! Another arena's blocks gather in stacks of their own, only to go home. If they were used again here, threads would come to
//! share the cache lines of blocks, and of their states.

use super::classes::{CLASSES, block_size, tabled_class};
use super::slab::{FREE, Granule, LIVE, Loose, MapFinger, live_block};
use crate::meta::Mapping;
use crate::sync::{Gate, Inside, rarely};
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicUsize};
use umpool_providers::{Result, sys};

const MAX_DEPTH: usize = 512;
/// Added to a class, it gives the bin for other arenas' blocks.
const FOREIGN: usize = 128;
/// One allocation in this many takes the slow path, which looks at the clock.
const TICKS: u32 = 128;
/// This many misses in one step of the coarse clock earn a stack more room.
const OFTEN: u16 = 4;

/// The bins that can have room.
pub(super) fn bins() -> impl Iterator<Item = usize> {
    (0..CLASSES).chain(FOREIGN..FOREIGN + CLASSES)
}

fn size_in(bin: usize) -> usize {
    block_size(bin % FOREIGN)
}

/// Blocks between a cache and an arena. A thread is never inside its cache and an arena's lock at once, so whoever
/// waits for it to leave the cache never waits long.
pub(super) struct Batch {
    len: usize,
    blocks: [MaybeUninit<Loose>; MAX_DEPTH],
}

impl Batch {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { len: 0, blocks: [const { MaybeUninit::uninit() }; _] }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, block: Loose) {
        self.blocks[self.len].write(block);
        self.len += 1;
    }

    #[inline(always)]
    pub(super) fn blocks(&self) -> &[Loose] {
        // SAFETY: the first `len` have been written.
        unsafe { std::slice::from_raw_parts(self.blocks.as_ptr().cast(), self.len) }
    }
}

/// The blocks from `bottom` up to `top` are cached, and there is room up to `end`. All are null in an unused bin.
///
/// They are atomic only so that statistics can read them. A fork that cuts a move short leaves them out of order, which reads as
/// empty or full.
#[repr(C, align(32))]
struct Bin {
    top: AtomicPtr<Loose>,
    bottom: AtomicPtr<Loose>,
    end: AtomicPtr<Loose>,
    /// The most room that it may get.
    most: u16,
    /// How often it has run empty or full, since the coarse clock came to this time.
    misses: AtomicU16,
    missed_ms: AtomicU32,
}

impl Bin {
    /// Notes a miss, and says whether they come so often that more room would save time.
    fn misses_often(&self) -> bool {
        let now_ms = sys::coarse_millis() as u32;
        let misses = if self.missed_ms.load(Relaxed) == now_ms { self.misses.load(Relaxed) + 1 } else { 1 };
        self.missed_ms.store(now_ms, Relaxed);
        self.misses.store(misses % OFTEN, Relaxed);
        misses == OFTEN
    }

    fn len(&self) -> usize {
        self.top.load(Acquire).addr().saturating_sub(self.bottom.load(Relaxed).addr()) / size_of::<Loose>()
    }

    fn depth(&self) -> usize {
        self.end.load(Relaxed).addr().saturating_sub(self.bottom.load(Relaxed).addr()) / size_of::<Loose>()
    }
}

#[doc(hidden)]
#[repr(C)]
pub struct Cache {
    pub(super) gate: Gate,
    /// Counts the owner's allocations.
    ticks: AtomicU32,
    map: MapFinger,
    arena: AtomicU16,
    /// The bytes that all its stacks have room for.
    room: AtomicUsize,
    /// The places for stacks, and how many of them have been used.
    places: NonNull<[Loose]>,
    used: AtomicUsize,
    /// One for each value of a class byte, so that indexing needs no check. Only those of `bins` are ever touched.
    bins: [Bin; 256],
}

/// Owns a cache, whose stacks follow it in one mapping.
pub(super) struct CacheBox(Mapping);

impl CacheBox {
    /// Each class may get an equal share of `bytes`.
    pub(super) fn new(bytes: usize, map: MapFinger) -> Result<Self> {
        let most = |class| (bytes / CLASSES / size_in(class)).min(MAX_DEPTH);
        // The depths that a stack outgrows add up to less than 4/3 of its last.
        let places = bins().map(most).sum::<usize>() * 7 / 3;
        let mapping = Mapping::new(size_of::<Cache>() + places * size_of::<Loose>())?;
        let cache = mapping.start::<Cache>().as_ptr();
        // SAFETY: the mapping has room for the cache and every stack, and zeros are valid for the other fields.
        unsafe {
            bins().for_each(|class| (*cache).bins[class].most = most(class) as u16);
            (&raw mut (*cache).places)
                .write(NonNull::slice_from_raw_parts(mapping.start::<Cache>().add(1).cast(), places));
            (&raw mut (*cache).gate).write(Gate::new());
            (&raw mut (*cache).map).write(map);
        }
        Ok(Self(mapping))
    }

    pub(super) fn as_ptr(&self) -> NonNull<Cache> {
        self.0.start()
    }
}

impl std::ops::Deref for CacheBox {
    type Target = Cache;

    fn deref(&self) -> &Cache {
        // SAFETY: `new` made a cache there.
        unsafe { self.as_ptr().as_ref() }
    }
}

impl Cache {
    /// The fast path of an allocation, given the offset of its last byte.
    ///
    /// # Safety
    /// The calling thread has this cache.
    #[inline(always)]
    pub unsafe fn take(&self, last_byte: usize) -> Option<NonZeroUsize> {
        let ticks = self.ticks().wrapping_add(1);
        self.ticks.store(ticks, Relaxed);
        let class = tabled_class(last_byte).filter(|_| !ticks.is_multiple_of(TICKS));
        class.and_then(|class| self.pop(&self.gate.enter_quickly()?, class)).or_else(|| (rarely(), None).1)
    }

    /// The fast path of a free. It refuses all but the start of a live block.
    ///
    /// # Safety
    /// As for `take`, and for a free.
    #[inline(always)]
    pub unsafe fn put(&self, address: usize) -> bool {
        // SAFETY: the finger was lifted when this thread got the cache.
        let Some(granule) = (unsafe { self.map.get(address) }) else { return false };
        let Some(block) = granule.live_block(address) else { return false };
        self.gate.enter_quickly().is_some_and(|inside| self.push(&inside, self.bin_for(granule), block))
    }

    pub(super) fn arena(&self) -> usize {
        self.arena.load(Relaxed).into()
    }

    /// Readies it for a new thread.
    pub(super) fn assign(&self, arena: usize) {
        self.map.lift();
        self.arena.store(arena as u16, Relaxed);
    }

    /// Where a freed block of this granule goes.
    #[inline(always)]
    pub(super) fn bin_for(&self, granule: &Granule) -> usize {
        if granule.arena() == self.arena() { granule.class() } else { (rarely(), granule.class() + FOREIGN).1 }
    }

    /// The size of the live block that starts at `address`.
    #[inline(always)]
    pub fn usable(&self, address: usize) -> Option<usize> {
        live_block(self.map.reader(), address)?.0.block_size()
    }

    #[inline(always)]
    pub(super) fn ticks(&self) -> u32 {
        self.ticks.load(Relaxed)
    }

    pub(super) fn room(&self) -> usize {
        self.room.load(Relaxed)
    }

    /// Gives a stack that often misses four times the room, if `may_have` agrees to the bytes before and after. Says whether it has.
    #[inline]
    pub(super) fn widen(&self, _: &Inside<'_>, class: usize, may_have: impl FnOnce(usize, usize) -> bool) -> bool {
        let bin = self.bin(class);
        let (len, used) = (bin.len(), self.used.load(Relaxed));
        let depth = (bin.depth() * 4).max(1).min(bin.most.into()).max(len);
        let room = self.room() + (depth - bin.depth()) * size_in(class);
        let widens = depth > bin.depth()
            && (depth == 1 || bin.misses_often())
            && used + depth <= self.places.len()
            && may_have(self.room(), room);
        if widens {
            self.room.store(room, Relaxed);
            self.used.store(used + depth, Relaxed);
            // SAFETY: the owner is inside, and the new places are unused, above the old ones, and at least `len`.
            unsafe {
                let bottom = self.places.cast::<Loose>().add(used).as_ptr();
                bottom.copy_from_nonoverlapping(bin.bottom.load(Relaxed), len);
                bin.bottom.store(bottom, Release);
                bin.top.store(bottom.add(len), Release);
                bin.end.store(bottom.add(depth), Release);
            }
        }
        widens
    }

    /// Takes all room from its stacks, and gives the bytes that there were.
    ///
    /// # Safety
    /// As for `spill`, and every stack is empty.
    pub(super) unsafe fn narrow(&self) -> usize {
        let pointers = bins().map(|bin| self.bin(bin)).flat_map(|bin| [&bin.top, &bin.bottom, &bin.end]);
        pointers.for_each(|pointer| pointer.store(std::ptr::null_mut(), Relaxed));
        self.used.store(0, Relaxed);
        self.room.swap(0, Relaxed)
    }

    #[inline(always)]
    fn bin(&self, class: usize) -> &Bin {
        &self.bins[class as u8 as usize]
    }

    /// Gives a cached block to the caller.
    #[inline(always)]
    pub(super) fn pop(&self, _: &Inside<'_>, class: usize) -> Option<NonZeroUsize> {
        let bin = self.bin(class);
        let top = bin.top.load(Relaxed);
        if top <= bin.bottom.load(Relaxed) {
            return None;
        }
        // SAFETY: the owner is inside, the stack is not empty, and no block has address 0.
        unsafe {
            let block = top.sub(1).read();
            bin.top.store(top.sub(1), Relaxed);
            block.state().store(LIVE, Relaxed);
            Some(NonZeroUsize::new_unchecked(block.address))
        }
    }

    /// Takes a block, if there is room.
    #[inline(always)]
    pub(super) fn push(&self, _: &Inside<'_>, class: usize, block: Loose) -> bool {
        let bin = self.bin(class);
        let top = bin.top.load(Relaxed);
        if top >= bin.end.load(Relaxed) {
            return false;
        }
        block.state().store(FREE, Relaxed);
        // SAFETY: the owner is inside, and the stack has room. `top` moves last, in case a fork cuts this short.
        unsafe {
            top.write(block);
            bin.top.store(top.add(1), Release);
        }
        true
    }

    /// How many blocks move between a bin and an arena at a time. Outside the gate, a sweep could change the bin midway.
    pub(super) fn batch_size(&self, _: &Inside<'_>, class: usize) -> usize {
        self.bin(class).depth().div_ceil(if class < FOREIGN { 2 } else { 1 })
    }

    /// Adds all of `blocks`, so that the first is used first, or none.
    #[inline]
    pub(super) fn fill(&self, _: &Inside<'_>, class: usize, blocks: &[Loose]) -> bool {
        let bin = self.bin(class);
        let fits = bin.len() + blocks.len() <= bin.depth();
        if fits {
            let top = bin.top.load(Relaxed);
            // SAFETY: the owner is inside, and the stack has room for all of them.
            unsafe {
                blocks.iter().rev().enumerate().for_each(|(index, &block)| top.add(index).write(block));
                bin.top.store(top.add(blocks.len()), Release);
            }
        }
        fits
    }

    /// Moves up to `count` of the oldest blocks into an empty batch.
    ///
    /// # Safety
    /// The caller is inside the gate, or is the visitor that has closed it and waited.
    #[inline]
    pub(super) unsafe fn spill(&self, class: usize, count: usize, batch: &mut Batch) {
        let bin = self.bin(class);
        let (bottom, len, count) = (bin.bottom.load(Relaxed), bin.len(), count.min(bin.len()));
        if count > 0 {
            // The stack reads as empty meanwhile, so a fork may lose these blocks but never doubles one.
            bin.top.store(bottom, Relaxed);
            std::sync::atomic::fence(Release);
            // SAFETY: nobody else touches the stack, and a batch holds as many blocks as any stack.
            unsafe {
                bottom.copy_to_nonoverlapping(batch.blocks.as_mut_ptr().cast(), count);
                bottom.copy_from(bottom.add(count), len - count);
                bin.top.store(bottom.add(len - count), Release);
            }
            batch.len = count;
        }
    }

    /// The bytes and number of cached blocks.
    pub(super) fn cached(&self) -> (usize, usize) {
        let lens = bins().map(|bin| (bin, self.bin(bin).len()));
        lens.fold((0, 0), |(bytes, blocks), (class, len)| (bytes + len * size_in(class), blocks + len))
    }
}
