//! The freed chunks that a `proxy` pool keeps.

use crate::source::Chunk;
use crate::strategy::Request;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A GPU driver rounds what is above half of this up to a multiple of it, so doing the same costs nothing.
const PAGE: usize = 2 << 20;
const LEAST: usize = 512;
/// A reused chunk may be larger than a new one by an eighth, and by at most this.
const MOST_SLACK: usize = 32 << 20;

/// The size of a new chunk, which later requests of about that size can use too.
pub(super) fn rounded(size: usize) -> usize {
    size.next_multiple_of(if size > PAGE / 2 { PAGE } else { (size.next_power_of_two() / 8).max(LEAST) })
}

#[derive(Default)]
pub(super) struct Spares {
    /// By size, and then newest first.
    chunks: BTreeMap<(usize, Reverse<u64>), Chunk>,
    /// Each one's size, oldest first.
    ages: BTreeMap<u64, usize>,
    last_age: u64,
    bytes: usize,
}

impl Spares {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn largest(&self) -> usize {
        self.chunks.last_key_value().map_or(0, |(&(size, _), _)| size)
    }

    pub(super) fn insert(&mut self, chunk: Chunk) {
        self.last_age += 1;
        self.chunks.insert((chunk.size, Reverse(self.last_age)), chunk);
        self.ages.insert(self.last_age, chunk.size);
        self.bytes += chunk.size;
    }

    fn remove(&mut self, size: usize, age: u64) -> Option<Chunk> {
        self.ages.remove(&age);
        self.chunks.remove(&(size, Reverse(age))).inspect(|_| self.bytes -= size)
    }

    pub(super) fn take(&mut self, request: Request) -> Option<Chunk> {
        let most = rounded(request.size) + (request.size / 8).min(MOST_SLACK);
        let mut suitable = self.chunks.range((request.size, Reverse(u64::MAX))..=(most, Reverse(0)));
        let (&(size, Reverse(age)), _) = suitable.find(|(_, chunk)| chunk.address % request.align == 0)?;
        self.remove(size, age)
    }

    pub(super) fn take_oldest(&mut self) -> Option<Chunk> {
        let (&age, &size) = self.ages.first_key_value()?;
        self.remove(size, age)
    }
}
