//! Which reserved addresses are free.

use crate::stream::terms::{DomainId, Zone};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use umpool_providers::ranges::Ranges;

/// Each use has reservations of its own, so that what one domain adds to a zone lies side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Use {
    Heap(DomainId, Zone),
    Views,
    /// Reserved blocks, and pages on their way back to the device.
    Other,
}

pub(super) struct Addresses {
    /// The last unit of each reservation is never used, so that no block or driver call spans two.
    unit: usize,
    /// By start: the end, and the use.
    reservations: BTreeMap<usize, (usize, Use)>,
    free: FxHashMap<Use, Ranges>,
}

impl Addresses {
    pub(super) fn new(unit: usize) -> Self {
        Self { unit, reservations: BTreeMap::new(), free: FxHashMap::default() }
    }

    /// The size of a reservation that has room for this.
    pub(super) fn needed_for(&self, size: usize, align: usize) -> usize {
        size + align.max(self.unit)
    }

    pub(super) fn add(&mut self, range: Range<usize>, used_for: Use) {
        self.reservations.insert(range.start, (range.end, used_for));
        self.free.entry(used_for).or_default().give(range.start, range.len() - self.unit);
    }

    pub(super) fn use_of(&self, address: usize) -> Option<Use> {
        self.reservations.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(_, found)| found.1)
    }

    pub(super) fn gap_at(&self, address: usize) -> usize {
        self.use_of(address).and_then(|used_for| self.free.get(&used_for)).map_or(0, |free| free.len_at(address))
    }

    pub(super) fn take_at(&mut self, address: usize, size: usize) -> Option<usize> {
        self.free.get_mut(&self.use_of(address)?)?.take_at(address, size)
    }

    pub(super) fn take(&mut self, used_for: Use, size: usize, align: usize) -> Option<usize> {
        self.free.get_mut(&used_for)?.take(size, align)
    }

    pub(super) fn give(&mut self, range: Range<usize>) {
        if let Some(free) = self.use_of(range.start).and_then(|used_for| self.free.get_mut(&used_for)) {
            free.give(range.start, range.len());
        }
    }

    /// Removes a reservation of which nothing is in use.
    pub(super) fn remove_empty(&mut self) -> Option<(Range<usize>, Use)> {
        let is_empty = |&(&start, &(end, _)): &(&usize, &(usize, Use))| start + self.gap_at(start) + self.unit == end;
        let (&start, &(end, used_for)) = self.reservations.iter().find(is_empty)?;
        self.take_at(start, end - start - self.unit);
        self.reservations.remove(&start);
        Some((start..end, used_for))
    }

    pub(super) fn reservations(&self) -> impl Iterator<Item = (Range<usize>, Use)> {
        self.reservations.iter().map(|(&start, &(end, used_for))| (start..end, used_for))
    }

    pub(super) fn reserved_for(&self, wanted: Use) -> usize {
        self.reservations().filter(|(_, used_for)| *used_for == wanted).map(|(range, _)| range.len()).sum()
    }

    /// The addresses that have been taken, and not given back.
    #[cfg(test)]
    pub(super) fn taken(&self) -> usize {
        let usable: usize = self.reservations().map(|(range, _)| range.len() - self.unit).sum();
        usable - self.free.values().map(Ranges::total).sum::<usize>()
    }
}
