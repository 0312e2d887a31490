//! Good-fit placement in constant time (TLSF), on addresses alone.
//!
//! Each region is a chain of nodes in address order. A node is *taken* or is a *hole* in some *lane*. Lanes keep holes
//! apart that must not be mixed: a search looks in one lane, and only neighbours in the same lane merge.

use crate::ids::{Id, ids};
use crate::meta::MetaVec;
use std::ops::{Index, IndexMut};
use umpool_providers::Result;

ids! {
    /// A range of addresses in a [`Fit`].
    NodeId;
    /// A set of holes in a [`Fit`].
    LaneId;
}

/// A taken node that ends every chain and list, so that links need no test before they are followed.
const END: NodeId = NodeId(0);
const TAKEN: LaneId = LaneId(u32::MAX);
const UNUSED: LaneId = LaneId(u32::MAX - 1);
const CLASSES: usize = 256;

/// What a hole remembers of its past. A split copies it.
pub(crate) trait Tag: Copy + Default {
    fn merge(self, other: Self) -> Self;
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Node<T> {
    pub address: usize,
    pub size: usize,
    pub tag: T,
    /// Neighbours by address.
    pub below: NodeId,
    pub above: NodeId,
    /// Neighbours in a hole's class list. `older` also links unused nodes.
    newer: NodeId,
    older: NodeId,
    lane: LaneId,
    class: u8,
}

impl<T> Node<T> {
    #[inline(always)]
    pub(crate) fn end(&self) -> usize {
        self.address + self.size
    }

    pub(crate) fn is_in(&self, lane: LaneId) -> bool {
        self.lane == lane
    }

    pub(crate) fn is_whole_region(&self) -> bool {
        self.below == END && self.above == END
    }

    /// Where an aligned block of `size` would start, if it fits.
    #[inline(always)]
    pub(crate) fn place(&self, size: usize, align: usize) -> Option<usize> {
        let start = (self.address + align - 1) & !(align - 1);
        (start + size <= self.end()).then_some(start)
    }
}

#[repr(C)]
struct Lane {
    bytes: usize,
    /// One bit for each class that has holes.
    filled: [u64; CLASSES / 64],
    newest: [NodeId; CLASSES],
}

/// Eight classes for each doubling from 32 KiB up, read off a float's exponent and first mantissa bits.
#[inline(always)]
fn class_of(size: usize) -> u8 {
    const FIRST: i64 = (1023 + 15) * 8 - 1;
    (((size as i64 as f64).to_bits() >> 49) as i64 - FIRST).clamp(0, CLASSES as i64 - 1) as u8
}

impl Lane {
    /// The first class above `class` that has holes.
    #[inline(always)]
    fn next_above(&self, class: u8) -> Option<u8> {
        let mut word = class as usize / 64;
        let mut bits = self.filled[word] & (!1 << (class % 64));
        while bits == 0 {
            word += 1;
            bits = *self.filled.get(word)?;
        }
        Some((word * 64) as u8 + bits.trailing_zeros() as u8)
    }

    /// The last class up to `class` that has holes.
    #[inline]
    fn last_up_to(&self, class: u8) -> Option<u8> {
        let mut word = class as usize / 64;
        let mut bits = self.filled[word] & (u64::MAX >> (63 - class % 64));
        while bits == 0 {
            word = word.checked_sub(1)?;
            bits = self.filled[word];
        }
        Some((word * 64) as u8 + bits.ilog2() as u8)
    }
}

pub(crate) struct Fit<T> {
    nodes: MetaVec<Node<T>>,
    lanes: MetaVec<Lane>,
    unused: NodeId,
    unused_count: usize,
}

impl<T> Index<NodeId> for Fit<T> {
    type Output = Node<T>;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node<T> {
        &self.nodes[id.index()]
    }
}

impl<T> IndexMut<NodeId> for Fit<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node<T> {
        &mut self.nodes[id.index()]
    }
}

impl<T: Tag> Fit<T> {
    pub(crate) fn new() -> Result<Self> {
        let mut fit = Self { nodes: MetaVec::new(), lanes: MetaVec::new(), unused: END, unused_count: 0 };
        fit.nodes.push(Self::taken(0, 0, T::default(), END, END))?;
        Ok(fit)
    }

    pub(crate) fn add_lane(&mut self) -> Result<LaneId> {
        self.lanes.push(Lane { bytes: 0, filled: [0; _], newest: [END; _] })?;
        Ok(LaneId::at(self.lanes.len() - 1))
    }

    #[inline(always)]
    fn taken(address: usize, size: usize, tag: T, below: NodeId, above: NodeId) -> Node<T> {
        Node { address, size, tag, below, above, newer: END, older: END, lane: TAKEN, class: 0 }
    }

