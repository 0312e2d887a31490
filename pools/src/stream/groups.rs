//! Lets busy streams overlap.
//!
//! Streams that share one lane run one after another, since each waits for the memory that the last one freed. When
//! such waits keep holding work up, the streams are dealt into two groups, each with a lane of its own. The shared lane
//! is then a reserve, which both use up before the pool grows. They join again when memory is short.

use super::heap::Heap;
use super::lanes::{GROUPS, SHARED};
use super::order::{HOST, SLOTS};
use super::place::Want;
use crate::fit::{LaneId, NodeId};

/// The stalls in a row that part the streams. Each join doubles the number, so that a tight pool settles.
const FIRST_PATIENCE: u32 = 4;
const MAX_PATIENCE: u32 = 1024;
/// Lets a small pool have two groups too.
const SPARE_BYTES: usize = 64 << 20;

pub(super) struct Groups {
    /// For each slot, `SHARED` or its group's lane.
    lanes: [LaneId; SLOTS],
    patience: u32,
}

impl Groups {
    pub(super) fn new() -> Self {
        Self { lanes: [SHARED; _], patience: FIRST_PATIENCE }
    }

    /// The lane that a slot has in common with others.
    pub(super) fn lane_of(&self, slot: LaneId) -> LaneId {
        self.lanes[slot as usize]
    }

    pub(super) fn are_apart(&self) -> bool {
        self.lanes[0] != SHARED
    }
}

impl Heap {
    /// Gives each slot the lane that it has in common with others as its home.
    pub(super) fn send_streams_home(&mut self) {
        (0..HOST).for_each(|slot| self.owners[slot as usize].home = self.groups.lane_of(slot));
    }

    /// Streams that ran one after the other go to different groups.
    pub(super) fn part_if_stalled(&mut self) {
        if self.order.stalls.in_a_row() < self.groups.patience || self.groups.are_apart() {
            return;
        }
        for (slot, lane) in self.order.slots_by_recency().into_iter().zip(GROUPS.into_iter().cycle()) {
            self.groups.lanes[slot] = lane;
        }
        self.send_streams_home();
    }

    pub(super) fn join_groups(&mut self) {
        if self.groups.are_apart() {
            self.groups = Groups { patience: MAX_PATIENCE.min(2 * self.groups.patience), ..Groups::new() };
            self.order.stalls.forget();
            self.send_streams_home();
            self.remove_empty_slabs_of(|_, _| true);
            self.move_holes(self.holes_of(GROUPS.into_iter()), SHARED);
        }
    }

    /// Readies a group for a block that fits no hole of its own or of the reserve, and gives the lane to place it in.
    ///
    /// Two groups need at most twice the peak live bytes. Much more means that memory has drifted to one of them.
    pub(super) fn make_room_in_group(&mut self, want: Want) -> LaneId {
        let group = self.groups.lane_of(want.taker);
        self.move_holes(self.holes_of([SHARED].into_iter()), group);
        let free: usize = self.fit.holes(group, self.backing.granularity()).map(|hole| self.fit[hole].size).sum();
        let growth =
            if want.may_stitch && self.views.capacity > 0 { want.size.saturating_sub(free) } else { want.size };
        let most = self.most_live_bytes(want.size).saturating_mul(9) / 4 + SPARE_BYTES;
        if self.source.held() + growth > most {
            self.join_groups();
        }
        self.groups.lane_of(want.taker)
    }

    /// Makes a hole that `taker` comes after name that stream alone, if it is in a group's lane.
    ///
    /// A hole that named a stream of the other group would pass that on to all that merge with it, and tie the groups.
    pub(super) fn adopt(&mut self, hole: NodeId, taker: LaneId) {
        if GROUPS.iter().any(|&group| self.fit[hole].is_in(group)) {
            self.fit[hole].tag = self.order.all_of(taker);
        }
    }
}
