//! Small blocks. A slab is one node of the heap, cut into at most 64 equal blocks.
//!
//! Only its owner takes blocks from it, and only frees that the owner comes after put them back. So blocks need no tags.

use super::heap::{Heap, Owner, SLAB, SPAN, UNIT};
use crate::Block;
use crate::fit::{LaneId, NodeId};
use std::num::NonZeroUsize;

pub(super) const CLASSES: usize = 20;
/// The id of a slab that is always full, and ends every list.
pub(super) const NONE: u32 = 0;

/// Steps of one unit up to eight, then four for each doubling.
const fn block_size(class: usize) -> usize {
    UNIT * if class < 8 { class + 1 } else { (5 + class % 4) << (class / 4 - 1) }
}

pub(super) fn slab_size(class: usize) -> usize {
    (block_size(class) * 8).max(2 * SPAN).min(block_size(class) * 64).next_multiple_of(SPAN)
}

#[inline(always)]
pub(super) fn class_of(last_byte: usize) -> usize {
    static TABLE: [u8; SPAN / UNIT] = {
        let (mut table, mut index, mut class) = ([0; _], 0, 0);
        while index < SPAN / UNIT {
            class += (block_size(class) <= index * UNIT) as usize;
            table[index] = class as u8;
            index += 1;
        }
        table
    };
    TABLE[last_byte / UNIT % TABLE.len()] as usize
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Slab {
    address: usize,
    /// One bit for each block.
    free: u64,
    pub marked: u64,
    all: u64,
    block_size: u32,
    /// `offset * reciprocal >> 32` is a block's index.
    reciprocal: u32,
    node: NodeId,
    /// Neighbours in the owner's list, while it has free blocks.
    previous: u32,
    next: u32,
    pub owner: LaneId,
    class: u8,
}

impl Slab {
    #[inline(always)]
    pub(super) fn block_size(&self) -> usize {
        self.block_size as usize
    }

    /// The index of the live block that starts at `address`, which lies in one of the slab's spans.
    #[inline(always)]
    pub(super) fn live_index(&self, address: usize, marked: bool) -> Option<u32> {
        let offset = address - self.address;
        let index = (offset * self.reciprocal as usize) >> 32;
        let candidates = if marked { self.marked } else { self.all & !(self.free | self.marked) };
        (index * self.block_size() == offset && candidates >> (index % 64) & 1 != 0).then_some(index as u32)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        let live = (0..64).filter(|index| (self.all & !self.free) >> index & 1 != 0);
        live.map(|index| Block::new(self.address + index * self.block_size(), self.block_size()))
    }
}

pub(super) struct Slabs {
    records: Vec<Slab>,
    vacant: Vec<u32>,
}

impl Slabs {
    pub(super) fn new() -> Self {
        Self { records: vec![Slab::default()], vacant: Vec::new() }
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        size_of_val(&*self.records)
    }
}

impl std::ops::Index<u32> for Slabs {
    type Output = Slab;

    #[inline(always)]
    fn index(&self, id: u32) -> &Slab {
        &self.records[id as usize]
    }
}

impl std::ops::IndexMut<u32> for Slabs {
    #[inline(always)]
    fn index_mut(&mut self, id: u32) -> &mut Slab {
        &mut self.records[id as usize]
    }
}

impl Heap {
    #[inline(always)]
    pub(super) fn take_small(&mut self, owner: LaneId, class: usize) -> Option<NonZeroUsize> {
        let id = self.owners[owner as usize].slabs[class];
        let slab = &mut self.slabs[id];
        let index = std::num::NonZeroU64::new(slab.free)?.trailing_zeros() as usize;
        slab.free &= slab.free - 1;
        let (address, size) = (slab.address + index * slab.block_size(), slab.block_size());
        if slab.free == 0 {
            self.unlink(id);
        }
        self.count_in(size);
        NonZeroUsize::new(address)
    }

    #[inline(always)]
    pub(super) fn put_small(&mut self, id: u32, index: u32) {
        let slab = &mut self.slabs[id];
        let was_full = slab.free == 0;
        slab.free |= 1 << (index % 64);
        if was_full {
            self.link(id);
        } else if slab.free == slab.all && (slab.previous | slab.next) != NONE {
            // An owner's only slab of a class stays, so that one block going back and forth costs nothing.
            self.shed_slab(id);
        }
    }

    #[inline(never)]
    fn shed_slab(&mut self, id: u32) {
        if !self.should_keep_slab(self.slabs[id].node, self.slabs[id].owner) {
            self.remove_slab(id);
        }
    }

    #[inline]
    fn link(&mut self, id: u32) {
        let Slab { owner, class, .. } = self.slabs[id];
        let next = std::mem::replace(&mut self.owners[owner as usize].slabs[class as usize], id);
        (self.slabs[id].previous, self.slabs[id].next) = (NONE, next);
        self.slabs[next].previous = id;
    }

    #[inline]
    fn unlink(&mut self, id: u32) {
        let Slab { owner, class, previous, next, .. } = self.slabs[id];
        self.slabs[next].previous = previous;
        match previous {
            NONE => self.owners[owner as usize].slabs[class as usize] = next,
            _ => self.slabs[previous].next = next,
        }
    }

    fn set_spans(&self, node: NodeId, kind: u32, id: u32) {
        (self.fit[node].address..self.fit[node].end()).step_by(SPAN).for_each(|span| self.set_start(span, kind, id));
    }

    pub(super) fn add_slab(&mut self, node: NodeId, owner: LaneId, class: usize) {
        let (size, address) = (block_size(class), self.fit[node].address);
        let all = u64::MAX >> (64 - slab_size(class) / size);
        let (block_size, reciprocal) = (size as u32, u32::MAX / size as u32 + 1);
        let id = self.slabs.vacant.pop().unwrap_or_else(|| {
            self.slabs.records.push(Slab::default());
            self.slabs.records.len() as u32 - 1
        });
        self.slabs[id] = Slab {
            address,
            free: all,
            all,
            block_size,
            reciprocal,
            node,
            owner,
            class: class as u8,
            ..Slab::default()
        };
        self.fit[node].owner = owner;
        self.set_spans(node, SLAB, id);
        self.link(id);
    }

    fn remove_slab(&mut self, id: u32) {
        self.unlink(id);
        let Slab { node, owner, .. } = std::mem::take(&mut self.slabs[id]);
        self.set_spans(node, 0, 0);
        self.slabs.vacant.push(id);
        let (lane, tag) = self.route_of_slab(node, owner);
        self.fit.give(node, lane, tag);
    }

    pub(super) fn remove_empty_slabs_of(&mut self, is_chosen: impl Fn(&[Owner], LaneId) -> bool) {
        for id in 1..self.slabs.records.len() as u32 {
            let Slab { owner, free, all, .. } = self.slabs[id];
            if all != 0 && free == all && is_chosen(&self.owners, owner) {
                self.remove_slab(id);
            }
        }
    }

    pub(super) fn transfer_slabs(&mut self, from: LaneId, to: LaneId) {
        for id in 1..self.slabs.records.len() as u32 {
            let Slab { owner, free, all, .. } = self.slabs[id];
            if owner == from && all != 0 {
                (free != 0).then(|| self.unlink(id));
                self.slabs[id].owner = to;
                (free != 0).then(|| self.link(id));
            }
        }
    }
}
