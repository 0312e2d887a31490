//! The slow path of allocation: wait for a hole, gather holes, stitch, and only then grow.

use super::heap::{Heap, SPAN, UNIT};
use super::lanes::{FIXED_LANES, SHARED};
use super::order::{HOST, Pending};
use super::slabs;
use crate::fit::{LaneId, NodeId};
use crate::strategy::Request;
use umpool_providers::{Error, ErrorKind, Result, Stream};

/// One attempt to place a node or a stitched block.
#[derive(Clone, Copy)]
pub(super) struct Want {
    /// A slot, or the host.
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
        let may_stitch = class.is_none() && owner < FIXED_LANES && align <= self.backing.granularity();
        loop {
            if let Some(address) = class.and_then(|class| self.take_small(owner, class)) {
                return Ok(address.get());
            }
            let want = Want { taker: owner.min(HOST), stream, size, align, may_stitch };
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

    pub(super) fn try_lane(&mut self, lane: LaneId, want: Want) -> Result<Option<Placed>> {
        let Some((hole, address)) = self.fit.search(lane, want.size, want.align) else { return Ok(None) };
        if !self.get_behind(want, self.fit[hole].tag)? {
            return Ok(Some(Placed::Blocked));
        }
        self.fit.prepare(3)?;
        Ok(Some(Placed::Node(self.fit.take(hole, address, want.size))))
    }

    pub(super) fn place(&mut self, owner: LaneId, want: Want) -> Result<Placed> {
        let (home, lane) =
            (self.owners[owner as usize].home, if self.is_waiter(want.taker) { SHARED } else { want.taker });
        for lane in [home].into_iter().chain((lane != home).then_some(lane)) {
            if let Some(placed) = self.try_lane(lane, want)? {
                return Ok(placed);
            }
        }
        self.close_scopes();
        self.gather_and_place(lane, want, false).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                self.close_nurseries();
                self.gather_and_place(lane, want, true)
            }
            _ => Err(error),
        })
    }

    fn gather_and_place(&mut self, lane: LaneId, want: Want, by_force: bool) -> Result<Placed> {
        if lane == SHARED {
            self.gather_shared(want.taker, by_force)
        } else {
            self.gather_ready(want.taker)?
        }
        if let Some(placed) = self.try_lane(lane, want)? {
            return Ok(placed);
        }
        if want.may_stitch
            && let Some(placed) = self.stitch(lane, want)?
        {
            return Ok(placed);
        }
        let hole = self.grow(lane, want.size, want.align, usize::MAX)?;
        let address = self.fit[hole].address.next_multiple_of(want.align);
        if !self.get_behind(want, self.fit[hole].tag)? {
            return Ok(Placed::Blocked);
        }
        self.fit.prepare(3)?;
        Ok(Placed::Node(self.fit.take(hole, address, want.size)))
    }

    /// Gives back free memory whose work is done, until `keep` bytes are held.
    pub(super) fn release(&mut self, keep: usize) -> Result<()> {
        self.close_scopes();
        self.close_nurseries();
        self.gather_ready(HOST)?;
        self.shrink(HOST, keep)
    }
}
