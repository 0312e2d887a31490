//! The lanes of graph scopes.
//!
//! A block that is still live when its scope starts another capture becomes an *elder*. Eager work may have used it
//! since, so its free takes the shell's careful path.

use super::heap::{Heap, Role};
use super::order::{HOST, Pending};
use crate::fit::LaneId;
use crate::scope::Watch;
use crate::{Client, Scope};
use umpool_providers::{Result, Stream, sys};

/// Who may reuse a lane's memory within a capture: a stream, its thread if it is the per-thread one, and its client.
type User = (Stream, u32, Option<Client>);

/// What one user has freed during the captures of one scope.
pub(super) struct ScopeLane {
    scope: Watch,
    user: User,
    lane: LaneId,
    /// The owner of the elders, whose home is `lane`.
    elders: Option<LaneId>,
}

fn user(stream: Stream, client: Option<Client>) -> User {
    (stream, if stream == Stream::PER_THREAD { sys::thread_id() } else { 0 }, client)
}

impl Heap {
    fn scope_lane(&self, scope: &Scope, user: User) -> Option<&ScopeLane> {
        self.scopes.iter().rev().find(|known| known.user == user && known.scope.is_of(&scope.0))
    }

    /// The owner of what a stream-ordered caller allocates in this capture.
    pub(super) fn scope_owner(&self, scope: &Scope, stream: Stream) -> Option<LaneId> {
        self.scope_lane(scope, user(stream, None)).map(|known| known.lane)
    }

    /// The owner of what it has allocated in earlier ones.
    pub(super) fn elders_owner(&self, scope: &Scope, stream: Stream) -> Option<LaneId> {
        self.scope_lane(scope, user(stream, None))?.elders
    }

    pub(super) fn open_scope(&mut self, scope: &Scope, stream: Stream, client: Option<Client>) -> Result<LaneId> {
        let user = user(stream, client);
        if let Some(known) = self.scope_lane(scope, user) {
            return Ok(known.lane);
        }
        let lane = self.open_lane(if client.is_some() { Role::ClientScope } else { Role::Scope })?;
        self.scopes.push(ScopeLane { scope: Watch::new(&scope.0), user, lane, elders: None });
        Ok(lane)
    }

    /// Makes the scope's live blocks elders, and says whether it can have any.
    pub(super) fn age_scope(&mut self, scope: &Scope) -> Result<bool> {
        let mut has_lanes = false;
        for index in 0..self.scopes.len() {
            let ScopeLane { scope: ref watch, lane, elders, .. } = self.scopes[index];
            if watch.is_of(&scope.0) {
                let elders = elders.map_or_else(|| self.open_lane(self.owners[lane as usize].role), Ok)?;
                (self.scopes[index].elders, self.owners[elders as usize].home, has_lanes) = (Some(elders), lane, true);
                self.remove_empty_slabs_of(|_, owner| owner == lane || owner == elders);
                self.transfer(lane, elders);
            }
        }
        Ok(has_lanes)
    }

    /// Takes over the memory and live blocks of each scope that is gone. Its graphs' work is done.
    ///
    /// A stream-ordered caller has ordered all other use before its frees, so the host gets them. A client has not.
    pub(super) fn close_scopes(&mut self) {
        while let Some(index) = self.scopes.iter().position(|known| known.scope.is_gone()) {
            let ScopeLane { lane, elders, .. } = self.scopes.swap_remove(index);
            if let Some(elders) = elders {
                self.transfer(elders, lane);
                self.close_lane(elders);
            }
            if self.owners[lane as usize].role == Role::ClientScope {
                self.orphan(lane);
            } else {
                self.retag_holes(self.holes_of([lane].into_iter()), HOST, Pending::default());
                self.transfer(lane, HOST);
                self.close_lane(lane);
            }
        }
    }

    pub(super) fn scope_free_bytes(&self) -> usize {
        self.bytes_in(self.scopes.iter().map(|known| known.lane))
    }
}
