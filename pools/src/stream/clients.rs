//! The lanes of the owner-stream contract.
//!
//! Each client has a lane for each of its streams, and frees to it. Those holes stay there until they are cleared, and
//! then go to the host's lane. Like the host, a client takes from others only memory whose work is done.

use super::heap::{Heap, Role};
use super::order::{HOST, Pending};
use super::place::{Placed, Want};
use crate::epochs::Epoch;
use crate::fit::{LaneId, NodeId};
use crate::{Client, OwnerStreamReuse};
use rustc_hash::{FxHashMap, FxHashSet};
use umpool_providers::{Result, Stream, Streams};

#[derive(Default)]
pub(super) struct Clients {
    /// By client and the id of the stream.
    lanes: FxHashMap<(Client, u64), LaneId>,
    /// Those of them whose streams are attached.
    attached: Vec<(Client, Stream, LaneId)>,
    /// The lanes of scopes that are gone. Nobody allocates in them.
    orphans: Vec<LaneId>,
    /// The last epoch whose holes have gone to the host.
    swept: Epoch,
}

impl Clients {
    #[inline(always)]
    pub(super) fn attached_lane(&self, client: Client, stream: Stream) -> Option<LaneId> {
        self.attached.iter().find(|known| (known.0, known.1) == (client, stream)).map(|known| known.2)
    }

    pub(super) fn detach(&mut self, stream: Stream) {
        self.attached.retain(|known| known.1 != stream);
    }

    /// The lanes in which their owners still allocate.
    pub(super) fn open_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.lanes.values().copied()
    }

    pub(super) fn all_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.open_lanes().chain(self.orphans.iter().copied())
    }
}

impl Heap {
    /// The client's lane for a stream that is not capturing; the host's if the stream is about to.
    pub(super) fn client_lane(&mut self, client: Client, stream: Stream, streams: &dyn Streams) -> Result<LaneId> {
        if let Some(lane) = self.clients.attached_lane(client, stream) {
            return Ok(lane);
        } else if self.order.is_announced_on(stream) {
            return Ok(HOST);
        }
        // SAFETY: the stream is alive and not capturing.
        let key = (client, unsafe { streams.identify(stream) }?);
        let lane = match self.clients.lanes.get(&key) {
            Some(&lane) => lane,
            None => self.open_client_lane(key)?,
        };
        self.clients.attached.extend(self.order.attached_slot(stream).map(|_| (client, stream, lane)));
        Ok(lane)
    }

    fn open_client_lane(&mut self, key: (Client, u64)) -> Result<LaneId> {
        self.collect(HOST)?;
        if self.clients.lanes.len() == 1 {
            self.return_all_cleared();
        }
        self.open_lane(Role::Client).inspect(|&lane| _ = self.clients.lanes.insert(key, lane))
    }

    /// Keeps all memory of a scope that is gone from everyone until it is cleared. Its graphs have written even to its
    /// holes, and a client may be reading that.
    pub(super) fn orphan(&mut self, lane: LaneId) {
        self.owners[lane as usize].role = Role::Client;
        let tag = self.stamp(lane);
        self.retag_holes(self.holes_of([lane].into_iter()), lane, tag);
        self.clients.orphans.push(lane);
    }

    /// Gives the host the memory of scopes that are gone and of frees that are cleared. `in_use` is an owner that is
    /// about to get a block.
    pub(super) fn collect(&mut self, in_use: LaneId) -> Result<()> {
        self.close_scopes();
        if self.source.reuse != OwnerStreamReuse::WhenFull {
            self.source.epochs.poll()?;
        }
        let cleared = self.source.epochs.cleared();
        if std::mem::replace(&mut self.clients.swept, cleared) < cleared {
            self.return_all_cleared();
            self.close_unused_lanes(in_use);
        }
        Ok(())
    }

    pub(super) fn return_all_cleared(&mut self) {
        self.return_cleared(self.holes_of(self.clients.all_lanes()));
    }

