//! A slab's metadata, and the page-map entry that leads to it.
//!
//! A record is a header, one state byte for each block and one more, and a bitmap of the blocks that are in the slab.
//! Records stay mapped as long as the pool, are reused only within their class, and consist of atomics. So a stale
//! pointer to one reads nonsense at worst.

use super::classes::{GRANULE_SHIFT, LARGE, block_size, blocks_per_slab};
use crate::fit::NodeId;
use crate::ids::Id;
use crate::page_map::{Entry, Finger, PageMap, Reader};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

pub(super) type Map = PageMap<Granule, GRANULE_SHIFT>;
pub(super) type MapReader = Reader<Granule, GRANULE_SHIFT>;
pub(super) type MapFinger = Finger<Granule, GRANULE_SHIFT>;

/// The live block that starts at `address`.
#[inline(always)]
pub(super) fn live_block(map: &MapReader, address: usize) -> Option<(&Granule, Loose)> {
    let granule = map.get(address)?;
    Some((granule, granule.live_block(address)?))
}

/// A block's state. One that is in a slab or a cache is `FREE`.
pub(super) const FREE: u8 = 0;
pub(super) const LIVE: u8 = 1;
pub(super) const MARKED: u8 = 2;

/// A block on its way between a slab and a caller.
#[derive(Clone, Copy)]
pub(super) struct Loose {
    pub address: usize,
    state: NonNull<AtomicU8>,
}

impl Loose {
    #[inline(always)]
    pub(super) fn state(&self) -> &AtomicU8 {
        // SAFETY: it points into a record, and loose blocks do not outlive their pool.
        unsafe { self.state.as_ref() }
    }
}

/// What a free needs to know of an address. It changes only under the heap's lock.
#[repr(C, align(32))]
pub(super) struct Granule {
    base: AtomicUsize,
    /// `offset * reciprocal` has the block's index in its high half. Its low half is below `reciprocal` exactly at a
    /// block's start, so the 0 of an unused entry matches nothing.
    reciprocal: AtomicU64,
    states: AtomicPtr<AtomicU8>,
    class: AtomicU8,
    arena: AtomicU16,
    /// Of each block, or 0 for a large one.
    size: AtomicU32,
}

// SAFETY: zeros are numbers and a null pointer.
unsafe impl Entry for Granule {}

impl Granule {
    /// The block that starts at `address`, which lies in this granule, whatever its state.
    #[inline(always)]
    pub(super) fn block(&self, address: usize) -> Option<Loose> {
        let reciprocal = self.reciprocal.load(Relaxed);
        let product = address.wrapping_sub(self.base.load(Relaxed)) as u128 * reciprocal as u128;
        // SAFETY: an entry with a reciprocal has a record, with a state for each block start in the slab's granules.
        // The entry is steady unless the address is being issued again, which callers rule out.
        ((product as u64) < reciprocal).then(|| unsafe {
            Loose { address, state: NonNull::new_unchecked(self.states.load(Relaxed)).add((product >> 64) as usize) }
        })
    }

    #[inline(always)]
    pub(super) fn live_block(&self, address: usize) -> Option<Loose> {
        self.block(address).filter(|block| block.state().load(Relaxed) == LIVE)
    }

    #[inline(always)]
    pub(super) fn class(&self) -> usize {
        self.class.load(Relaxed) as usize
    }

    /// The size of a live block here.
    #[inline(always)]
    pub(super) fn block_size(&self) -> Option<usize> {
        Some(self.size.load(Relaxed) as usize).filter(|&size| size > 0).or_else(|| Some(self.slab()?.block_size()))
    }

    #[inline(always)]
    pub(super) fn arena(&self) -> usize {
        self.arena.load(Relaxed) as usize
    }

    #[inline(always)]
    pub(super) fn slab(&self) -> Option<Slab> {
        let header = self.states.load(Relaxed).cast::<Header>().wrapping_sub(1);
        NonNull::new(header).filter(|_| self.reciprocal.load(Relaxed) != 0).map(Slab)
    }

