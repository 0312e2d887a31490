//! The contents of a sleeping pool: which bytes were saved, and where in the stash they are.

use super::stash::Stash;
use crate::Block;
use std::ops::Range;
use std::sync::Arc;
use umpool_providers::{Direction, Provider, Result, Transfer, checker};

#[derive(Default)]
pub(super) struct Saved {
    stash: Option<Stash>,
    /// In address order.
    pieces: Vec<Transfer>,
}

/// The bytes of some blocks, in order, as ranges that do not touch.
fn merged(mut blocks: Vec<Block>) -> Vec<Range<usize>> {
    blocks.sort_unstable();
    let mut ranges = Vec::<Range<usize>>::new();
    for Block { address, size } in blocks {
        match ranges.last_mut().filter(|last| address <= last.end) {
            Some(last) => last.end = last.end.max(address + size),
            None => ranges.push(address..address + size),
        }
    }
    ranges
}

impl Saved {
    /// # Safety
    /// The blocks are mapped, and nothing uses them.
    pub(super) unsafe fn save(&mut self, provider: &Arc<dyn Provider>, blocks: Vec<Block>) -> Result<()> {
        let mut bytes = 0;
        let piece = |range: Range<usize>| {
            checker::allow(range.start, range.len(), true);
            bytes += range.len();
            Transfer { own: range.start, host: bytes - range.len(), len: range.len() }
        };
        let pieces: Vec<_> = merged(blocks).into_iter().map(piece).collect();
        if bytes > self.stash.as_ref().map_or(0, Stash::capacity) {
            self.stash = None;
            self.stash = Some(Stash::new(provider, bytes)?);
        }
        // SAFETY: the caller's promise, and each piece has bytes of the stash to itself.
        let copied = self.stash.as_mut().map_or(Ok(()), |stash| unsafe { stash.copy(&pieces, Direction::ToHost) });
        copied.map(|()| self.pieces = pieces)
    }

    /// Copies back what it has of these blocks.
    ///
    /// # Safety
    /// As for `save`.
    pub(super) unsafe fn restore(&mut self, blocks: Vec<Block>) -> Result<()> {
        let parts_of = |range: Range<usize>| {
            let from = &self.pieces[self.pieces.partition_point(|piece| piece.own + piece.len <= range.start)..];
            from.iter().take_while(move |piece| piece.own < range.end).map(move |piece| {
                let (own, end) = (piece.own.max(range.start), range.end.min(piece.own + piece.len));
                Transfer { own, host: piece.host + (own - piece.own), len: end - own }
            })
        };
        let parts = Vec::from_iter(merged(blocks).into_iter().flat_map(parts_of));
        // SAFETY: the caller's promise, and the parts lie within the pieces.
        self.stash.as_mut().map_or(Ok(()), |stash| unsafe { stash.copy(&parts, Direction::FromHost) })
    }

    /// Fresh host memory takes several times as long to fill, so it may be kept for the next sleep.
    pub(super) fn forget(&mut self, keeps_memory: bool) {
        self.pieces = Vec::new();
        self.stash.take_if(|_| !keeps_memory);
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.stash.as_ref().map_or(0, Stash::touched)
    }
}
