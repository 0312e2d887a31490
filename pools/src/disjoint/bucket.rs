//! The slabs of one block size.

use crate::meta::{check_heap, no_heap};
use crate::params::PoolParams;
use crate::source::Chunk;
use crate::{Block, BucketStats, SharedLimit};
use std::hint::select_unpredictable;
use std::num::NonZeroUsize;
use umpool_providers::Result;

pub(super) const PAGE: usize = 4096;

/// A block's link is one of these while it is out, and otherwise the next free block.
const LIVE: u32 = u32::MAX;
const MARKED: u32 = u32::MAX - 1;

/// A slab with no blocks, which ends the list of open slabs.
const END: u32 = 0;

#[derive(Default)]
#[repr(align(64))]
struct Slab {
    address: usize,
    links: Box<[u32]>,
    first_free: u32,
    live: u32,
    /// Neighbours in the open list, while it is there. The first slab's `previous` means nothing.
    previous: u32,
    next: u32,
    /// Whether it is empty and counted in `kept`.
    is_kept: bool,
    /// `None` in a slot that awaits reuse.
    chunk: Option<Box<Chunk>>,
}

#[repr(C)]
pub(super) struct Bucket {
    slabs: Vec<Slab>,
    /// The list of slabs with free blocks. Blocks come from the first.
    open: u32,
    blocks_per_slab: u32,
    block_size: usize,
    /// Multiplying by this divides by `block_size`; the low half of the product tells of a remainder.
    reciprocal: u64,
    kept: u32,
    capacity: u32,
    peak_kept: u32,
    peak_in_use: u32,
    allocations: u64,
    frees: u64,
    shared: Option<SharedLimit>,
    vacant: Vec<u32>,
    pub misses: u64,
    pub slab_size: usize,
    pub slab_alignment: usize,
}

impl Bucket {
    pub(super) fn new(block_size: usize, slab_alignment: usize, params: &PoolParams) -> Self {
        let (values, shared) = (&params.values, params.shared_limit.clone());
        // No two slabs may start in one page.
        let may_be_small = params.has_small_slabs && slab_alignment == PAGE && values.slab_min_size < PAGE;
        let slab_size = block_size.max(values.slab_min_size.next_multiple_of(if may_be_small { 1 } else { PAGE }));
        let blocks_per_slab = (slab_size / block_size) as u32;
        Self {
            slabs: Vec::new(),
            open: END,
            block_size,
            reciprocal: u64::MAX / block_size as u64 + 1,
            blocks_per_slab,
            kept: 0,
            peak_kept: 0,
            peak_in_use: 0,
            capacity: if blocks_per_slab > 1 { values.capacity.min(1) } else { values.capacity },
            allocations: 0,
            frees: 0,
            shared,
            vacant: Vec::new(),
            misses: 0,
            slab_size,
            slab_alignment,
        }
    }

    /// How much of each slab the page map covers.
    pub(super) fn mapped_bytes(&self) -> usize {
        if self.blocks_per_slab > 1 { self.slab_size } else { 1 }
    }

    pub(super) fn is_small(&self) -> bool {
        self.blocks_per_slab > 1
    }

