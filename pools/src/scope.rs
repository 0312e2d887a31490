//! Scopes own the memory of captured graphs.

use std::sync::{Arc, Weak};
use umpool_providers::Keep;

/// The owner of the blocks that are allocated during graph capture.
///
/// A replay uses those addresses again, so they go to nobody outside the scope until every clone of this handle and
/// every graph captured in it is gone. Graphs that share a scope share its memory, and must not run at the same time.
#[derive(Clone, Debug)]
pub struct Scope(pub(crate) Keep);

impl Scope {
    /// A scope with no blocks yet.
    pub fn new() -> Self {
        Self(Arc::new(()))
    }
}

impl Default for Scope {
    fn default() -> Self {
        Self::new()
    }
}

/// Tells when every clone of a token is gone.
#[derive(Clone)]
pub(crate) struct Watch(Weak<dyn std::any::Any + Send + Sync>);

impl Watch {
    pub(crate) fn new(token: &Keep) -> Self {
        Self(Arc::downgrade(token))
    }

    pub(crate) fn is_of(&self, token: &Keep) -> bool {
        std::ptr::addr_eq(self.0.as_ptr(), Arc::as_ptr(token))
    }

    pub(crate) fn is_gone(&self) -> bool {
        let gone = self.0.strong_count() == 0;
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        gone
    }

    pub(crate) fn token(&self) -> Option<Keep> {
        self.0.upgrade()
    }
}