    /// Whether `take_front` or `add` has the one node that it may need. `take` needs two.
    #[inline(always)]
    pub(crate) fn has_spare(&self) -> bool {
        self.unused != END
    }

    /// Sets nodes aside, so that the calls that use them cannot fail.
    #[inline]
    pub(crate) fn prepare(&mut self, nodes: usize) -> Result<()> {
        while self.unused_count < nodes {
            self.nodes.push(self[END])?;
            self.discard(NodeId::at(self.nodes.len() - 1));
        }
        Ok(())
    }

    #[inline(always)]
    fn insert(&mut self, node: Node<T>) -> NodeId {
        let id = self.unused;
        assert_ne!(id, END, "`prepare` was not called");
        self.unused = self[id].older;
        self.unused_count -= 1;
        self[id] = node;
        self[node.below].above = id;
        self[node.above].below = id;
        id
    }

    #[inline(always)]
    fn discard(&mut self, id: NodeId) {
        let unused = std::mem::replace(&mut self.unused, id);
        (self[id].older, self[id].lane) = (unused, UNUSED);
        self.unused_count += 1;
    }

    #[inline(always)]
    fn list(&mut self, id: NodeId, lane_id: LaneId, class: u8) {
        let (size, lane) = (self[id].size, &mut self.lanes[lane_id.index()]);
        lane.bytes += size;
        let older = std::mem::replace(&mut lane.newest[class as usize], id);
        lane.filled[class as usize / 64] |= 1 << (class % 64);
        self[older].newer = id;
        let node = &mut self[id];
        (node.newer, node.older, node.lane, node.class) = (END, older, lane_id, class);
    }

    #[inline(always)]
    fn unlist(&mut self, id: NodeId) {
        let Node { newer, older, lane, class, size, .. } = self[id];
        self[older].newer = newer;
        let lane = &mut self.lanes[lane.index()];
        lane.bytes -= size;
        if newer == END {
            lane.newest[class as usize] = older;
            lane.filled[class as usize / 64] ^= ((older == END) as u64) << (class % 64);
        } else {
            self[newer].older = older;
        }
    }

    #[inline(always)]
    fn resize(&mut self, hole: NodeId, address: usize, size: usize) {
        let (node, class) = (&mut self[hole], class_of(size));
        let (lane, old_size, old_class) = (node.lane, node.size, node.class);
        (node.address, node.size) = (address, size);
        let bytes = &mut self.lanes[lane.index()].bytes;
        *bytes = *bytes + size - old_size;
        if old_class != class {
            self.unlist(hole);
            self.list(hole, lane, class);
        }
    }

    /// A hole of at least `size`: the newest of its own class if that is large enough, or one of the next class.
    #[inline(always)]
    pub(crate) fn find(&self, lane: LaneId, size: usize) -> Option<NodeId> {
        let (lane, class) = (&self.lanes[lane.index()], class_of(size));
        let own = lane.newest[class as usize];
        if self[own].size >= size { Some(own) } else { Some(lane.newest[lane.next_above(class)? as usize]) }
    }

    /// Like `find`, with any alignment, and it looks deeper into each class. Gives the hole and the block's address.
    pub(crate) fn search(&self, lane: LaneId, size: usize, align: usize) -> Option<(NodeId, usize)> {
        /// Bounds the time when many holes are just too small.
        const DEPTH: usize = 16;
        let mut holes = self.classes(lane, size).flat_map(|class| class.take(DEPTH));
        holes.find_map(|hole| Some((hole, self[hole].place(size, align)?)))
    }

    fn class(&self, lane: &Lane, class: u8) -> impl Iterator<Item = NodeId> {
        let real = |id| (id != END).then_some(id);
        std::iter::successors(real(lane.newest[class as usize]), move |&hole| real(self[hole].older))
    }

    fn classes(&self, lane: LaneId, size: usize) -> impl Iterator<Item = impl Iterator<Item = NodeId>> {
        let lane = &self.lanes[lane.index()];
        std::iter::successors(Some(class_of(size)), |&class| lane.next_above(class))
            .map(|class| self.class(lane, class))
    }

    /// The lane's holes, from its largest class down.
    #[inline]
    pub(crate) fn largest_first(&self, lane: LaneId) -> impl Iterator<Item = NodeId> {
        let lane = &self.lanes[lane.index()];
        let classes = std::iter::successors(lane.last_up_to(u8::MAX), |class| lane.last_up_to(class.checked_sub(1)?));
        classes.flat_map(|class| self.class(lane, class))
    }

    /// The size of all the lane's holes.
    #[inline(always)]
    pub(crate) fn bytes(&self, lane: LaneId) -> usize {
        self.lanes[lane.index()].bytes
    }

