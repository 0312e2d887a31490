//! The contents of a sleeping pool, in ordinary host memory.

use crate::Block;
use crate::meta::Mapping;
use std::ops::Range;
use umpool_providers::{Access, Direction, Provider, Result, Transfer, checker};

#[derive(Default)]
pub(super) struct Saved {
    memory: Option<Mapping>,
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
    pub(super) unsafe fn save(&mut self, provider: &dyn Provider, blocks: Vec<Block>) -> Result<()> {
        let ranges = merged(blocks);
        let bytes: usize = ranges.iter().map(Range::len).sum();
        if bytes > self.memory.as_ref().map_or(0, Mapping::len) {
            self.memory = None;
            // The eighth is touched only if a later sleep needs it.
            let memory = Mapping::bulk(bytes + bytes / 8, provider.info().access != Access::None);
            self.memory = Some(memory.map_err(|error| error.context("the host has no room for the pool's contents"))?);
        }
        let mut next = self.memory.as_ref().map_or(0, |memory| memory.start::<u8>().as_ptr().expose_provenance());
        let piece = |range: Range<usize>| {
            checker::allow(range.start, range.len(), true);
            next += range.len();
            Transfer { own: range.start, host: next - range.len(), len: range.len() }
        };
        let pieces: Vec<_> = ranges.into_iter().map(piece).collect();
        // SAFETY: the caller's promise, and each piece has bytes of the mapping to itself.
        unsafe { provider.transfer(&pieces, Direction::ToHost) }.map(|()| self.pieces = pieces)
    }

    /// Copies back what it has of these blocks.
    ///
    /// # Safety
    /// As for `save`.
    pub(super) unsafe fn restore(&self, provider: &dyn Provider, blocks: Vec<Block>) -> Result<()> {
        let parts_of = |range: Range<usize>| {
            let from = &self.pieces[self.pieces.partition_point(|piece| piece.own + piece.len <= range.start)..];
            from.iter().take_while(move |piece| piece.own < range.end).map(move |piece| {
                let (own, end) = (piece.own.max(range.start), range.end.min(piece.own + piece.len));
                Transfer { own, host: piece.host + (own - piece.own), len: end - own }
            })
        };
        // SAFETY: the caller's promise, and the parts lie within the pieces.
        unsafe {
            provider.transfer(&Vec::from_iter(merged(blocks).into_iter().flat_map(parts_of)), Direction::FromHost)
        }
    }

    /// Fresh host memory takes several times as long to fill, so it may be kept for the next sleep.
    pub(super) fn forget(&mut self, keeps_memory: bool) {
        self.pieces = Vec::new();
        self.memory.take_if(|_| !keeps_memory);
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.len() / 9 * 8)
    }
}