    pub(super) fn has_room(&self) -> bool {
        self.open != END
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<NonZeroUsize> {
        let slab = self.slabs.get_mut(self.open as usize)?;
        let index = slab.first_free as usize;
        slab.first_free = std::mem::replace(slab.links.get_mut(index)?, LIVE);
        slab.live += 1;
        self.open = select_unpredictable(slab.live == self.blocks_per_slab, slab.next, self.open);
        if slab.is_kept {
            slab.is_kept = false;
            self.kept -= 1;
            self.shared.iter().for_each(|shared| shared.credit(self.slab_size));
        }
        self.allocations += 1;
        NonZeroUsize::new(slab.address + index * self.block_size)
    }

    /// The index of the block that starts at `address`, if its link is `state`.
    #[inline(always)]
    fn index_of(&self, slab: usize, address: usize, state: u32) -> Option<usize> {
        let slab = self.slabs.get(slab)?;
        let offset = address.wrapping_sub(slab.address);
        let index = ((offset as u128 * self.reciprocal as u128) >> 64) as usize;
        (*slab.links.get(index)? == state && index * self.block_size == offset).then_some(index)
    }

    /// Takes a live block back. `true` means that its slab is now empty and is not to be kept.
    /// Unless `may_spare`, it refuses such a block.
    #[inline(always)]
    pub(super) fn put(&mut self, id: usize, address: usize, may_spare: bool) -> Option<bool> {
        let index = self.index_of(id, address, LIVE)?;
        let (slab, mut is_spare) = (&mut self.slabs[id], false);
        if slab.live == 1 {
            is_spare =
                self.kept >= self.capacity || self.shared.as_ref().is_some_and(|shared| !shared.charge(self.slab_size));
            if is_spare && !may_spare {
                return None;
            }
            slab.is_kept = !is_spare;
            self.kept += !is_spare as u32;
            self.peak_kept = self.peak_kept.max(self.kept);
        }
        slab.links[index] = std::mem::replace(&mut slab.first_free, index as u32);
        let (was_full, first) = (slab.live == self.blocks_per_slab, self.open);
        slab.live -= 1;
        self.frees += 1;
        // Under random frees, whether the slab was full is a coin toss, so it joins the list without a branch.
        slab.next = select_unpredictable(was_full, first, slab.next);
        self.open = select_unpredictable(was_full, id as u32, first);
        if let Some(second) = self.slabs.get_mut(select_unpredictable(was_full, first, END) as usize) {
            second.previous = id as u32;
        }
        Some(is_spare)
    }

    pub(super) fn mark(&mut self, slab: usize, address: usize, marked: bool) -> Option<usize> {
        let (from, to) = if marked { (LIVE, MARKED) } else { (MARKED, LIVE) };
        let index = self.index_of(slab, address, from)?;
        self.slabs[slab].links[index] = to;
        Some(self.block_size)
    }

    /// Makes room in the lists for one more slab, so that a full heap is an error, and a free needs none.
    pub(super) fn prepare(&mut self) -> Result<()> {
        let more = self.slabs.len() + 2 - self.vacant.len();
        self.slabs
            .try_reserve(2)
            .and_then(|()| self.vacant.try_reserve(more))
            .map_err(|_| no_heap())
            .and_then(|()| check_heap())
    }

    pub(super) fn add_slab(&mut self, chunk: Chunk) -> usize {
        let id = self.vacant.pop().map_or(self.slabs.len().max(1), |id| id as usize);
        self.slabs.resize_with(self.slabs.len().max(id + 1), Slab::default);
        let (links, next) = ((1..=self.blocks_per_slab).collect(), std::mem::replace(&mut self.open, id as u32));
        self.slabs[id] = Slab { chunk: Some(chunk.into()), address: chunk.address, links, next, ..Slab::default() };
        self.slabs[next as usize].previous = id as u32;
        // A slab is added only when all are in use, so this is where the peak is reached.
        self.peak_in_use = self.peak_in_use.max(self.stats().slabs_in_use as u32);
        id
    }

    pub(super) fn empty_slab_from(&self, first: usize) -> Option<usize> {
        (first..self.slabs.len()).find(|&id| self.slabs[id].live == 0 && self.slabs[id].chunk.is_some())
    }

    pub(super) fn remove_slab(&mut self, id: usize) -> Option<Chunk> {
        let Slab { chunk, previous, next, is_kept, .. } = std::mem::take(&mut self.slabs[id]);
        let chunk = *chunk?;
        if is_kept {
            self.kept -= 1;
            self.shared.iter().for_each(|shared| shared.credit(self.slab_size));
        }
        self.slabs[next as usize].previous = previous;
        *(if self.open == id as u32 { &mut self.open } else { &mut self.slabs[previous as usize].next }) = next;
        self.vacant.push(id as u32);
        Some(chunk)
    }

    pub(super) fn block_at(&self, slab: usize, address: usize) -> Option<Block> {
        let slab = self.slabs.get(slab)?;
        let index = address.checked_sub(slab.address)? / self.block_size;
        (*slab.links.get(index)? >= MARKED).then(|| Block::new(slab.address + index * self.block_size, self.block_size))
    }

    /// Finds an address deep inside a slab of one block, which the page map does not cover.
    pub(super) fn search_single_blocks(&self, address: usize) -> Option<Block> {
        (0..self.slabs.len()).take_while(|_| self.blocks_per_slab == 1).find_map(|slab| self.block_at(slab, address))
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.slabs.iter().flat_map(|slab| {
            let out = slab.links.iter().enumerate().filter(|(_, link)| **link >= MARKED);
            out.map(|(index, _)| Block::new(slab.address + index * self.block_size, self.block_size))
        })
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.slabs.iter().filter_map(|slab| slab.chunk.as_deref())
    }

    pub(super) fn stats(&self) -> BucketStats {
        BucketStats {
            block_bytes: self.block_size,
            allocations: self.allocations,
            frees: self.frees,
            misses: self.misses,
            slabs_in_use: self.slabs.len().saturating_sub(1) - self.vacant.len() - self.kept as usize,
            slabs_kept: self.kept as usize,
            peak_slabs_in_use: self.peak_in_use as usize,
            peak_slabs_kept: self.peak_kept as usize,
        }
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        self.shared.iter().for_each(|shared| shared.credit(self.kept as usize * self.slab_size));
    }
}
