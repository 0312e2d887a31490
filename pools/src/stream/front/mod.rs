//! A front: what one caller has to itself. That is its slabs, and the lanes that cache its larger freed blocks.
//!
//! A slab is one node of the domain, cut into at most 64 equal blocks. Only its front takes blocks from it, and only
//! frees that the front comes after put them back. So those blocks need no tags.

pub(super) mod classes;
#[cfg(test)]
mod tests;

use super::policy::EMPTY_SLABS;
use super::terms::{Lanes, SlabId, Zone};
use crate::Block;
use crate::epochs::Epoch;
use crate::fit::{LaneId, NodeId};
use crate::ids::Table;
use classes::{CLASSES, Class};
use std::num::NonZeroU64;

/// Whose frees a front takes, which says what work may be pending on its cache.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Role {
    /// No front has this id.
    #[default]
    Vacant,
    /// Plain calls, with no work pending.
    Host,
    /// Stream-ordered calls on one stream.
    Stream,
    /// One stream of an owner-stream client.
    Client,
    /// One stream of a stream-ordered caller, in the captures of one scope.
    Scope,
    /// The same for a client.
    ClientScope,
}

impl Role {
    /// Whether its frees must be cleared.
    #[inline(always)]
    pub(super) fn is_client(self) -> bool {
        matches!(self, Self::Client | Self::ClientScope)
    }

    /// Whether others may come to take from its cache, once its work allows.
    pub(super) fn is_lender(self) -> bool {
        matches!(self, Self::Stream | Self::Client)
    }

