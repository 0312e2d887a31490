//! The cache of views. A view maps runs of the heap's pages a second time, side by side.
//!
//! It serves one block at a time, from its start. While it does, the bytes of that block are taken in the heap too.

use crate::Block;
use crate::epochs::Epoch;
use crate::fit::{LaneId, NodeId};
use crate::ids::Table;
use crate::stream::policy::{HOLES_PER_CALL, VIEWS_PER_CALL};
use crate::stream::terms::{Cut, Fit, ViewId, Work, prefix, total};
use std::ops::Range;
use umpool_providers::Result;

/// The work that may still use a view's addresses.
///
/// Every block of a view covers its first page. So whoever has one comes after the work on all earlier ones.
#[derive(Clone, Copy, Default)]
pub(super) struct LastUse {
    pub work: [Work; 2],
    pub epoch: Epoch,
}

#[derive(Default)]
struct View {
    /// Where its blocks start.
    address: usize,
    /// Addresses in the heap: whole pages, except where the first starts and the last ends. There are none for a vacant id.
    runs: Vec<Range<usize>>,
    /// The heap's nodes under its live block.
    pieces: Vec<NodeId>,
    live_size: usize,
    last_use: LastUse,
    /// The count of stitched blocks when it last had one.
    used_at: u64,
}

/// What a search needs to rule a view out, packed together.
#[derive(Clone, Copy)]
struct Key {
    first: usize,
    size: usize,
    /// The count of views when it was made.
    birth: u64,
    id: ViewId,
}

#[derive(Default)]
pub(super) struct Views {
    views: Table<ViewId, View>,
    /// By `first`. A view that is being evicted has none.
    keys: Vec<Key>,
    /// The holes of the last search, by address.
    holes: Vec<(Range<usize>, NodeId)>,
    cursor: ViewId,
    made: u64,
    uses: u64,
}

impl Views {
    pub(super) fn len(&self) -> usize {
        self.views.len()
    }

