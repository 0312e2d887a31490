//! A domain's fronts, the lanes of their caches, and which of those may have holes.

use crate::fit::{LaneId, NodeId};
use crate::ids::{Id, Table};
use crate::stream::front::{Front, Role};
use crate::stream::terms::{Fit, FrontId, Lanes, Pending, Zone, Zoned};
use std::collections::VecDeque;
use umpool_providers::{Error, ErrorKind, Result};

/// What stays with an id from one front to the next.
#[derive(Clone, Copy)]
struct Place {
    /// The front's own lanes. A scope's later fronts, and a dead scope's, use another's instead.
    lanes: Lanes,
    /// Whether the front is in the zone's queue, or never needs to be.
    is_queued: Zoned<bool>,
}

pub(super) struct Fronts {
    table: Table<FrontId, Front>,
    places: Vec<Place>,
    /// Each stream or client whose cache has holes is here, and some whose cache has none.
    queues: Zoned<VecDeque<FrontId>>,
    cursor: FrontId,
}

impl std::ops::Index<FrontId> for Fronts {
    type Output = Front;

    #[inline(always)]
    fn index(&self, id: FrontId) -> &Front {
        &self.table[id]
    }
}

impl std::ops::IndexMut<FrontId> for Fronts {
    #[inline(always)]
    fn index_mut(&mut self, id: FrontId) -> &mut Front {
        &mut self.table[id]
    }
}

impl Fronts {
    pub(super) fn new() -> Self {
        Self { table: Table::new(), places: Vec::new(), queues: Zoned::default(), cursor: FrontId::HOST }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = FrontId> + use<> {
        self.table.ids()
    }

    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// Each id in turn, round and round.
    pub(super) fn next_in_turn(&mut self) -> FrontId {
        self.cursor = self.table.after(self.cursor);
        self.cursor
    }

    /// Opens a front with a cache of its own, or one that uses the cache of `keeper`.
    pub(super) fn open(&mut self, fit: &mut Fit, role: Role, keeper: Option<FrontId>) -> Result<FrontId> {
        if self.len() == FrontId::COUNT {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                "too many streams and graph scopes have memory of their own",
            ));
        } else if self.len() == self.places.len() {
            self.places.push(Place { lanes: Zoned([fit.add_lane()?, fit.add_lane()?]), is_queued: Zoned::default() });
        }
        let id = self.table.insert(Front::default());
        self.table[id] = Front::new(role, self.places[keeper.unwrap_or(id).index()].lanes);
        self.places[id.index()].is_queued = Zoned([!role.is_lender(); 2]);
        Ok(id)
    }

    /// For a front with no blocks, slabs or holes.
    pub(super) fn close(&mut self, id: FrontId) {
        self.table.remove(id);
    }

    /// Retires a front of a scope that is gone: as a client with its own cache, or as a part of the host.
    pub(super) fn orphan(&mut self, id: FrontId, role: Role) {
        self.table[id].retire_as(role, self.places[if role == Role::Host { FrontId::HOST } else { id }.index()].lanes);
        self.places[id.index()].is_queued = Zoned([!role.is_lender(); 2]);
    }

    /// The lane that is the front's own, whether or not it uses it.
    pub(super) fn own_lane(&self, id: FrontId, zone: Zone) -> LaneId {
        self.places[id.index()].lanes[zone]
    }

    /// Makes a taken node a hole in a front's cache.
    #[inline(always)]
    pub(super) fn give(&mut self, fit: &mut Fit, to: FrontId, zone: Zone, node: NodeId, tag: Pending) {
        fit.give(node, self.table[to].lane(zone), tag);
        if !self.places[to.index()].is_queued[zone] {
            self.enqueue(to, zone);
        }
    }

    /// Moves a hole to a front's cache.
    pub(super) fn pass(&mut self, fit: &mut Fit, to: FrontId, zone: Zone, hole: NodeId, tag: Pending) {
        let node = fit.take_front(hole, fit[hole].size);
        self.give(fit, to, zone, node, tag);
    }

    #[cold]
    fn enqueue(&mut self, id: FrontId, zone: Zone) {
        if !std::mem::replace(&mut self.places[id.index()].is_queued[zone], true) {
            self.queues[zone].push_back(id);
        }
    }

    /// Trades two fronts' caches of one zone, in constant time. Neither is the host's or a scope's.
    pub(super) fn swap(&mut self, a: FrontId, b: FrontId, zone: Zone) {
        for (id, lane) in [(a, self.own_lane(b, zone)), (b, self.own_lane(a, zone))] {
            self.places[id.index()].lanes[zone] = lane;
            self.table[id].set_lane(zone, lane);
            self.enqueue(id, zone);
        }
    }

    /// Up to `most` streams and clients whose caches have holes. The next call goes on with the others.
    pub(super) fn lenders(&mut self, fit: &Fit, zone: Zone, most: usize) -> Vec<FrontId> {
        let (mut found, queue) = (Vec::new(), &mut self.queues[zone]);
        while found.len() < most
            && let Some(id) = queue.pop_front()
        {
            // The id may have passed to another front since it was queued.
            let front = &self.table[id];
            if front.role().is_lender() && fit.bytes(front.lane(zone)) > 0 {
                found.push(id);
            } else if front.role().is_lender() {
                self.places[id.index()].is_queued[zone] = false;
            }
        }
        found.sort_unstable_by_key(|id| id.index());
        found.dedup();
        queue.extend(&found);
        found
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.table.bytes() + size_of_val(&*self.places) + self.ids().map(|id| self[id].metadata_bytes()).sum::<usize>()
    }

    /// Checks each front, and that no hole is out of reach.
    pub(super) fn validate(&self, fit: &Fit) {
        for (id, zone) in self.ids().flat_map(|id| Zone::ALL.map(|zone| (id, zone))) {
            let (front, own) = (&self[id], self.own_lane(id, zone));
            assert!(fit.bytes(own) == 0 || front.role() != Role::Vacant && front.lane(zone) == own);
            assert!(fit.bytes(own) == 0 || !front.role().is_lender() || self.queues[zone].contains(&id));
        }
        self.ids().for_each(|id| self[id].validate());
    }
}