    pub(crate) fn largest(&self, lane: LaneId) -> usize {
        self.classes(lane, 0).last().and_then(|class| class.map(|hole| self[hole].size).max()).unwrap_or(0)
    }

    /// Every id, for walks that change the holes as they go. Ids that are not in use are in no lane.
    pub(crate) fn ids(&self) -> impl Iterator<Item = NodeId> + use<T> {
        (1..self.nodes.len()).map(NodeId::at)
    }

    pub(crate) fn is_taken(&self, id: NodeId) -> bool {
        self[id].lane == TAKEN
    }

    /// Takes the first `size` bytes of a hole.
    #[inline(always)]
    pub(crate) fn take_front(&mut self, hole: NodeId, size: usize) -> NodeId {
        let Node { address, size: whole, tag, below, .. } = self[hole];
        if whole == size {
            self.unlist(hole);
            self[hole].lane = TAKEN;
            return hole;
        }
        self.resize(hole, address + size, whole - size);
        self.insert(Self::taken(address, size, tag, below, hole))
    }

    /// Takes any part of a hole. What lies above that part keeps the hole's id.
    pub(crate) fn take(&mut self, hole: NodeId, address: usize, size: usize) -> NodeId {
        let (gap, lane) = (address - self[hole].address, self[hole].lane);
        if gap > 0 {
            let front = self.take_front(hole, gap);
            self.list(front, lane, class_of(gap));
        }
        self.take_front(hole, size)
    }

    /// Makes a taken node a hole, and gives the hole that it became part of.
    #[inline(always)]
    pub(crate) fn give(&mut self, id: NodeId, lane: LaneId, mut tag: T) -> NodeId {
        let Node { mut address, mut size, mut below, above, .. } = self[id];
        let joins_above = self[above].lane == lane;
        if self[below].lane == lane {
            let lower = self[below];
            (address, size, tag) = (lower.address, size + lower.size, tag.merge(lower.tag));
            if !joins_above {
                (self[below].above, self[below].tag) = (above, tag);
                self[above].below = below;
                self.discard(id);
                self.resize(below, address, size);
                return below;
            }
            self.unlist(below);
            self.discard(below);
            below = lower.below;
        } else if !joins_above {
            self[id].tag = tag;
            self.list(id, lane, class_of(size));
            return id;
        }
        let upper = &mut self[above];
        (upper.below, upper.tag, size) = (below, tag.merge(upper.tag), size + upper.size);
        self[below].above = above;
        self.discard(id);
        self.resize(above, address, size);
        above
    }

    /// Adds a region, as one taken node.
    pub(crate) fn add(&mut self, address: usize, size: usize) -> NodeId {
        self.insert(Self::taken(address, size, T::default(), END, END))
    }

    /// Makes a node of its own of the first `size` bytes of a larger taken one.
    pub(crate) fn split(&mut self, id: NodeId, size: usize) -> NodeId {
        let Node { address, size: whole, tag, below, .. } = self[id];
        (self[id].address, self[id].size) = (address + size, whole - size);
        self.insert(Self::taken(address, size, tag, below, id))
    }

    /// Extends a taken node over the taken one below it.
    pub(crate) fn extend_down(&mut self, id: NodeId) {
        let lower = self[id].below;
        let Node { address, size, below, .. } = self[lower];
        (self[id].address, self[id].size, self[id].below) = (address, self[id].size + size, below);
        self[below].above = id;
        self.discard(lower);
    }

    /// Removes a hole. What lies on each side of it becomes a region of its own.
    pub(crate) fn remove(&mut self, hole: NodeId) {
        let Node { below, above, .. } = self[hole];
        (self[below].above, self[above].below) = (END, END);
        self.unlist(hole);
        self.discard(hole);
    }

    pub(crate) fn metadata_bytes(&self) -> usize {
        self.nodes.bytes() + self.lanes.bytes()
    }

    /// Checks every link, class and total.
    pub(crate) fn validate(&self) {
        let mut listed = 0;
        for lane in (0..self.lanes.len()).map(LaneId::at) {
            let holes = || self.largest_first(lane).map(|hole| &self[hole]);
            assert!(holes().all(|hole| hole.lane == lane && hole.class == class_of(hole.size)));
            assert!(holes().all(|hole| self[hole.above].lane != lane), "two holes have not merged");
            assert_eq!(holes().map(|hole| hole.size).sum::<usize>(), self.bytes(lane));
            listed += holes().count();
        }
        assert_eq!(listed, self.ids().filter(|&id| !matches!(self[id].lane, TAKEN | UNUSED)).count());
        for id in self.ids().filter(|&id| self[id].lane != UNUSED && self[id].above != END) {
            let above = &self[self[id].above];
            assert_eq!((above.below, above.address), (id, self[id].end()));
        }
    }
}

#[cfg(test)]
mod tests;
