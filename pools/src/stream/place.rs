//! The slow path of allocation: wait for a hole, gather holes, stitch, and only then grow.

use super::heap::{Heap, Role, SPAN, UNIT};
use super::lanes::{GROUPS, SHARED};
use super::order::{HOST, Pending};
use super::slabs;
use crate::fit::{LaneId, NodeId};
use crate::strategy::Request;
use umpool_providers::{Error, ErrorKind, Result, Stream};

/// One attempt to place a node or a stitched block.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub owner: LaneId,
    /// The owner if it is a slot, and otherwise the host.
    pub taker: LaneId,
    pub stream: Stream,
    pub size: usize,
    pub align: usize,
    pub may_stitch: bool,
}

pub(super) enum Placed {
    Node(NodeId),
    /// The address of a stitched block, which is already live.
    Stitched(usize),
    /// The memory is free, but behind a stream that is capturing.
    Blocked,
}

impl Heap {
    pub(super) fn alloc(&mut self, owner: LaneId, stream: Stream, request: Request) -> Result<usize> {
        let last = request.last_byte() | (UNIT - 1);
        let class = (last < SPAN).then(|| slabs::class_of(last));
        let (size, align) = match class {
            Some(class) => (slabs::slab_size(class), SPAN),
            None => (request.size.next_multiple_of(UNIT).max(SPAN), request.align.max(UNIT)),
        };
        // A graph would keep a view mapped for its whole life, so scopes do not stitch.
        let may_stitch =
            class.is_none() && !self.owners[owner as usize].role.is_scope() && align <= self.backing.granularity();
        loop {
            if let Some(address) = class.and_then(|class| self.take_small(owner, class)) {
                return Ok(address.get());
            }
            let want = Want { owner, taker: owner.min(HOST), stream, size, align, may_stitch };
            let placed = if class.is_some() { self.place_slab(owner, want) } else { self.place(owner, want) };
            match (placed?, class) {
                (Placed::Node(node), Some(class)) => self.add_slab(node, owner, class),
                (Placed::Node(node), None) => return Ok(self.issue(node, owner)),
                (Placed::Stitched(address), _) => return Ok(address),
                (Placed::Blocked, _) if owner < HOST => return self.alloc(HOST, stream, request),
                (Placed::Blocked, _) => return Err(Error::new(ErrorKind::Corruption, "a hole is in the wrong lane")),
            }
        }
    }

    fn is_waiter(&self, taker: LaneId) -> bool {
        self.waits && taker < HOST
    }

    /// Makes the taker come after `work`, by a wait if it is one that waits.
    pub(super) fn get_behind(&mut self, want: Want, work: Pending) -> Result<bool> {
        if self.order.is_after(want.taker, work) {
            return Ok(true);
        }
        let waited = self.is_waiter(want.taker) && self.order.wait(want.taker, want.stream, work)?;
        if waited && self.order.is_strained(want.taker) {
            self.owners[want.taker as usize].home = want.taker;
        }
        Ok(waited)
    }

    fn take_hole(&mut self, hole: NodeId, address: usize, want: Want) -> Result<Placed> {
        if !self.get_behind(want, self.fit[hole].tag)? {
            return Ok(Placed::Blocked);
        }
        self.adopt(hole, want.taker);
        self.fit.prepare(3)?;
        Ok(Placed::Node(self.fit.take(hole, address, want.size)))
    }

    pub(super) fn try_lane(&mut self, lane: LaneId, want: Want) -> Result<Option<Placed>> {
        let found = self.fit.search(lane, want.size, want.align);
        found.map(|(hole, address)| self.take_hole(hole, address, want)).transpose()
    }

    /// The lane in which a taker stitches and grows.
    fn lane_of(&self, taker: LaneId) -> LaneId {
        if self.is_waiter(taker) { self.groups.lane_of(taker) } else { taker }
    }

    pub(super) fn place(&mut self, owner: LaneId, want: Want) -> Result<Placed> {
        self.part_if_stalled();
        let (home, lane) = (self.owners[owner as usize].home, self.lane_of(want.taker));
        let reserve = GROUPS.contains(&lane).then_some(SHARED);
        for lane in [home].into_iter().chain((lane != home).then_some(lane)).chain(reserve) {
            if let Some(placed) = self.try_lane(lane, want)? {
                return Ok(placed);
            }
        }
        self.collect(want.owner)?;
        let is_client = self.owners[owner as usize].role == Role::Client;
        let attempt = |heap: &mut Self, by_force| match is_client {
            true => heap.place_for_client(want),
            false => heap.gather_and_place(want, by_force),
        };
        attempt(self, false).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                self.close_nurseries();
                self.join_groups();
                attempt(self, true)
            }
            _ => Err(error),
        })
    }

    fn gather_and_place(&mut self, want: Want, by_force: bool) -> Result<Placed> {
        let mut lane = if self.is_waiter(want.taker) {
            self.gather_shared(want.taker, by_force);
            SHARED
        } else {
            self.gather_ready(want.taker)?;
            want.taker
        };
        if lane == SHARED && self.groups.are_apart() {
            if let Some(placed) = self.try_lane(lane, want)? {
                return Ok(placed);
            }
            lane = self.make_room_in_group(want);
        }
        self.place_in(lane, want)
    }

    /// Takes a hole of the lane, or stitches its holes, or grows it.
    pub(super) fn place_in(&mut self, lane: LaneId, want: Want) -> Result<Placed> {
        if let Some(placed) = self.try_lane(lane, want)? {
            return Ok(placed);
        }
        if want.may_stitch
            && let Some(placed) = self.stitch(lane, want)?
        {
            return Ok(placed);
        }
        let hole = self.grow(lane, want.size, want.align, usize::MAX)?;
        self.take_hole(hole, self.fit[hole].address.next_multiple_of(want.align), want)
    }

    /// Gives back free memory whose work is done, until `keep` bytes are held.
    pub(super) fn release(&mut self, keep: usize) -> Result<()> {
        self.collect(HOST)?;
        self.return_all_cleared();
        self.close_nurseries();
        self.gather_ready(HOST)?;
        self.shrink(HOST, keep)
    }
}
