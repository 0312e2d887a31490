//! Stitching: serving a block that fits no hole from the pages of several.

use super::backing::pages_of;
use super::heap::{Heap, VIEW};
use super::lanes::VIEW_SPACE;
use super::order::{HOST, Order, Pending};
use super::place::{Placed, Want};
use super::views::{Hole, View};
use crate::fit::{LaneId, NodeId, Tag};
use crate::source::pointer;
use std::num::NonZeroUsize;
use std::ops::Range;
use umpool_providers::{ErrorKind, Page, Result};

/// Views together map at most this many times the bytes held.
const MAX_ALIASING: usize = 128;
/// A new view is made only if it saves more than one part in this many of the bytes held.
const SMALL_SAVING: usize = 256;
/// The least step by which addresses for views are reserved.
const VIEW_SPACE_STEP: usize = 64 << 30;

impl Heap {
    /// Lists the lane's large holes for `Views::find`, and gives their total size.
    fn list_holes(&mut self, lane: LaneId) -> usize {
        let holes = self.fit.holes(lane, self.backing.granularity());
        self.views.holes.clear();
        self.views.holes.extend(holes.map(|id| Hole { start: self.fit[id].address, end: self.fit[id].end(), id }));
        self.views.holes.sort_unstable_by_key(|hole| hole.start);
        self.views.holes.iter().map(|hole| hole.end - hole.start).sum()
    }

    fn cached_view(&mut self, lane: LaneId, size: usize) -> Option<u32> {
        (self.views.len() > 0 && self.list_holes(lane) >= size).then(|| self.views.find(size))?
    }

    /// The holes under a view that `find` has just given.
    fn holes_under(&self, id: u32, size: usize) -> impl Iterator<Item = NodeId> {
        self.views[id].prefix(size).filter_map(|range| Some(self.views.holes[self.views.hole_around(&range)?].id))
    }

    fn work_under(&self, id: u32, size: usize) -> Pending {
        self.holes_under(id, size).fold(Pending::default(), |work, hole| work.merge(self.fit[hole].tag))
    }

    /// The fast path when no hole fits: a cached view that needs no wait.
    #[inline(never)]
    pub(super) fn take_view(&mut self, owner: LaneId, size: usize) -> Option<NonZeroUsize> {
        let id = self.cached_view(self.owners[owner as usize].home, size)?;
        let work = self.work_under(id, size);
        self.order
            .is_after(owner.min(HOST), work)
            .then(|| self.claim(id, owner, size).ok().and_then(NonZeroUsize::new))?
    }

    /// Takes the heap's bytes under a view that `find` has just given, and makes its prefix a live block.
    fn claim(&mut self, id: u32, owner: LaneId, size: usize) -> Result<usize> {
        self.fit.prepare(2 * self.views[id].runs.len() + 1)?;
        let mut pieces = std::mem::take(&mut self.views[id].pieces);
        for range in self.views[id].prefix(size) {
            let mut hole = self.views.hole_around(&range).map_or(crate::fit::END, |hole| self.views.holes[hole].id);
            // An earlier run may have split the same hole. What lay below it is now further down the chain.
            while self.fit[hole].address > range.start {
                hole = self.fit[hole].below;
            }
            let piece = self.fit.take(hole, range.start, range.len());
            self.fit[piece].owner = owner;
            pieces.push(piece);
        }
        self.views.uses += 1;
        let (last_use, view) = (self.views.uses, &mut self.views[id]);
        (view.pieces, view.live_size, view.owner, view.last_use) = (pieces, size, owner, last_use);
        let address = view.address;
        self.set_start(address, VIEW, id);
        self.count_in(size);
        Ok(address)
    }

    #[inline(never)]
    pub(super) fn give_view(&mut self, id: u32, route: &mut dyn FnMut(&mut Order, Pending) -> (LaneId, Pending)) {
        let view = &mut self.views[id];
        // Every use covers the first piece, so whoever comes after its tag comes after them all.
        for piece in view.pieces.drain(..).rev() {
            let (lane, tag) = route(&mut self.order, self.fit[piece].tag);
            self.fit.give(piece, lane, tag);
            view.pending = tag;
        }
    }

