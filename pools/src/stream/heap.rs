//! The heap's state, and how a live block is made, found and given back.
//!
//! Every block has an *owner*: a stream's slot, the host, or one stream of a client or of a graph scope. An owner has
//! slabs for its small blocks, and a *home* lane to which it frees and in which it looks first.

use super::backing::Backing;
use super::clients::Clients;
use super::groups::Groups;
use super::lanes::{FIXED_LANES, SHARED};
use super::order::{HOST, Order, Pending};
use super::scopes::ScopeLane;
use super::slabs::{self, Slabs};
use super::views::Views;
use crate::Block;
use crate::epochs::Epoch;
use crate::fit::{Fit, LaneId, NodeId, Tag};
use crate::limit::MAX_SIZE;
use crate::page_map::PageMap;
use crate::params::Values;
use crate::source::Source;
use crate::strategy::{Usage, last_byte};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use umpool_providers::{Result, Stream, Streams};

/// Sizes and addresses are multiples of this, as in CUDA's driver.
pub(super) const UNIT: usize = 512;
/// Smaller blocks live in slabs. So at most one node starts in each span of this many bytes.
pub(super) const SPAN: usize = 32 << 10;

/// An entry of `starts` is 0, or one of these kinds, a mark bit and an id.
pub(super) const NODE: u32 = 1;
pub(super) const SLAB: u32 = 2;
pub(super) const VIEW: u32 = 3;
const KIND: u32 = 3;
const MARKED: u32 = 4;
const ID_SHIFT: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// A slot or the host.
    Open,
    /// A stream-ordered caller in a graph scope.
    Scope,
    Client,
    ClientScope,
}

impl Role {
    pub(super) fn is_scope(self) -> bool {
        matches!(self, Self::Scope | Self::ClientScope)
    }

    /// Whether its frees must be cleared.
    #[inline(always)]
    pub(super) fn is_client(self) -> bool {
        matches!(self, Self::Client | Self::ClientScope)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub home: LaneId,
    pub role: Role,
    /// For a client's lane, the epoch of the last free to it.
    pub freed_in: Epoch,
    /// For each class, the first slab with free blocks.
    pub slabs: [u32; slabs::CLASSES],
}

impl Owner {
    pub(super) fn new(home: LaneId, role: Role) -> Self {
        Self { home, role, freed_in: Epoch::default(), slabs: [slabs::NONE; _] }
    }
}

/// A live block.
#[derive(Clone, Copy)]
struct Found {
    kind: u32,
    id: u32,
    /// Its place in a slab.
    index: u32,
    owner: LaneId,
    size: usize,
}

pub(super) struct Heap {
    pub fit: Fit<Pending>,
    pub owners: Vec<Owner>,
    pub starts: PageMap<AtomicU32, { SPAN.ilog2() }>,
    pub slabs: Slabs,
    /// The attached stream of the last call, and its slot.
    pub recent: Option<(Stream, LaneId)>,
    live_bytes: usize,
    live_blocks: usize,
    peak_live_bytes: usize,
    /// The highest peak before the last reset.
    earlier_peak_bytes: usize,
    pub order: Order,
    /// Whether streams wait for each other's frees.
    pub waits: bool,
    /// The clock when busy streams last gave up their own lanes.
    pub shared_at: u64,
    pub groups: Groups,
    pub scopes: Vec<ScopeLane>,
    pub clients: Clients,
    pub spare_lanes: Vec<LaneId>,
    /// The ranges whose holes are in the nursery's lane.
    pub nurseries: Vec<std::ops::Range<usize>>,
    pub views: Views,
    pub backing: Backing,
    pub source: Arc<Source>,
}

impl Heap {
    pub(super) fn new(source: Arc<Source>, values: &Values, granularity: Option<usize>) -> Result<Self> {
        let home = |owner| if owner < HOST && values.cross_stream_wait { SHARED } else { owner };
        Ok(Self {
            fit: Fit::new(FIXED_LANES)?,
            owners: (0..FIXED_LANES).map(|owner| Owner::new(home(owner), Role::Open)).collect(),
            starts: PageMap::new()?,
            slabs: Slabs::new(),
            recent: None,
            live_bytes: 0,
            live_blocks: 0,
            peak_live_bytes: 0,
            earlier_peak_bytes: 0,
            order: Order::new(source.provider.clone(), values.overlap_streams),
            waits: values.cross_stream_wait,
            shared_at: 0,
            groups: Groups::new(),
            scopes: Vec::new(),
            clients: Clients::default(),
            spare_lanes: Vec::new(),
            nurseries: Vec::new(),
            views: Views::new(if values.stitch && granularity.is_some() { values.max_views as usize } else { 0 }),
            backing: Backing::new(values, granularity),
            source,
        })
    }

    /// The slot of a stream that needs no driver call.
    #[inline(always)]
    pub(super) fn quick_slot(&mut self, stream: Stream) -> Option<LaneId> {
        match self.recent {
            Some((recent, slot)) if recent == stream => Some(slot),
            _ => self.switch_to(stream),
        }
    }