    pub(super) fn set(&self, slab: Slab, arena: usize) {
        let class = slab.class();
        self.base.store(slab.base.load(Relaxed), Relaxed);
        self.states.store(slab.states().as_ptr(), Relaxed);
        self.class.store(class as u8, Relaxed);
        self.size.store(if class == LARGE { 0 } else { block_size(class) as u32 }, Relaxed);
        self.arena.store(arena as u16, Relaxed);
        self.reciprocal.store(if class == LARGE { 1 } else { u64::MAX / block_size(class) as u64 + 1 }, Relaxed);
    }

    pub(super) fn clear(&self) {
        self.reciprocal.store(0, Relaxed);
    }
}

/// Guarded by its arena's lock or, for a large block, the heap's.
#[repr(C, align(64))]
pub(super) struct Header {
    pub base: AtomicUsize,
    /// Of each block.
    size: AtomicUsize,
    /// When it last became empty.
    pub emptied_ms: AtomicU64,
    /// One bit for each word of the bitmap that is not 0.
    summary: AtomicU64,
    previous: AtomicPtr<Header>,
    next: AtomicPtr<Header>,
    node: AtomicU32,
    /// Blocks in the slab, and their number when none is out.
    free: AtomicU16,
    count: AtomicU16,
    class: AtomicU8,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Slab(NonNull<Header>);

// SAFETY: a record is all atomics.
unsafe impl Send for Slab {}

impl std::ops::Deref for Slab {
    type Target = Header;

    #[inline(always)]
    fn deref(&self) -> &Header {
        // SAFETY: records stay mapped as long as the pool, which slabs do not outlive.
        unsafe { self.0.as_ref() }
    }
}

impl Slab {
    pub(super) const fn record_size(class: usize) -> usize {
        let count = blocks_per_slab(class);
        (size_of::<Header>() + (count + 1).next_multiple_of(8) + count.div_ceil(64) * 8).next_multiple_of(64)
    }

    /// An empty slab. A record returns to this state whenever all its blocks are back.
    ///
    /// # Safety
    /// `record` is `record_size(class)` unused, zeroed bytes, aligned to 64, that live as long as the pool.
    pub(super) unsafe fn new(record: NonNull<u8>, class: usize) -> Self {
        let (slab, count) = (Self(record.cast()), blocks_per_slab(class));
        slab.class.store(class as u8, Relaxed);
        slab.count.store(count as u16, Relaxed);
        slab.free.store(count as u16, Relaxed);
        slab.summary.store(u64::MAX >> (64 - count.div_ceil(64)), Relaxed);
        for (index, word) in slab.bitmap().iter().enumerate() {
            word.store(u64::MAX >> (64 * (index + 1)).saturating_sub(count), Relaxed);
        }
        slab
    }

    pub(super) fn class(self) -> usize {
        self.class.load(Relaxed) as usize
    }

    pub(super) fn node(self) -> NodeId {
        NodeId::at(self.node.load(Relaxed) as usize)
    }

    #[inline(always)]
    pub(super) fn block_size(self) -> usize {
        self.size.load(Relaxed)
    }

    /// Of all its blocks.
    pub(super) fn bytes(self) -> usize {
        self.count.load(Relaxed) as usize * self.block_size()
    }

    pub(super) fn place(self, base: usize, extent: usize, node: NodeId) {
        self.size.store(if self.class() == LARGE { extent } else { block_size(self.class()) }, Relaxed);
        self.base.store(base, Relaxed);
        self.node.store(node.index() as u32, Relaxed);
    }

    /// Makes the slab of a large block live.
    pub(super) fn issue_whole(self) -> usize {
        self.state(0).into_iter().for_each(|state| state.store(LIVE, Relaxed));
        self.base.load(Relaxed)
    }

    #[inline(always)]
    fn count(self) -> usize {
        self.count.load(Relaxed) as usize
    }

    #[inline(always)]
    pub(super) fn is_full(self) -> bool {
        self.free.load(Relaxed) == 0
    }

    #[inline(always)]
    pub(super) fn is_empty(self) -> bool {
        self.free.load(Relaxed) as usize == self.count()
    }

    #[inline(always)]
    fn states(self) -> NonNull<AtomicU8> {
        // SAFETY: the states follow the header.
        unsafe { self.0.add(1).cast() }
    }

