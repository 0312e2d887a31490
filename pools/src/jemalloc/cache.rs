//! A thread's cache: one stack of free blocks for each class.
//!
//! Each stack starts with no room, and gets more when it runs empty or full. So a thread caches only what it keeps using.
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
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicUsize};
use umpool_providers::Result;

const MAX_DEPTH: usize = 512;
/// Added to a class, it gives the bin for other arenas' blocks.
const FOREIGN: usize = 128;
/// One allocation in this many takes the slow path, which looks at the clock.
const TICKS: u32 = 128;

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
#[repr(C, align(32))]
struct Bin {
    /// Atomic only so that statistics can read it.
    top: AtomicPtr<Loose>,
    bottom: *mut Loose,
    end: AtomicPtr<Loose>,
    /// The most room that it may get.
    most: usize,
}

impl Bin {
    fn len(&self) -> usize {
        (self.top.load(Relaxed).addr() - self.bottom.addr()) / size_of::<Loose>()
    }

    fn depth(&self) -> usize {
        (self.end.load(Relaxed).addr() - self.bottom.addr()) / size_of::<Loose>()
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
    /// One for each value of a class byte, so that indexing needs no check. Only those of `bins` are ever touched.
    bins: [Bin; 256],
}

/// Owns a cache, whose stacks follow it in one mapping.
pub(super) struct CacheBox(Mapping);

impl CacheBox {
    /// Each class may get an equal share of `bytes`.
    pub(super) fn new(bytes: usize, map: MapFinger) -> Result<Self> {
        let most = |class| (bytes / CLASSES / size_in(class)).min(MAX_DEPTH);
        let mapping = Mapping::new(size_of::<Cache>() + bins().map(most).sum::<usize>() * size_of::<Loose>())?;
        let cache = mapping.start::<Cache>().as_ptr();
        // SAFETY: the mapping has room for the cache and every stack, and zeros are valid for the other fields.
        unsafe {
            let mut bottom = cache.add(1).cast::<Loose>();
            for class in bins() {
                (*cache).bins[class] = Bin { top: bottom.into(), bottom, end: bottom.into(), most: most(class) };
                bottom = bottom.add(most(class));
            }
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

    /// Gives a stack four times the room, if `may_have` agrees to the bytes before and after. Says whether it has.
    #[inline]
    pub(super) fn widen(&self, _: &Inside<'_>, class: usize, may_have: impl FnOnce(usize, usize) -> bool) -> bool {
        let bin = self.bin(class);
        let depth = (bin.depth() * 4).max(1).min(bin.most);
        let room = self.room() + (depth - bin.depth()) * size_in(class);
        let widens = depth > bin.depth() && may_have(self.room(), room);
        if widens {
            self.room.store(room, Relaxed);
            bin.end.store(bin.bottom.wrapping_add(depth), Relaxed);
        }
        widens
    }

    /// Takes all room from its stacks, and gives the bytes that there were.
    ///
    /// # Safety
    /// As for `spill`, and every stack is empty.
    pub(super) unsafe fn narrow(&self) -> usize {
        bins().map(|bin| self.bin(bin)).for_each(|bin| bin.end.store(bin.bottom, Relaxed));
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
        if top == bin.bottom {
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
        if top == bin.end.load(Relaxed) {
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

    /// How many blocks move between a bin and an arena at a time.
    pub(super) fn batch_size(&self, class: usize) -> usize {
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
        let (len, count) = (bin.len(), count.min(bin.len()));
        if count > 0 {
            // The stack reads as empty meanwhile, so a fork may lose these blocks but never doubles one.
            bin.top.store(bin.bottom, Relaxed);
            std::sync::atomic::fence(Release);
            // SAFETY: nobody else touches the stack, and a batch holds as many blocks as any stack.
            unsafe {
                bin.bottom.copy_to_nonoverlapping(batch.blocks.as_mut_ptr().cast(), count);
                bin.bottom.copy_from(bin.bottom.add(count), len - count);
                bin.top.store(bin.bottom.add(len - count), Release);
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
