//! The cache of views. A view maps runs of the heap's pages a second time, side by side.
//!
//! It serves one block at a time, from its start. While it does, the bytes of that block are taken in the heap too.

use super::order::Pending;
use crate::fit::{LaneId, NodeId};
use std::ops::Range;

#[derive(Default)]
pub(super) struct View {
    pub address: usize,
    /// Holds its addresses.
    pub node: NodeId,
    /// Addresses in the heap, each of whole pages.
    pub runs: Vec<Range<usize>>,
    /// The heap's nodes under its live block.
    pub pieces: Vec<NodeId>,
    pub live_size: usize,
    pub owner: LaneId,
    /// The work that may still use its addresses.
    pub pending: Pending,
    pub last_use: u64,
}

/// What a search needs to rule a view out, packed so that it can scan them all.
#[derive(Clone, Copy)]
struct Key {
    first: usize,
    size: usize,
    id: u32,
}

/// A hole that is large enough to hold a page.
#[derive(Clone, Copy)]
pub(super) struct Hole {
    pub start: usize,
    pub end: usize,
    pub id: NodeId,
}

pub(super) struct Views {
    views: Vec<View>,
    vacant: Vec<u32>,
    /// Oldest first.
    keys: Vec<Key>,
    /// The holes of the current search, by address.
    pub holes: Vec<Hole>,
    pub capacity: usize,
    pub mapped_bytes: usize,
    pub reserved_bytes: usize,
    pub made: u64,
    pub uses: u64,
}

impl View {
    /// The heap's addresses under the first `size` bytes.
    pub(super) fn prefix(&self, mut size: usize) -> impl Iterator<Item = Range<usize>> {
        self.runs.iter().map_while(move |run| {
            let len = run.len().min(size);
            size -= len;
            (len > 0).then_some(run.start..run.start + len)
        })
    }
}

impl Views {
    pub(super) fn new(capacity: usize) -> Self {
        let (views, vacant, keys, holes) = Default::default();
        Self { views, vacant, keys, holes, capacity, mapped_bytes: 0, reserved_bytes: 0, made: 0, uses: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = u32> {
        self.keys.iter().map(|key| key.id)
    }

    /// The index in `holes` of the hole that holds all of `range`.
    #[inline]
    pub(super) fn hole_around(&self, range: &Range<usize>) -> Option<usize> {
        let index = self.holes.partition_point(|hole| hole.start <= range.start).checked_sub(1)?;
        (range.end <= self.holes[index].end).then_some(index)
    }

    /// The oldest view whose first `size` bytes are all in `holes`.
    ///
    /// Choosing the oldest means that a new view never changes a choice that was made without it. So a program that
    /// repeats itself makes the same choices again, and maps nothing more.
    pub(super) fn find(&self, size: usize) -> Option<u32> {
        let candidates =
            self.keys.iter().filter(|key| key.size >= size && self.hole_around(&(key.first..key.first + 1)).is_some());
        candidates.map(|key| key.id).find(|&id| self[id].prefix(size).all(|range| self.hole_around(&range).is_some()))
    }

    pub(super) fn insert(&mut self, view: View) -> u32 {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.views.push(View::default());
            self.views.len() as u32 - 1
        });
        let size = view.runs.iter().map(Range::len).sum();
        self.keys.push(Key { first: view.runs[0].start, size, id });
        self.mapped_bytes += size;
        self.made += 1;
        self[id] = view;
        id
    }

    /// Keeps only the first `size` bytes of a view, and forgets it if that is none.
    pub(super) fn truncate(&mut self, id: u32, size: usize) {
        self[id].runs = self[id].prefix(size).collect();
        let Some(index) = self.keys.iter().position(|key| key.id == id) else { return };
        self.mapped_bytes -= std::mem::replace(&mut self.keys[index].size, size) - size;
        if size == 0 {
            self.keys.remove(index);
            self.vacant.push(id);
        }
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        let lists = |view: &View| size_of_val(&*view.runs) + view.pieces.capacity() * size_of::<NodeId>();
        size_of_val(&*self.views) + size_of_val(&*self.keys) + self.views.iter().map(lists).sum::<usize>()
    }
}

impl std::ops::Index<u32> for Views {
    type Output = View;

    #[inline(always)]
    fn index(&self, id: u32) -> &View {
        &self.views[id as usize]
    }
}

impl std::ops::IndexMut<u32> for Views {
    #[inline(always)]
    fn index_mut(&mut self, id: u32) -> &mut View {
        &mut self.views[id as usize]
    }
}
