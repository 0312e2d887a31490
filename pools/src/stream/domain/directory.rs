//! Finds the front of a stream, or of a client's stream.

use crate::Client;
use crate::stream::policy::{FRONTS_KEPT, GHOSTS};
use crate::stream::terms::FrontId;
use rustc_hash::{FxHashMap, FxHashSet};
use umpool_providers::Stream;

/// The driver's id for a stream, and the client under the owner-stream contract.
pub(super) type Name = (u64, Option<Client>);

#[derive(Default)]
pub(super) struct Directory {
    /// The last that `quickly` found, under each contract.
    recent: Option<(Stream, FrontId)>,
    recent_client: Option<(Stream, Client, FrontId)>,
    /// The last that `front` found.
    recent_name: Option<(Name, FrontId)>,
    attached: FxHashMap<Stream, u64>,
    fronts: FxHashMap<Name, FrontId>,
    names: FxHashMap<FrontId, Name>,
    clients: usize,
    /// Fronts that were closed because their streams looked dead, and how many of those have come back.
    ghosts: FxHashSet<Name>,
    comebacks: usize,
}

impl Directory {
    /// For another domain of the same pool.
    pub(super) fn sibling(&self) -> Self {
        Self { attached: self.attached.clone(), ..Self::default() }
    }

    /// The front of an attached stream, if it has one. `may_switch` is asked unless it is that of the last call.
    #[inline(always)]
    pub(super) fn quickly(
        &mut self,
        stream: Stream,
        client: Option<Client>,
        may_switch: impl FnOnce() -> bool,
    ) -> Option<FrontId> {
        match (client, self.recent, self.recent_client) {
            (None, Some((recent, front)), _) if recent == stream => Some(front),
            (Some(client), _, Some((recent, of, front))) if (recent, of) == (stream, client) => Some(front),
            _ => may_switch().then(|| self.switch_to(stream, client))?,
        }
    }

    #[inline(never)]
    fn switch_to(&mut self, stream: Stream, client: Option<Client>) -> Option<FrontId> {
        self.front((self.id_of(stream)?, client)).inspect(|&front| match client {
            Some(client) => self.recent_client = Some((stream, client, front)),
            None => self.recent = Some((stream, front)),
        })
    }

    pub(super) fn forget_recent(&mut self) {
        (self.recent, self.recent_client, self.recent_name) = (None, None, None);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.fronts.is_empty()
    }

    /// The id of an attached stream.
    #[inline]
    pub(super) fn id_of(&self, stream: Stream) -> Option<u64> {
        self.attached.get(&stream).copied()
    }

    #[inline(always)]
    pub(super) fn front(&mut self, name: Name) -> Option<FrontId> {
        self.recent_name.filter(|(recent, _)| *recent == name).map(|(_, front)| front).or_else(|| self.look_up(name))
    }

    #[inline(never)]
    fn look_up(&mut self, name: Name) -> Option<FrontId> {
        self.fronts.get(&name).copied().inspect(|&front| self.recent_name = Some((name, front)))
    }

    pub(super) fn attach(&mut self, stream: Stream, id: u64) {
        self.attached.insert(stream, id);
    }

    pub(super) fn detach(&mut self, stream: Stream) {
        self.attached.remove(&stream);
        self.forget_recent();
    }

    pub(super) fn insert(&mut self, name: Name, front: FrontId) {
        self.fronts.insert(name, front);
        self.names.insert(front, name);
        self.clients += name.1.is_some() as usize;
        self.comebacks += self.ghosts.remove(&name) as usize;
    }

    /// Forgets a front, if it has a name. With `is_a_guess`, its stream is noticed if it comes back.
    pub(super) fn remove(&mut self, front: FrontId, is_a_guess: bool) {
        let Some(name) = self.names.remove(&front) else { return };
        self.fronts.remove(&name);
        self.clients -= name.1.is_some() as usize;
        self.forget_recent();
        (self.ghosts.len() == GHOSTS).then(|| self.ghosts.clear());
        self.ghosts.extend(is_a_guess.then_some(name));
    }

    /// Whether there are more fronts than streams that are known to live.
    pub(super) fn is_crowded(&self) -> bool {
        self.fronts.len() > FRONTS_KEPT + self.attached.len() + self.comebacks
    }

    /// How many fronts are clients'.
    pub(super) fn clients(&self) -> usize {
        self.clients
    }
}
