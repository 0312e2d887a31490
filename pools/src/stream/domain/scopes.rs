//! Which fronts belong to which graph scope.
//!
//! When a scope starts another capture, its fronts with live blocks retire, and those blocks are *elders*. Eager work
//! may have used them since, so their frees take the shell's careful path.

use crate::scope::Watch;
use crate::stream::terms::FrontId;
use crate::{Client, Scope};
use umpool_providers::{Stream, sys};

/// Who may reuse a cache within a capture: a stream, its thread if it is the per-thread one, and its client.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct User(Stream, u32, Option<Client>);

impl User {
    pub(super) fn new(stream: Stream, client: Option<Client>) -> Self {
        Self(stream, if stream == Stream::PER_THREAD { sys::thread_id() } else { 0 }, client)
    }
}

struct Record {
    scope: Watch,
    user: User,
    /// Oldest first. All use the cache of the first, and all but the last are retired.
    fronts: Vec<FrontId>,
}

#[derive(Default)]
pub(super) struct Scopes {
    records: Vec<Record>,
    cursor: usize,
}

impl Scopes {
    /// The fronts of one user of a scope.
    pub(super) fn fronts(&self, scope: &Scope, user: User) -> &[FrontId] {
        self.position(scope, user).map_or(&[], |index| &self.records[index].fronts)
    }

    fn position(&self, scope: &Scope, user: User) -> Option<usize> {
        self.records.iter().rposition(|known| known.user == user && known.scope.is_of(&scope.0))
    }

    pub(super) fn add(&mut self, scope: &Scope, user: User, front: FrontId) {
        match self.position(scope, user) {
            Some(index) => self.records[index].fronts.push(front),
            None => self.records.push(Record { scope: Watch::new(&scope.0), user, fronts: vec![front] }),
        }
    }

    /// The fronts of each user of a scope.
    pub(super) fn users_of(&mut self, scope: &Scope) -> impl Iterator<Item = &mut Vec<FrontId>> {
        self.records.iter_mut().filter(|known| known.scope.is_of(&scope.0)).map(|known| &mut known.fronts)
    }

    /// Looks at the next `most` records, and removes those of scopes that are gone. Gives the fronts of each.
    pub(super) fn remove_gone(&mut self, most: usize) -> Vec<Vec<FrontId>> {
        let mut gone = Vec::new();
        if most >= self.records.len() {
            self.cursor = 0;
        }
        for _ in 0..most.min(self.records.len()) {
            self.cursor = self.cursor.checked_sub(1).unwrap_or(self.records.len() - 1);
            if self.records[self.cursor].scope.is_gone() {
                gone.push(self.records.swap_remove(self.cursor).fronts);
            }
        }
        gone
    }
}
