//! Keeps slabs together.
//!
//! Slabs outlive the large blocks around them. Scattered, each would split a hole and spoil a page for stitching, in
//! another place on each round of a program. So they come from a few ranges that are set aside until memory is short.

use super::heap::{Heap, Owner, Role};
use super::lanes::{NURSERY, SHARED};
use super::order::{HOST, Pending};
use super::place::{Placed, Want};
use crate::fit::{LaneId, NodeId};
use umpool_providers::{ErrorKind, Result};

const RANGE: usize = 2 << 20;
/// Beyond the first, ranges take at most one part in this many of the bytes held.
const SHARE: usize = 64;
const MAX_RANGES: usize = 16;

impl Heap {
    pub(super) fn place_slab(&mut self, owner: LaneId, want: Want) -> Result<Placed> {
        // A scope's memory must return to the scope. It cannot stitch, so its large holes are kept whole.
        if self.owners[owner as usize].role.is_scope() {
            let small = self.fit.search(owner, want.size, want.align).filter(|&(hole, _)| self.fit[hole].size <= RANGE);
            let placed = self.place(if small.is_some() { owner } else { HOST }, want);
            return placed.or_else(|_| self.place(owner, want));
        }
        loop {
            let has_room = self.nurseries.len() < MAX_RANGES.min(1 + self.source.held() / SHARE / RANGE);
            match self.try_lane(NURSERY, want)? {
                Some(Placed::Node(node)) => return Ok(Placed::Node(node)),
                None if has_room && self.source.room() >= RANGE => {}
                _ => break,
            }
            // Anyone may take from the nursery, so it cannot have a client's holes.
            match self.place(want.taker, Want { size: RANGE, ..want }) {
                Ok(Placed::Node(node)) => {
                    self.nurseries.push(self.fit[node].address..self.fit[node].end());
                    self.fit.give(node, NURSERY, self.fit[node].tag);
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                _ => break,
            }
        }
        self.place(owner, want)
    }

    fn is_set_aside(&self, node: NodeId) -> bool {
        self.nurseries.iter().any(|range| range.contains(&self.fit[node].address))
    }

    /// Whether an empty slab is better kept. In a client's lane, its node would be lost to the nursery.
    pub(super) fn should_keep_slab(&self, node: NodeId, owner: LaneId) -> bool {
        // A slab that passed from one group of streams to the other would tie them.
        self.groups.are_apart() || self.owners[owner as usize].role == Role::Client && self.is_set_aside(node)
    }

    /// Where the node of an empty slab goes, and its tag there.
    pub(super) fn route_of_slab(&self, node: NodeId, owner: LaneId) -> (LaneId, Pending) {
        let Owner { home, role, .. } = self.owners[owner as usize];
        let freed_in = self.owners[home as usize].freed_in;
        if role.is_scope() || freed_in > self.source.epochs.cleared() {
            return (home, Pending::until(freed_in));
        }
        let elsewhere = if role == Role::Client { HOST } else { home };
        (if self.is_set_aside(node) { NURSERY } else { elsewhere }, self.order.all_of(owner))
    }

    /// Returns empty slabs, and all that is set aside for slabs, to the heap.
    pub(super) fn close_nurseries(&mut self) {
        self.nurseries.clear();
        self.remove_empty_slabs_of(|_, _| true);
        self.move_holes(self.fit.holes(NURSERY, 0).collect(), SHARED);
    }
}