    /// How many views were ever made, and how many blocks they have served.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.made, self.uses)
    }

    /// The listed hole that holds all of `range`.
    #[inline]
    fn hole_around(&self, range: &Range<usize>) -> Option<NodeId> {
        let (hole, id) =
            &self.holes[self.holes.partition_point(|(hole, _)| hole.start <= range.start).checked_sub(1)?];
        (range.end <= hole.end).then_some(*id)
    }

    /// The oldest view whose first `size` bytes are all in the lane's holes of at least `unit`.
    ///
    /// Choosing the oldest means that a new view never changes a choice that was made without it. So a program that
    /// repeats itself makes the same choices again, and maps nothing more.
    fn find(&mut self, fit: &Fit, lane: LaneId, (size, align): (usize, usize), unit: usize) -> Option<ViewId> {
        self.holes.clear();
        for hole in fit.largest_first(lane).take(HOLES_PER_CALL).take_while(|&hole| fit[hole].size >= unit) {
            self.holes.push((fit[hole].address..fit[hole].end(), hole));
        }
        self.holes.sort_unstable_by_key(|(hole, _)| hole.start);
        let (mut best, mut tries) = (None::<&Key>, 0);
        for (hole, _) in &self.holes {
            let inside = self.keys[self.keys.partition_point(|key| key.first < hole.start)..].iter();
            for key in inside.take_while(|key| key.first < hole.end).take(VIEWS_PER_CALL - tries) {
                tries += 1;
                if key.size >= size
                    && key.first & (align - 1) == 0
                    && best.is_none_or(|best| key.birth < best.birth)
                    && prefix(&self.views[key.id].runs, size).all(|range| self.hole_around(&range).is_some())
                {
                    best = Some(key);
                }
            }
        }
        best.map(|key| key.id)
    }

    /// Takes the bytes under the start of a cached view from a lane, if it has them, and makes them its live block.
    pub(super) fn claim(
        &mut self,
        fit: &mut Fit,
        lane: LaneId,
        (size, align): (usize, usize),
        unit: usize,
    ) -> Result<Option<ViewId>> {
        let could_fit = !self.keys.is_empty() && fit.bytes(lane) >= size;
        let Some(id) = could_fit.then(|| self.find(fit, lane, (size, align), unit)).flatten() else { return Ok(None) };
        fit.prepare(2 * self.views[id].runs.len() + 1)?;
        let mut pieces = std::mem::take(&mut self.views[id].pieces);
        for (range, mut hole) in
            prefix(&self.views[id].runs, size).filter_map(|run| self.hole_around(&run).map(|hole| (run, hole)))
        {
            // An earlier run may have split the same hole. What lay below it is now further down the chain.
            while fit[hole].address > range.start {
                hole = fit[hole].below;
            }
            pieces.push(fit.take(hole, range.start, range.len()));
        }
        Ok(Some(self.occupy(id, pieces, size)))
    }

    /// Gives a view a live block, over these nodes.
    pub(super) fn occupy(&mut self, id: ViewId, pieces: Vec<NodeId>, size: usize) -> ViewId {
        self.uses += 1;
        let view = &mut self.views[id];
        (view.pieces, view.live_size, view.used_at) = (pieces, size, self.uses);
        id
    }

    pub(super) fn last_use(&self, id: ViewId) -> LastUse {
        self.views[id].last_use
    }

    /// Adds a view that has just been mapped, with a live block of `size` bytes.
    pub(super) fn insert(
        &mut self,
        address: usize,
        runs: Vec<Range<usize>>,
        pieces: Vec<NodeId>,
        size: usize,
    ) -> ViewId {
        let (first, mapped) = (runs[0].start, total(&runs));
        let id = self.views.insert(View { address, runs, ..View::default() });
        let key = Key { first, size: mapped, birth: self.made, id };
        self.keys.insert(self.keys.partition_point(|key| key.first <= first), key);
        self.made += 1;
        self.occupy(id, pieces, size)
    }

    /// A view's live block, or its last one.
    #[inline]
    pub(super) fn block(&self, id: ViewId) -> Block {
        Block::new(self.views[id].address, self.views[id].live_size)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.views.ids().filter(|&id| !self.views[id].pieces.is_empty()).map(|id| self.block(id))
    }

    /// The heap's bytes under a view's live block.
    pub(super) fn pieces(&self, id: ViewId) -> impl Iterator<Item = Block> {
        prefix(&self.views[id].runs, self.views[id].live_size).map(|run| Block::new(run.start, run.len()))
    }

    /// Ends a view's live block, and gives the nodes under it.
    pub(super) fn vacate(&mut self, id: ViewId, last_use: LastUse) -> impl Iterator<Item = NodeId> {
        self.views[id].last_use = last_use;
        self.views[id].pieces.drain(..).rev()
    }

    /// Those of the next `among` views that have no live block, least recently used first.
    pub(super) fn idle(&mut self, among: usize) -> Vec<(ViewId, LastUse)> {
        let mut idle = Vec::new();
        for _ in 0..among.min(self.views.ids().len()) {
            self.cursor = self.views.after(self.cursor);
            let view = &self.views[self.cursor];
            idle.extend((view.pieces.is_empty() && !view.runs.is_empty()).then_some((self.cursor, view.last_use)));
        }
        idle.sort_unstable_by_key(|&(id, _)| self.views[id].used_at);
        idle
    }

    fn cut(&self, view: ViewId, keep: usize) -> Cut {
        Cut { view, address: self.views[view].address, runs: self.views[view].runs.clone(), keep }
    }

    /// Keeps an idle view whose work is done from any further use.
    pub(super) fn evict(&mut self, id: ViewId) -> Cut {
        self.keys.retain(|key| key.id != id);
        self.cut(id, 0)
    }

    /// Cuts that end each view short of its first page in `gone`: sorted ranges that no domain has any more.
    ///
    /// Any use of the later pages through that view covered this page too, so that work is done as well.
    pub(super) fn cuts(&self, gone: &[Range<usize>]) -> Vec<Cut> {
        let kept_of = |run: &Range<usize>| {
            let hit = gone.get(gone.partition_point(|gone| gone.end <= run.start))?;
            (hit.start < run.end).then(|| hit.start.saturating_sub(run.start))
        };
        let cut = |id: ViewId| {
            let runs = &self.views[id].runs;
            runs.iter().enumerate().find_map(|(index, run)| Some(self.cut(id, kept_of(run)? + total(&runs[..index]))))
        };
        self.views.ids().filter_map(cut).collect()
    }

    /// Notes a cut that the store has made.
    pub(super) fn shorten(&mut self, &Cut { view, keep, .. }: &Cut) {
        if keep == 0 {
            self.keys.retain(|key| key.id != view);
            self.views.remove(view);
        } else {
            self.views[view].runs = prefix(&self.views[view].runs, keep).collect();
            self.keys.iter_mut().filter(|key| key.id == view).for_each(|key| key.size = keep);
        }
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        let lists = |id| size_of_val(&*self.views[id].runs) + self.views[id].pieces.capacity() * size_of::<NodeId>();
        self.views.bytes() + size_of_val(&*self.keys) + self.views.ids().map(lists).sum::<usize>()
    }

    /// Checks the keys, and that each live block has exactly the bytes under it.
    pub(super) fn validate(&self, fit: &Fit) {
        assert!(self.keys.is_sorted_by_key(|key| key.first));
        for key in &self.keys {
            assert_eq!((key.first, key.size), (self.views[key.id].runs[0].start, total(&self.views[key.id].runs)));
        }
        for mut runs in self.views.ids().map(|id| self.views[id].runs.clone()) {
            runs.sort_unstable_by_key(|run| run.start);
            assert!(runs.windows(2).all(|pair| pair[0].end <= pair[1].start), "a view has a byte twice");
        }
        for view in self.views.ids().map(|id| &self.views[id]).filter(|view| !view.pieces.is_empty()) {
            let taken = view.pieces.iter().filter(|&&piece| fit.is_taken(piece));
            assert!(taken.map(|&piece| fit[piece].address..fit[piece].end()).eq(prefix(&view.runs, view.live_size)));
        }
    }
}