    fn return_cleared(&mut self, mut holes: Vec<NodeId>) {
        holes.retain(|&hole| self.fit[hole].tag.epoch() <= self.clients.swept);
        self.retag_holes(holes, HOST, Pending::default());
    }

    /// A bare stream may be gone, and its lane would then stay for ever.
    fn close_unused_lanes(&mut self, in_use: LaneId) {
        let mut unused: FxHashSet<LaneId> = self.clients.all_lanes().filter(|&lane| lane != in_use).collect();
        self.clients.attached.iter().for_each(|known| _ = unused.remove(&known.2));
        if unused.is_empty() {
            return;
        }
        let swept = self.clients.swept;
        self.remove_empty_slabs_of(|owners, owner| unused.contains(&owner) && owners[owner as usize].freed_in <= swept);
        self.fit.ids().filter(|&id| self.fit.is_taken(id)).for_each(|id| _ = unused.remove(&self.fit[id].owner));
        unused.retain(|&lane| self.fit.is_empty(lane));
        self.clients.lanes.retain(|_, lane| !unused.contains(lane));
        self.clients.orphans.retain(|lane| !unused.contains(lane));
        unused.into_iter().for_each(|lane| self.close_lane(lane));
    }

    /// Places a block that fits no hole of its client's lane.
    pub(super) fn place_for_client(&mut self, want: Want) -> Result<Placed> {
        self.gather_ready(HOST)?;
        if let Some(placed) = self.try_lane(HOST, want)? {
            return Ok(placed);
        }
        // The host's holes are lent to the lane, so that they merge and are stitched with its own.
        self.move_holes(self.holes_of([HOST].into_iter()), want.owner);
        let placed = self.borrow_from_others(want).and_then(|()| self.place_in(want.owner, want));
        // A client that is alone keeps them, and so packs its blocks as tightly as a stream-ordered caller.
        if self.clients.lanes.len() > 1 {
            self.return_cleared(self.holes_of([want.owner].into_iter()));
        }
        placed
    }

    /// Does what `owner_stream_reuse` allows to get at other owners' holes, if the pool would otherwise grow.
    fn borrow_from_others(&mut self, want: Want) -> Result<()> {
        if self.source.reuse == OwnerStreamReuse::WhenFull || self.has_room(want.owner, want) {
            return Ok(());
        }
        let mut holes = self.holes_of(self.clients.all_lanes().filter(|&lane| lane != want.owner));
        let Some(latest) = holes.iter().map(|&hole| self.fit[hole].tag.epoch()).max() else { return Ok(()) };
        let source = self.source.clone();
        let Some(event) = source.clearing()?.map_or(Ok(None), |clearing| source.epochs.cover(latest, clearing))? else {
            return Ok(());
        };
        if source.reuse == OwnerStreamReuse::Wait && !self.order.expects_captures() {
            // SAFETY: the stream is alive, and neither is capturing nor is about to.
            unsafe { event.order_before(want.stream) }?;
            self.order.waits += 1;
        } else {
            source.epochs.poll()?;
            holes.retain(|&hole| self.fit[hole].tag.epoch() <= source.epochs.cleared());
        }
        // The holes keep their epochs, since this owner's wait means nothing to the next.
        self.move_holes(holes, want.owner);
        Ok(())
    }

    /// Whether the work of this epoch is done. If not, and the setting allows it, a client sees that it will be known.
    pub(super) fn is_cleared(&self, epoch: Epoch, owner: LaneId) -> Result<bool> {
        let source = &self.source;
        if epoch > source.epochs.cleared()
            && source.reuse != OwnerStreamReuse::WhenFull
            && self.owners[owner as usize].role == Role::Client
        {
            source.clearing()?.map(|clearing| source.epochs.cover(epoch, clearing)).transpose()?;
        }
        Ok(epoch <= source.epochs.cleared())
    }
}
