//! The host memory in which a sleeping pool's contents lie.
//!
//! Fresh pinned memory takes about 400 ms for each GiB, and pinning huge pages that have been touched takes 20. So the
//! first copy out is staged, and what it has touched is pinned for the copy back and for every later one.

use crate::meta::Mapping;
use crate::source::pointer;
use std::sync::Arc;
use umpool_providers::{Access, Direction, Provider, Result, Transfer, sys};

pub(super) struct Stash {
    provider: Arc<dyn Provider>,
    /// There until the drop.
    memory: Option<Mapping>,
    start: usize,
    /// What the first copy needed. The rest is touched only if a later one needs it, and is never pinned.
    first: usize,
    is_pinned: bool,
}

impl Stash {
    pub(super) fn new(provider: &Arc<dyn Provider>, bytes: usize) -> Result<Self> {
        let first = bytes.next_multiple_of(sys::page_size());
        let memory = Mapping::bulk(first + first / 8, provider.info().access != Access::None)
            .map_err(|error| error.context("the host has no room for the pool's contents"))?;
        let start = memory.start::<u8>().as_ptr().expose_provenance();
        Ok(Self { provider: provider.clone(), memory: Some(memory), start, first, is_pinned: false })
    }

    pub(super) fn capacity(&self) -> usize {
        self.first + self.first / 8
    }

    pub(super) fn touched(&self) -> usize {
        self.first
    }

    /// Each piece's `host` is an offset into the stash.
    ///
    /// # Safety
    /// The pieces lie within the capacity. Their other sides are mapped, and nothing uses them.
    pub(super) unsafe fn copy(&mut self, pieces: &[Transfer], direction: Direction) -> Result<()> {
        if direction == Direction::FromHost && !self.is_pinned {
            // SAFETY: these are whole pages of the mapping, which `drop` unpins. Without the pin, copies are only slower.
            self.is_pinned = unsafe { self.provider.pin(pointer(self.start), self.first) }.is_ok();
        }
        let (edge, mut sides) = (if self.is_pinned { self.first } else { 0 }, [Vec::new(), Vec::new()]);
        for &Transfer { own, host, len } in pieces {
            let (below, host) = (edge.saturating_sub(host).min(len), self.start + host);
            sides[0].push(Transfer { own, host, len: below });
            sides[1].push(Transfer { own: own + below, host: host + below, len: len - below });
        }
        sides.into_iter().zip([true, false]).try_for_each(|(mut pieces, are_pinned)| {
            pieces.retain(|piece| piece.len > 0);
            // SAFETY: the caller's promise, and the pieces below the edge are pinned.
            if pieces.is_empty() { Ok(()) } else { unsafe { self.provider.transfer(&pieces, direction, are_pinned) } }
        })
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        // SAFETY: it is pinned, and every copy has returned.
        let unpin = || unsafe { self.provider.unpin(pointer(self.start)) };
        if self.is_pinned && unpin().or_else(|_| unpin()).is_err() {
            // The driver would take the next mapping at these addresses for the old pages.
            std::mem::forget(self.memory.take());
        }
    }
}