    #[inline(never)]
    fn switch_to(&mut self, stream: Stream) -> Option<LaneId> {
        let slot = self.order.attached_slot(stream).filter(|_| !self.order.expects_captures())?;
        self.recent = Some((stream, slot));
        Some(slot)
    }

    #[inline(always)]
    pub(super) fn set_start(&self, address: usize, kind: u32, id: u32) {
        self.starts.get(address).into_iter().for_each(|entry| entry.store(id << ID_SHIFT | kind, Relaxed));
    }

    #[inline(always)]
    pub(super) fn count_in(&mut self, size: usize) {
        self.live_bytes += size;
        self.live_blocks += 1;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
    }

    /// Makes a taken node a live block.
    #[inline(always)]
    pub(super) fn issue(&mut self, id: NodeId, owner: LaneId) -> usize {
        let node = &mut self.fit[id];
        node.owner = owner;
        let (address, size) = (node.address, node.size);
        self.set_start(address, NODE, id);
        self.count_in(size);
        address
    }

    /// The fast path: a block from the owner's slabs or home lane, for any but a scope.
    #[inline(always)]
    pub(super) fn take(&mut self, owner: LaneId, size: usize, align: usize) -> Option<NonZeroUsize> {
        let last = last_byte(size.max(1), align, UNIT - 1)?;
        if last < SPAN {
            return self.take_small(owner, slabs::class_of(last));
        }
        if align > UNIT || last >= MAX_SIZE || !self.fit.has_spare() {
            return None;
        }
        let Some(hole) = self.fit.find(self.owners[owner as usize].home, last + 1) else {
            return self.take_view(owner, last + 1);
        };
        if !self.order.is_after(owner.min(HOST), self.fit[hole].tag) {
            return None;
        }
        let id = self.fit.take_front(hole, last + 1);
        NonZeroUsize::new(self.issue(id, owner))
    }

    #[inline(always)]
    fn find(&self, address: usize, marked: bool) -> Option<Found> {
        let entry = self.starts.get(address)?.load(Relaxed);
        let (id, mark) = (entry >> ID_SHIFT, if marked { MARKED } else { 0 });
        let found = |kind, index, owner, size| Found { kind, id, index, owner, size };
        if entry & (KIND | MARKED) == NODE | mark {
            let node = &self.fit[id];
            (node.address == address).then(|| found(NODE, 0, node.owner, node.size))
        } else if entry & KIND == SLAB {
            let slab = &self.slabs[id];
            slab.live_index(address, marked).map(|index| found(SLAB, index, slab.owner, slab.block_size()))
        } else if entry & (KIND | MARKED) == VIEW | mark {
            let view = &self.views[id];
            (view.address == address).then(|| found(VIEW, 0, view.owner, view.live_size))
        } else {
            None
        }
    }

    /// Gives a block back. `route` gets each node's old tag, and says where the node goes and with what tag.
    #[inline(always)]
    fn give(&mut self, address: usize, block: Found, mut route: impl FnMut(&mut Order, Pending) -> (LaneId, Pending)) {
        self.live_bytes -= block.size;
        self.live_blocks -= 1;
        if block.kind == SLAB {
            return self.put_small(block.id, block.index);
        }
        self.set_start(address, 0, 0);
        if block.kind == NODE {
            let (lane, tag) = route(&mut self.order, self.fit[block.id].tag);
            self.fit.give(block.id, lane, tag);
        } else {
            self.give_view(block.id, &mut route);
        }
    }

    /// Notes a free to an owner that is no slot, and gives its tag.
    #[inline(always)]
    pub(super) fn stamp(&mut self, owner: LaneId) -> Pending {
        let Owner { home, role, .. } = self.owners[owner as usize];
        if !role.is_client() {
            return Pending::default();
        }
        let epoch = self.source.epochs.stamp();
        self.owners[home as usize].freed_in = epoch;
        Pending::until(epoch)
    }

    /// The fast path: a free of a client's block, unless it is an elder and a capture is near.
    #[inline(always)]
    pub(super) fn put_owned(&mut self, address: usize) -> bool {
        let Some(block) = self.find(address, false) else { return false };
        let Owner { home, role, .. } = self.owners[block.owner as usize];
        let is_free_to_go = role.is_client() && (home == block.owner || !self.order.expects_captures());
        if is_free_to_go {
            let tag = self.stamp(block.owner);
            self.give(address, block, move |_, _| (home, tag));
        }
        is_free_to_go
    }

    /// The owner of a marked block.
    pub(super) fn owner_of(&self, address: usize) -> Option<LaneId> {
        self.find(address, true).map(|block| block.owner)
    }

    /// The fast path: a stream-ordered free by the block's own owner, which already comes after all earlier work on it.
    #[inline(always)]
    pub(super) fn put(&mut self, owner: LaneId, address: usize) -> bool {
        let Some(block) = self.find(address, false).filter(|block| block.owner == owner) else { return false };
        let tag = if owner < HOST { self.order.tick(owner) } else { Pending::default() };
        let home = self.owners[owner as usize].home;
        self.give(address, block, move |_, _| (home, tag));
        true
    }