    /// The whole pages in each listed hole, largest first.
    fn free_runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<_> =
            self.views.holes.iter().map(|hole| self.backing.whole_pages(hole.start..hole.end)).collect();
        runs.retain(|run| !run.is_empty());
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        runs
    }

    fn free_run_bytes(&self) -> usize {
        self.free_runs().iter().map(Range::len).sum()
    }

    /// Whether the lane can serve the block with no new pages.
    pub(super) fn has_room(&mut self, lane: LaneId, want: Want) -> bool {
        self.fit.search(lane, want.size, want.align).is_some()
            || want.may_stitch
                && self.views.capacity > 0
                && self.list_holes(lane) >= want.size
                && self.free_run_bytes() >= want.size
    }

    /// Places a block in a view, growing only by what the free pages lack. `None` means that plain growth is better.
    pub(super) fn stitch(&mut self, lane: LaneId, want: Want) -> Result<Option<Placed>> {
        if self.views.capacity == 0 {
            return Ok(None);
        }
        let id = match self.cached_view(lane, want.size) {
            Some(id) => id,
            None => {
                self.list_holes(lane);
                let free = self.free_run_bytes();
                let plain = self.growth_site(lane, want.size, want.align).map_or(want.size, |(_, missing)| missing);
                let lacking = want.size.saturating_sub(free);
                let is_worthwhile =
                    plain > self.source.room() || plain.saturating_sub(lacking) > self.source.held() / SMALL_SAVING;
                if free == 0 || !is_worthwhile || !self.make_room_for_view(want)? {
                    return Ok(None);
                }
                if lacking > 0 {
                    self.grow(lane, want.size, want.align, lacking)?;
                    if let Some(placed) = self.try_lane(lane, want)? {
                        return Ok(Some(placed));
                    }
                    self.list_holes(lane);
                }
                let Some(runs) = self.choose_runs(want.size) else { return Ok(None) };
                let Some(id) = self.map_view(runs)? else { return Ok(None) };
                id
            }
        };
        if !self.get_behind(want, self.work_under(id, want.size))? {
            return Ok(Some(Placed::Blocked));
        }
        for hole in self.holes_under(id, want.size).collect::<Vec<_>>() {
            self.adopt(hole, want.taker);
        }
        self.claim(id, want.owner, want.size).map(|address| Some(Placed::Stitched(address)))
    }

    /// The largest runs, and for the rest the first pages of the smallest run that is enough.
    fn choose_runs(&self, size: usize) -> Option<Vec<Range<usize>>> {
        let (runs, mut rest) = (self.free_runs(), size);
        for (count, run) in runs.iter().enumerate() {
            if let Some(last) = runs[count..].iter().rfind(|run| run.len() >= rest) {
                let (&at, page) = self.backing.pages.range(..last.start + rest).next_back()?;
                return Some(
                    runs[..count].iter().cloned().chain(std::iter::once(last.start..at + page.size)).collect(),
                );
            }
            rest -= run.len();
        }
        None
    }

    fn pages_in(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Vec<Page> {
        runs.into_iter().flat_map(|run| self.backing.pages.range(run)).map(|(_, &page)| page).collect()
    }

    fn view_space(&mut self, size: usize) -> Result<Option<NodeId>> {
        if let Some((hole, _)) = self.fit.search(VIEW_SPACE, size, 1) {
            return Ok(Some(hole));
        } else if self.views.reserved_bytes > 2 * MAX_ALIASING * self.source.peak() {
            return Ok(None);
        }
        match self.reserve(VIEW_SPACE, size, VIEW_SPACE_STEP.max(self.views.reserved_bytes / 2)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            reserved => reserved.inspect(|&hole| self.views.reserved_bytes += self.fit[hole].size).map(Some),
        }
    }

    fn map_view(&mut self, runs: Vec<Range<usize>>) -> Result<Option<u32>> {
        let size = runs.iter().map(Range::len).sum();
        let Some(hole) = self.view_space(size)? else { return Ok(None) };
        let (address, pages) = (self.fit[hole].address, self.pages_in(runs.iter().cloned()));
        self.fit.prepare(1)?;
        self.starts.prepare(address, size)?;
        // SAFETY: the pages are live, and the addresses are reserved and unmapped.
        self.source.call(|| unsafe { pages_of(&self.source)?.map(pointer(address), &pages) })?;
        let node = self.fit.take_front(hole, size);
        Ok(Some(self.views.insert(View { address, node, runs, ..View::default() })))
    }

    /// Evicts the least recently used views whose work is done, and says whether another now fits.
    ///
    /// It starts a little early, because the first question about a stream's work only records an event.
    fn make_room_for_view(&mut self, Want { size, owner, .. }: Want) -> Result<bool> {
        let most_bytes = MAX_ALIASING * self.source.held();
        let is_within = |heap: &Self, sixteenths: usize| {
            heap.views.len() * 16 < heap.views.capacity * sixteenths
                && heap.views.mapped_bytes + size <= most_bytes / 16 * sixteenths
        };
        while !is_within(self, 15) {
            let idle = self.views.ids().filter(|&id| self.views[id].pieces.is_empty());
            let Some(id) = idle.min_by_key(|&id| self.views[id].last_use) else { break };
            let work = self.views[id].pending;
            if !(self.is_cleared(work.epoch(), owner)? && self.order.is_done(work)?) {
                break;
            }
            self.cut_view(id, 0)?;
        }
        Ok(is_within(self, 16))
    }

    /// Unmaps all of a view past its first `keep` bytes. No work may be pending there.
    fn cut_view(&mut self, id: u32, keep: usize) -> Result<()> {
        let view = &self.views[id];
        let pages = self.pages_in(view.runs.iter().cloned());
        let cut = &pages[self.pages_in(view.prefix(keep)).len()..];
        // SAFETY: those pages are mapped there, and callers know that their work is done.
        self.source.call(|| unsafe { pages_of(&self.source)?.unmap(pointer(view.address + keep), cut) })?;
        if keep == 0 {
            self.fit.give(view.node, VIEW_SPACE, Pending::default());
        }
        self.views.truncate(id, keep);
        Ok(())
    }

    /// Cuts each view short of its first page in `range`, which is free with no work pending.
    ///
    /// Any use of the later pages through that view covered this page too, so that work is done as well.
    pub(super) fn cut_views(&mut self, range: &Range<usize>) -> Result<()> {
        for id in self.views.ids().collect::<Vec<_>>() {
            let runs = &self.views[id].runs;
            if let Some(hit) = runs.iter().position(|run| run.start < range.end && range.start < run.end) {
                let keep =
                    runs[..hit].iter().map(Range::len).sum::<usize>() + range.start.saturating_sub(runs[hit].start);
                self.cut_view(id, keep)?;
            }
        }
        Ok(())
    }
}
