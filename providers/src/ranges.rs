//! Best fit over a range of numbers: the bytes of a fixed buffer, the offsets of a file, or addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The free ranges. No two touch.
#[derive(Default)]
pub struct Ranges {
    ends: BTreeMap<usize, usize>,
    /// Length and start.
    by_size: BTreeSet<(usize, usize)>,
}

impl Ranges {
    /// One free range.
    pub fn new(all: Range<usize>) -> Self {
        let mut ranges = Self::default();
        ranges.insert(all);
        ranges
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_size.insert((range.len(), range.start));
        }
    }

    /// Gives the end of the free range that starts here, if there is one.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.ends.remove(&start).inspect(|end| _ = self.by_size.remove(&(end - start, start)))
    }

    /// The last free range that starts at or before `position`; an empty one if there is none.
    pub fn around(&self, position: usize) -> Range<usize> {
        self.ends.range(..=position).next_back().map_or(0..0, |(&start, &end)| start..end)
    }

    /// Takes from the smallest range that fits, and gives the start.
    pub fn take(&mut self, size: usize, align: usize) -> Option<usize> {
        let fits = |&(len, start): &(usize, usize)| start.wrapping_neg() % align <= len - size;
        let (len, start) = self.by_size.range((size, 0)..).copied().find(fits)?;
        let taken = start.next_multiple_of(align);
        self.remove(start);
        self.insert(start..taken);
        self.insert(taken + size..start + len);
        Some(taken)
    }

    /// The length of the free range that starts here, or 0.
    pub fn len_at(&self, start: usize) -> usize {
        self.ends.get(&start).map_or(0, |end| end - start)
    }

    /// Takes the start of the free range that starts here, if that is long enough.
    pub fn take_at(&mut self, start: usize, size: usize) -> Option<usize> {
        let end = (self.len_at(start) >= size).then(|| self.remove(start))??;
        self.insert(start + size..end);
        Some(start)
    }

    /// The free bytes in all.
    pub fn total(&self) -> usize {
        self.by_size.iter().map(|(len, _)| len).sum()
    }

    /// Makes a range free.
    pub fn give(&mut self, start: usize, size: usize) {
        let end = self.remove(start + size).unwrap_or(start + size);
        let below = self.ends.range(..start).next_back().filter(|(_, end)| **end == start).map(|(&below, _)| below);
        if let Some(below) = below {
            self.remove(below);
        }
        self.insert(below.unwrap_or(start)..end);
    }
}
