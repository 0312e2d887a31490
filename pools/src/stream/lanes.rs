//! The lanes of the heap, and how holes move between them.
//!
//! Lanes 0 to 63 are the slots' own, and `HOST` is the host's. Streams that wait share one lane instead, unless they
//! would wait all the time or are in groups. An owner that does not wait has in its lane only holes that it comes
//! after.

use super::heap::{Heap, Owner};
use super::order::{HOST, Pending};
use super::slabs;
use crate::Scope;
use crate::fit::{LaneId, NodeId};
use crate::scope::Watch;
use umpool_providers::{Result, Stream};

pub(super) const SHARED: LaneId = HOST + 1;
/// The heap's addresses that have no pages.
pub(super) const UNBACKED: LaneId = HOST + 2;
/// Addresses for views.
pub(super) const VIEW_SPACE: LaneId = HOST + 3;
/// Memory set aside for slabs.
pub(super) const NURSERY: LaneId = HOST + 4;
/// The lanes of two groups of streams that overlap.
pub(super) const GROUPS: [LaneId; 2] = [HOST + 5, HOST + 6];
/// Later lanes are those of scopes.
pub(super) const FIXED_LANES: LaneId = HOST + 7;

/// Busy streams keep their own lanes for at least this many frees, unless those lanes hold much idle memory.
const PRIVATE_TICKS: u64 = 1 << 16;
const PRIVATE_BYTES: usize = 1 << 30;

/// What one stream has freed during the captures of one scope.
pub(super) struct ScopeLane {
    scope: Watch,
    stream: Stream,
    lane: LaneId,
}

impl Heap {
    /// The lanes of free memory that belongs to no scope.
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

    pub(super) fn scope_owner(&self, scope: &Scope, stream: Stream) -> Option<LaneId> {
        self.scopes
            .iter()
            .rev()
            .find(|known| known.stream == stream && known.scope.is_of(&scope.0))
            .map(|known| known.lane)
    }

    pub(super) fn open_scope(&mut self, scope: &Scope, stream: Stream) -> Result<LaneId> {
        if let Some(lane) = self.scope_owner(scope, stream) {
            return Ok(lane);
        }
        let lane = self.spare_lanes.pop().map_or_else(|| self.fit.add_lane(), Ok)?;
        if lane as usize == self.owners.len() {
            self.owners.push(Owner { home: lane, slabs: [slabs::NONE; _] });
        }
        self.scopes.push(ScopeLane { scope: Watch::new(&scope.0), stream, lane });
        Ok(lane)
    }

    /// Gives the host the memory and live blocks of each scope that is gone. Its graphs' work is done.
    pub(super) fn close_scopes(&mut self) {
        while let Some(index) = self.scopes.iter().position(|known| known.scope.is_gone()) {
            let lane = self.scopes.swap_remove(index).lane;
            for hole in self.holes_of([lane].into_iter()) {
                self.fit.relane(hole, HOST, Pending::default());
            }
            for id in self.fit.ids() {
                if self.fit[id].owner == lane {
                    self.fit[id].owner = HOST;
                }
            }
            self.transfer_slabs(lane, HOST);
            self.spare_lanes.push(lane);
        }
    }

    pub(super) fn scope_free_bytes(&self) -> usize {
        self.holes_of(self.scopes.iter().map(|known| known.lane)).into_iter().map(|hole| self.fit[hole].size).sum()
    }
}
