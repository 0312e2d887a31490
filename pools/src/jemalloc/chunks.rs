//! The heap's chunks, in address order.

use crate::meta::MetaVec;
use crate::source::{Chunk, Source};
use std::ops::Range;
use umpool_providers::Result;

pub(super) struct Chunks(MetaVec<Chunk>);

impl Chunks {
    pub(super) fn new() -> Self {
        Self(MetaVec::new())
    }

    pub(super) fn all(&self) -> &[Chunk] {
        &self.0
    }

    fn index_of(&self, address: usize) -> Option<usize> {
        let index = self.0.partition_point(|chunk| chunk.address <= address).checked_sub(1)?;
        (address - self.0[index].address < self.0[index].size).then_some(index)
    }

    pub(super) fn holding(&self, address: usize) -> Option<Chunk> {
        self.index_of(address).map(|index| self.0[index])
    }

    pub(super) fn insert(&mut self, chunk: Chunk) -> Result<()> {
        let index = self.0.partition_point(|other| other.address < chunk.address);
        self.0.push(chunk).map(|()| self.0[index..].rotate_right(1))
    }

    fn remove(&mut self, index: usize) {
        self.0[index..].rotate_left(1);
        self.0.swap_remove(self.0.len() - 1);
    }

    pub(super) fn replace(&mut self, address: usize, chunk: Chunk) {
        self.index_of(address).into_iter().for_each(|index| self.remove(index));
        // The other has left room.
        let _ = self.insert(chunk);
    }

    /// Returns a range, or all of its chunk. What is left of the chunk becomes one or two.
    pub(super) fn give_back(&mut self, source: &Source, range: Range<usize>, is_whole: bool) -> Result<()> {
        let Some(index) = self.index_of(range.start) else { return Ok(()) };
        (!is_whole).then(|| self.0.reserve(1)).transpose()?;
        let chunk = self.0[index];
        let [below, part, above] = if is_whole { [None, Some(chunk), None] } else { chunk.split(range) };
        part.iter().try_for_each(|part| source.give(part))?;
        self.remove(index);
        below.into_iter().chain(above).try_for_each(|rest| self.insert(rest))
    }
}