    /// A free with no work pending on the block. Its previous owner's work may still be, so the old tag stays.
    pub(super) fn free(&mut self, address: usize) -> Option<()> {
        let block = self.find(address, false)?;
        let (home, new) = (self.owners[block.owner as usize].home, self.stamp(block.owner));
        self.give(address, block, |_, old| (home, if block.owner < HOST { old } else { new }));
        Some(())
    }

    /// A free on any stream that is not capturing. Gives `false` for a block that must wait for an event instead:
    /// one whose owner waits for no stream, or a small one of another stream's slab.
    pub(super) fn free_on(&mut self, address: usize, stream: Stream, streams: &dyn Streams) -> Result<bool> {
        let Some(block) = self.find(address, false).filter(|block| block.owner < HOST) else { return Ok(false) };
        let slot = self.order.slot_of(stream, streams)?;
        let Some(slot) = slot.filter(|&slot| slot == block.owner || block.kind != SLAB) else { return Ok(false) };
        self.order.record(slot, stream, streams)?;
        let (tag, home) = (self.order.tick(slot), self.owners[slot as usize].home);
        // A group that kept what another allocates would make that one grow without end.
        let home = if self.groups.lane_of(slot) == self.groups.lane_of(block.owner) { home } else { SHARED };
        self.give(address, block, |order, old| match slot == block.owner || order.is_after(slot, old) {
            true => (home, tag),
            false => (SHARED, tag.merge(old)),
        });
        Ok(true)
    }

    pub(super) fn mark(&mut self, address: usize, marked: bool) -> Option<usize> {
        let block = self.find(address, !marked)?;
        match block.kind {
            SLAB => self.slabs[block.id].marked ^= 1 << block.index,
            kind => self.set_start(address, kind | if marked { MARKED } else { 0 }, block.id),
        }
        Some(block.size)
    }

    /// The live blocks of the node or view that starts at `address`.
    fn blocks_from(&self, address: usize) -> Vec<Block> {
        let entry = self.starts.get(address).map_or(0, |entry| entry.load(Relaxed));
        if entry & KIND == SLAB {
            return self.slabs[entry >> ID_SHIFT].blocks().collect();
        }
        let block = self.find(address, entry & MARKED != 0);
        block.map(|block| Block::new(address, block.size)).into_iter().collect()
    }

    /// A block's start is found at once, and an interior address by a walk over the nodes.
    pub(super) fn block_at(&self, address: usize) -> Option<Block> {
        self.starts.get(address)?;
        if let Some(block) = self.find(address, false) {
            return Some(Block::new(address, block.size));
        }
        let holds =
            |&id: &NodeId| self.fit.is_taken(id) && (self.fit[id].address..self.fit[id].end()).contains(&address);
        self.blocks_from(self.fit[self.fit.ids().find(holds)?].address)
            .into_iter()
            .find(|block| block.contains(address))
    }

    pub(super) fn blocks(&self) -> Vec<Block> {
        let taken = self.fit.ids().filter(|&id| self.fit.is_taken(id));
        taken.flat_map(|id| self.blocks_from(self.fit[id].address)).collect()
    }

    pub(super) fn usage(&mut self) -> Usage {
        self.close_scopes();
        let lanes = self.open_lanes().chain(self.clients.open_lanes());
        let largest_free_bytes = lanes.map(|lane| self.fit.largest(lane)).max().unwrap_or(0);
        Usage { live_bytes: self.live_bytes, live_blocks: self.live_blocks, largest_free_bytes }
    }

    /// The most bytes that were ever live, once `more` are.
    pub(super) fn most_live_bytes(&self, more: usize) -> usize {
        self.earlier_peak_bytes.max(self.peak_live_bytes).max(self.live_bytes + more)
    }

    pub(super) fn reset_peak(&mut self) {
        self.earlier_peak_bytes = self.most_live_bytes(0);
        self.peak_live_bytes = self.live_bytes;
    }

    pub(super) fn figures(&self) -> [(&'static str, u64); 10] {
        let metadata = self.fit.metadata_bytes() + self.slabs.metadata_bytes() + self.views.metadata_bytes();
        [
            ("peak_live_bytes", self.peak_live_bytes as u64),
            ("reserved_address_bytes", self.backing.reserved_bytes() as u64),
            ("metadata_bytes", metadata as u64),
            ("views", self.views.len() as u64),
            ("views_made", self.views.made),
            ("stitched_blocks", self.views.uses),
            ("cross_stream_waits", self.order.waits),
            ("stream_groups", 1 + self.groups.are_apart() as u64),
            ("scope_free_bytes", self.scope_free_bytes() as u64),
            ("owner_free_bytes", self.bytes_in(self.clients.all_lanes()) as u64),
        ]
    }
}
