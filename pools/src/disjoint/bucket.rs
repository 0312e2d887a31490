//! The slabs of one block size.

use super::{PAGE, SharedLimit};
use crate::params::Values;
use crate::source::Chunk;
use crate::{Block, BucketStats};
use std::num::NonZeroUsize;

/// A block's link is one of these while it is out, and otherwise the next free block.
const LIVE: u32 = u32::MAX;
const MARKED: u32 = u32::MAX - 1;

struct Slab {
    /// `None` in a slot that awaits reuse.
    chunk: Option<Chunk>,
    address: usize,
    links: Vec<u32>,
    first_free: u32,
    live: u32,
    /// Its place in `open`, while it is there.
    position: u32,
    /// Whether it is empty and counted in `kept`.
    is_kept: bool,
}

pub(super) struct Bucket {
    slabs: Vec<Slab>,
    /// Slabs with free blocks. Blocks come from the last.
    open: Vec<u32>,
    block_size: usize,
    /// Multiplying by this divides by `block_size`; the low half of the product tells of a remainder.
    reciprocal: u64,
    blocks_per_slab: u32,
    kept: u32,
    capacity: u32,
    allocations: u64,
    frees: u64,
    shared: Option<SharedLimit>,
    vacant: Vec<u32>,
    pub misses: u64,
    pub slab_size: usize,
    pub slab_alignment: usize,
}

impl Bucket {
    pub(super) fn new(block_size: usize, slab_alignment: usize, values: &Values, shared: Option<SharedLimit>) -> Self {
        let slab_size = block_size.max(values.slab_min_size.next_multiple_of(PAGE));
        let blocks_per_slab = (slab_size / block_size) as u32;
        Self {
            slabs: Vec::new(),
            open: Vec::new(),
            block_size,
            reciprocal: u64::MAX / block_size as u64 + 1,
            blocks_per_slab,
            kept: 0,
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

    pub(super) fn has_room(&self) -> bool {
        !self.open.is_empty()
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<NonZeroUsize> {
        let slab = &mut self.slabs[*self.open.last()? as usize];
        let index = slab.first_free as usize;
        slab.first_free = std::mem::replace(&mut slab.links[index], LIVE);
        slab.live += 1;
        if slab.live == self.blocks_per_slab {
            self.open.pop();
        }
        if std::mem::take(&mut slab.is_kept) {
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
    #[inline(always)]
    pub(super) fn put(&mut self, id: usize, address: usize) -> Option<bool> {
        let index = self.index_of(id, address, LIVE)?;
        let slab = &mut self.slabs[id];
        slab.links[index] = std::mem::replace(&mut slab.first_free, index as u32);
        if slab.live == self.blocks_per_slab {
            slab.position = self.open.len() as u32;
            self.open.push(id as u32);
        }
        slab.live -= 1;
        self.frees += 1;
        if slab.live > 0 {
            return Some(false);
        }
        slab.is_kept =
            self.kept < self.capacity && self.shared.as_ref().is_none_or(|shared| shared.charge(self.slab_size));
        self.kept += slab.is_kept as u32;
        Some(!slab.is_kept)
    }

    pub(super) fn mark(&mut self, slab: usize, address: usize, marked: bool) -> Option<usize> {
        let (from, to) = if marked { (LIVE, MARKED) } else { (MARKED, LIVE) };
        let index = self.index_of(slab, address, from)?;
        self.slabs[slab].links[index] = to;
        Some(self.block_size)
    }

    pub(super) fn add_slab(&mut self, chunk: Chunk) -> usize {
        let id = self.vacant.pop().map_or(self.slabs.len(), |id| id as usize);
        let (links, position) = ((1..=self.blocks_per_slab).collect(), self.open.len() as u32);
        let slab = Slab {
            chunk: Some(chunk),
            address: chunk.address,
            links,
            first_free: 0,
            live: 0,
            position,
            is_kept: false,
        };
        if id == self.slabs.len() {
            self.slabs.push(slab)
        } else {
            self.slabs[id] = slab
        }
        self.open.push(id as u32);
        id
    }

    pub(super) fn empty_slab(&self) -> Option<usize> {
        self.open.iter().rev().map(|&id| id as usize).find(|&id| self.slabs[id].live == 0)
    }

    pub(super) fn remove_slab(&mut self, id: usize) -> Option<Chunk> {
        let slab = &mut self.slabs[id];
        let (chunk, position) = (slab.chunk.take()?, slab.position);
        slab.links = Vec::new();
        if std::mem::take(&mut slab.is_kept) {
            self.kept -= 1;
            self.shared.iter().for_each(|shared| shared.credit(self.slab_size));
        }
        self.open.swap_remove(position as usize);
        if let Some(&moved) = self.open.get(position as usize) {
            self.slabs[moved as usize].position = position;
        }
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
        self.slabs.iter().filter_map(|slab| slab.chunk.as_ref())
    }

    pub(super) fn stats(&self) -> BucketStats {
        BucketStats {
            block_bytes: self.block_size,
            allocations: self.allocations,
            frees: self.frees,
            misses: self.misses,
            slabs_in_use: self.slabs.len() - self.vacant.len() - self.kept as usize,
            slabs_kept: self.kept as usize,
        }
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        self.shared.iter().for_each(|shared| shared.credit(self.kept as usize * self.slab_size));
    }
}