    pub(super) fn state(&self, index: usize) -> Option<&AtomicU8> {
        // SAFETY: there is a state for each block.
        (index < self.count()).then(|| unsafe { self.states().add(index).as_ref() })
    }

    #[inline(always)]
    fn bitmap(&self) -> &[AtomicU64] {
        // SAFETY: this is the layout that `record_size` counts.
        unsafe {
            let start = self.states().add((self.count() + 1).next_multiple_of(8)).cast();
            NonNull::slice_from_raw_parts(start, self.count().div_ceil(64)).as_ref()
        }
    }

    /// Takes up to `wanted` blocks, lowest first.
    #[inline(always)]
    pub(super) fn take(self, wanted: usize, mut receive: impl FnMut(Loose)) -> usize {
        let (base, size, bitmap) = (self.base.load(Relaxed), self.block_size(), self.bitmap());
        let (mut summary, mut taken) = (self.summary.load(Relaxed), 0);
        while summary != 0 && taken < wanted {
            let word = summary.trailing_zeros() as usize;
            let mut bits = bitmap[word].load(Relaxed);
            while bits != 0 && taken < wanted {
                let index = word * 64 + bits.trailing_zeros() as usize;
                // SAFETY: only the bits of blocks are ever set.
                receive(Loose { address: base + index * size, state: unsafe { self.states().add(index) } });
                (bits, taken) = (bits & (bits - 1), taken + 1);
            }
            bitmap[word].store(bits, Relaxed);
            summary &= !(((bits == 0) as u64) << word);
        }
        self.summary.store(summary, Relaxed);
        self.free.store(self.free.load(Relaxed) - taken as u16, Relaxed);
        taken
    }

    /// Takes back the blocks at the start of `blocks` that are its own, and gives their number.
    #[inline(always)]
    pub(super) fn put(self, blocks: &[Loose]) -> usize {
        let (first, count, bitmap) = (self.states().addr().get(), self.count(), self.bitmap());
        let (mut summary, mut free, mut used) = (self.summary.load(Relaxed), self.free.load(Relaxed), 0);
        for index in blocks.iter().map(|block| block.state.addr().get().wrapping_sub(first)).take_while(|&i| i < count)
        {
            let (word, bit) = (&bitmap[index / 64], 1 << (index % 64));
            let bits = word.load(Relaxed);
            word.store(bits | bit, Relaxed);
            // Two racing frees of one block must not make the slab look emptier than it is.
            free += (bits & bit == 0) as u16;
            (summary, used) = (summary | 1 << (index / 64), used + 1);
        }
        self.summary.store(summary, Relaxed);
        self.free.store(free, Relaxed);
        used
    }
}

/// Slabs linked through their headers. A slab is in one list at most.
#[derive(Clone, Copy, Default)]
pub(super) struct List(Option<Slab>);

fn follow(link: &AtomicPtr<Header>) -> Option<Slab> {
    NonNull::new(link.load(Relaxed)).map(Slab)
}

fn point(link: &AtomicPtr<Header>, slab: Option<Slab>) {
    link.store(slab.map_or(std::ptr::null_mut(), |slab| slab.0.as_ptr()), Relaxed);
}

impl List {
    pub(super) fn first(&self) -> Option<Slab> {
        self.0
    }

    pub(super) fn after(slab: Slab) -> Option<Slab> {
        follow(&slab.next)
    }

    pub(super) fn push(&mut self, slab: Slab) {
        point(&slab.previous, None);
        point(&slab.next, self.0);
        self.0.replace(slab).into_iter().for_each(|next| point(&next.previous, Some(slab)));
    }

    pub(super) fn remove(&mut self, slab: Slab) {
        let (previous, next) = (follow(&slab.previous), follow(&slab.next));
        next.into_iter().for_each(|next| point(&next.previous, previous));
        match previous {
            Some(previous) => point(&previous.next, next),
            None => self.0 = next,
        }
    }

    pub(super) fn pop(&mut self) -> Option<Slab> {
        self.0.inspect(|&slab| self.remove(slab))
    }
}
