//! The lanes of the heap, and how holes move between them.
//!
//! Lanes 0 to 63 are the slots' own, and `HOST` is the host's. Streams that wait share one lane instead, unless they
//! would wait all the time or are in groups. An owner that does not wait has in its lane only holes that it comes
//! after.

use super::heap::{Heap, Owner, Role};
use super::order::{HOST, Pending};
use crate::fit::{LaneId, NodeId};
use umpool_providers::Result;

pub(super) const SHARED: LaneId = HOST + 1;
/// The heap's addresses that have no pages.
pub(super) const UNBACKED: LaneId = HOST + 2;
/// Addresses for views.
pub(super) const VIEW_SPACE: LaneId = HOST + 3;
/// Memory set aside for slabs.
pub(super) const NURSERY: LaneId = HOST + 4;
/// The lanes of two groups of streams that overlap.
pub(super) const GROUPS: [LaneId; 2] = [HOST + 5, HOST + 6];
/// Later lanes are those of scopes and clients.
pub(super) const FIXED_LANES: LaneId = HOST + 7;

/// Busy streams keep their own lanes for at least this many frees, unless those lanes hold much idle memory.
const PRIVATE_TICKS: u64 = 1 << 16;
const PRIVATE_BYTES: usize = 1 << 30;

impl Heap {
    /// The lanes of free memory that belongs to no scope or client.
    pub(super) fn open_lanes(&self) -> impl Iterator<Item = LaneId> + use<> {
        (0..self.order.slots()).chain([HOST, SHARED]).chain(GROUPS)
    }

    pub(super) fn holes_of(&self, lanes: impl Iterator<Item = LaneId>) -> Vec<NodeId> {
        lanes.filter(|&lane| !self.fit.is_empty(lane)).flat_map(|lane| self.fit.holes(lane, 0)).collect()
    }

    /// Moves every hole that `taker` comes after into its own lane.
    pub(super) fn gather_ready(&mut self, taker: LaneId) -> Result<()> {
        let holes = self.holes_of(self.open_lanes().filter(|&lane| lane != taker));
        if holes.iter().any(|&hole| !self.order.is_after(taker, self.fit[hole].tag)) {
            self.order.poll()?;
        }
        for hole in holes {
            let tag = self.fit[hole].tag;
            if self.order.is_after(taker, tag) {
                // Merging would make finished work look recent, so only the taker's own is remembered.
                let own = if self.order.is_after(HOST, tag) { Pending::default() } else { self.order.all_of(taker) };
                self.fit.relane(hole, taker, own);
            }
        }
        Ok(())
    }

    /// Moves holes into the shared lane, for a stream that waits. Other streams' own are left for a while.
    pub(super) fn gather_shared(&mut self, slot: LaneId, by_force: bool) {
        let others = self.holes_of((0..self.order.slots()).filter(|&lane| lane != slot));
        let is_due = self.order.clock() - self.shared_at >= PRIVATE_TICKS
            || others.iter().map(|&hole| self.fit[hole].size).sum::<usize>() > PRIVATE_BYTES;
        let mut holes = self.holes_of([HOST, slot].into_iter());
        if !others.is_empty() && (by_force || is_due) {
            self.shared_at = self.order.clock();
            self.send_streams_home();
            holes.extend(others);
        }
        self.move_holes(holes, SHARED);
    }

    pub(super) fn move_holes(&mut self, holes: Vec<NodeId>, lane: LaneId) {
        for hole in holes {
            self.fit.relane(hole, lane, self.fit[hole].tag);
        }
    }

    pub(super) fn retag_holes(&mut self, holes: Vec<NodeId>, lane: LaneId, tag: Pending) {
        holes.into_iter().for_each(|hole| _ = self.fit.relane(hole, lane, tag));
    }

    pub(super) fn bytes_in(&self, lanes: impl Iterator<Item = LaneId>) -> usize {
        self.holes_of(lanes).into_iter().map(|hole| self.fit[hole].size).sum()
    }

    /// A new owner, with a lane of its own.
    pub(super) fn open_lane(&mut self, role: Role) -> Result<LaneId> {
        let lane = self.spare_lanes.pop().map_or_else(|| self.fit.add_lane(), Ok)?;
        self.owners.resize(self.owners.len().max(lane as usize + 1), Owner::new(lane, role));
        self.owners[lane as usize] = Owner::new(lane, role);
        Ok(lane)
    }

    /// For an owner with no holes, slabs or live blocks.
    pub(super) fn close_lane(&mut self, lane: LaneId) {
        self.spare_lanes.push(lane);
    }

    /// Gives one owner's slabs and live blocks to another.
    pub(super) fn transfer(&mut self, from: LaneId, to: LaneId) {
        for id in self.fit.ids() {
            if self.fit[id].owner == from {
                self.fit[id].owner = to;
            }
        }
        self.transfer_slabs(from, to);
    }
}