    pub(super) fn is_scope(self) -> bool {
        matches!(self, Self::Scope | Self::ClientScope)
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Slab {
    address: usize,
    /// One bit for each block.
    free: u64,
    marked: u64,
    all: u64,
    block_size: u32,
    /// `offset * reciprocal >> 32` is a block's index.
    reciprocal: u32,
    node: NodeId,
    /// Neighbours in its class's list, while it has free blocks.
    previous: SlabId,
    next: SlabId,
    class: Class,
    zone: Zone,
}

impl Default for Slab {
    fn default() -> Self {
        let (address, free, marked, all, block_size, reciprocal, node, previous, next, class) = Default::default();
        Self { address, free, marked, all, block_size, reciprocal, node, previous, next, class, zone: Zone::Small }
    }
}

/// A live block of a slab.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Slot {
    slab: SlabId,
    index: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Front {
    role: Role,
    /// Whether nobody allocates from it any more.
    is_retired: bool,
    empty_slabs: u16,
    lanes: Lanes,
    /// Its live blocks, small and large.
    blocks: usize,
    /// For a client, the epoch of its last free.
    freed_in: Epoch,
    /// The first, which is the default id, is always full and ends every list.
    slabs: Table<SlabId, Slab>,
    /// For each class, the first slab with free blocks.
    partial: [SlabId; CLASSES],
}

impl Front {
    pub(super) fn new(role: Role, lanes: Lanes) -> Self {
        let mut front = Self { role, lanes, ..Self::default() };
        front.slabs.insert(Slab::default());
        front
    }

    #[inline(always)]
    pub(super) fn role(&self) -> Role {
        self.role
    }

    /// Where it frees to, and looks first.
    #[inline(always)]
    pub(super) fn lane(&self, zone: Zone) -> LaneId {
        self.lanes[zone]
    }

    pub(super) fn set_lane(&mut self, zone: Zone, lane: LaneId) {
        self.lanes[zone] = lane;
    }

    #[inline(always)]
    pub(super) fn is_retired(&self) -> bool {
        self.is_retired
    }

    /// From now on it only takes the frees of its live blocks.
    pub(super) fn retire(&mut self) {
        self.is_retired = true;
    }

    /// Retires it into another role and cache.
    pub(super) fn retire_as(&mut self, role: Role, lanes: Lanes) {
        (self.is_retired, self.role, self.lanes) = (true, role, lanes);
    }

    pub(super) fn has_blocks(&self) -> bool {
        self.blocks > 0
    }

    #[inline(always)]
    pub(super) fn count_in(&mut self) {
        self.blocks += 1;
    }

    #[inline(always)]
    pub(super) fn count_out(&mut self) {
        self.blocks -= 1;
    }

    pub(super) fn freed_in(&self) -> Epoch {
        self.freed_in
    }

    #[inline(always)]
    pub(super) fn note_free_in(&mut self, epoch: Epoch) {
        self.freed_in = epoch;
    }

    /// Takes a block of a slab that it has.
    #[inline(always)]
    pub(super) fn take(&mut self, class: Class) -> Option<Block> {
        let id = self.partial[class.index()];
        let slab = &mut self.slabs[id];
        let index = NonZeroU64::new(slab.free)?.trailing_zeros() as usize;
        self.empty_slabs -= (slab.free == slab.all) as u16;
        slab.free &= slab.free - 1;
        let block = Block::new(slab.address + index * slab.block_size as usize, slab.block_size as usize);
        if slab.free == 0 {
            self.unlink(id);
        }
        Some(block)
    }

    /// The place and size of the live block that starts at `address`, which lies in one of the slab's spans.
    #[inline(always)]
    pub(super) fn find(&self, id: SlabId, address: usize, marked: bool) -> Option<(Slot, usize)> {
        let slab = &self.slabs[id];
        let (offset, size) = (address - slab.address, slab.block_size as usize);
        let index = (offset * slab.reciprocal as usize) >> 32;
        let candidates = if marked { slab.marked } else { slab.all & !(slab.free | slab.marked) };
        (index * size == offset && candidates >> (index % 64) & 1 != 0)
            .then_some((Slot { slab: id, index: index as u32 }, size))
    }

    pub(super) fn flip_mark(&mut self, slot: Slot) {
        self.slabs[slot.slab].marked ^= 1 << slot.index;
    }

    /// Puts a block back. Gives its slab's node if the front has no more use for that.
    #[inline(always)]
    pub(super) fn put(&mut self, Slot { slab: id, index }: Slot) -> Option<(NodeId, Zone)> {
        let slab = &mut self.slabs[id];
        let was_full = slab.free == 0;
        slab.free |= 1 << (index % 64);
        if was_full {
            self.link(id);
        } else if slab.free == slab.all {
            self.empty_slabs += 1;
            if self.is_retired || usize::from(self.empty_slabs) > EMPTY_SLABS {
                return Some(self.remove_slab(id));
            }
        }
        None
    }

    #[inline]
    fn link(&mut self, id: SlabId) {
        let next = std::mem::replace(&mut self.partial[self.slabs[id].class.index()], id);
        (self.slabs[id].previous, self.slabs[id].next) = (SlabId::default(), next);
        self.slabs[next].previous = id;
    }

    #[inline]
    fn unlink(&mut self, id: SlabId) {
        let Slab { class, previous, next, .. } = self.slabs[id];
        self.slabs[next].previous = previous;
        if previous == SlabId::default() {
            self.partial[class.index()] = next;
        } else {
            self.slabs[previous].next = next;
        }
    }

    /// Makes a slab of a node that has the class's slab size.
    pub(super) fn add_slab(&mut self, class: Class, address: usize, node: NodeId, zone: Zone) -> SlabId {
        let (block_size, all) = (class.block_size() as u32, u64::MAX >> (64 - class.slab_size() / class.block_size()));
        let reciprocal = u32::MAX / block_size + 1;
        let slab = Slab { address, free: all, all, block_size, reciprocal, node, class, zone, ..Slab::default() };
        let id = self.slabs.insert(slab);
        self.empty_slabs += 1;
        self.link(id);
        id
    }

    #[inline(never)]
    fn remove_slab(&mut self, id: SlabId) -> (NodeId, Zone) {
        self.unlink(id);
        self.empty_slabs -= 1;
        let slab = self.slabs.remove(id);
        (slab.node, slab.zone)
    }

    fn empty(&self) -> impl Iterator<Item = SlabId> {
        self.slabs.ids().filter(|&id| self.slabs[id].all != 0 && self.slabs[id].free == self.slabs[id].all)
    }

    /// Gives up the nodes of its empty slabs.
    pub(super) fn remove_empty_slabs(&mut self) -> Vec<(NodeId, Zone)> {
        let empty: Vec<_> = self.empty().take(self.empty_slabs.into()).collect();
        empty.into_iter().map(|id| self.remove_slab(id)).collect()
    }

    /// The live blocks of one slab.
    pub(super) fn blocks_of(&self, id: SlabId) -> impl Iterator<Item = Block> + use<> {
        let Slab { address, all, free, block_size, .. } = self.slabs[id];
        let live = (0..64).filter(move |index| (all & !free) >> index & 1 != 0);
        live.map(move |index| Block::new(address + index * block_size as usize, block_size as usize))
    }

    /// The free bytes of each slab that has some, and its zone.
    pub(super) fn free_in_slabs(&self) -> impl Iterator<Item = (usize, Zone)> {
        let listed = |id: SlabId| (id != SlabId::default()).then(|| &self.slabs[id]);
        let list = move |&first| std::iter::successors(listed(first), move |slab| listed(slab.next));
        self.partial.iter().flat_map(list).map(|slab| ((slab.free.count_ones() * slab.block_size) as usize, slab.zone))
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.slabs.bytes()
    }

    /// Checks that each list has exactly the slabs of its class with free blocks, and the counts.
    pub(super) fn validate(&self) {
        let mut listed = 0;
        for (class, &first) in self.partial.iter().enumerate() {
            let (mut previous, mut id) = (SlabId::default(), first);
            while id != SlabId::default() {
                let slab = &self.slabs[id];
                assert!(slab.class.index() == class && slab.free != 0 && slab.previous == previous);
                (previous, id, listed) = (id, slab.next, listed + 1);
            }
        }
        let slabs = || self.slabs.ids().map(|id| &self.slabs[id]);
        assert_eq!(listed, slabs().filter(|slab| slab.free != 0).count());
        assert!(slabs().all(|slab| slab.free & slab.marked == 0 && (slab.free | slab.marked) & !slab.all == 0));
        assert_eq!(self.empty().count(), self.empty_slabs.into());
    }
}
