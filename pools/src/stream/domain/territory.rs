//! The pages or chunks that a domain owns.
//!
//! With pages, the domain's fit spans every address, and those that it does not own are taken nodes. So runs join their
//! neighbours as they come, and can be cut out again.

use crate::fit::{LaneId, Node, NodeId};
use crate::stream::policy::HOLES_PER_CALL;
use crate::stream::terms::{Fit, Growth, Outlook, Pending, Run, Zone, Zoned};
use std::collections::BTreeMap;
use std::ops::Range;
use umpool_providers::{Error, ErrorKind, Result};

const ALL_ADDRESSES: usize = 1 << 49;

pub(super) struct Territory {
    /// The size of each page, by its address.
    pages: BTreeMap<usize, usize>,
    /// The nodes that are not the domain's, by address. No two touch.
    foreign: BTreeMap<usize, NodeId>,
    /// Where each zone last grew to.
    frontier: Zoned<Option<usize>>,
    bytes: usize,
}

impl Territory {
    pub(super) fn new(fit: &mut Fit) -> Result<Self> {
        fit.prepare(1)?;
        let foreign = [(0, fit.add(0, ALL_ADDRESSES))].into();
        Ok(Self { pages: BTreeMap::new(), foreign, frontier: Zoned::default(), bytes: 0 })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes the run a taken node.
    pub(super) fn receive(&mut self, fit: &mut Fit, run: &Run) -> Result<NodeId> {
        fit.prepare(2)?;
        let Range { start, end } = run.range;
        if run.pages.is_empty() {
            self.bytes += end - start;
            return Ok(fit.add(start, end - start));
        }
        let around = self.foreign.range(..=start).next_back().filter(|(_, node)| end <= fit[**node].end());
        let (&from, &rest) = around.ok_or_else(|| Error::new(ErrorKind::Corruption, "a page was given twice"))?;
        self.foreign.remove(&from);
        if from < start {
            self.foreign.insert(from, fit.split(rest, start - from));
        }
        let node = if end < fit[rest].end() { fit.split(rest, end - start) } else { rest };
        self.foreign.extend((node != rest).then_some((end, rest)));
        run.pages.iter().fold(start, |at, &size| at + *self.pages.entry(at).or_insert(size));
        (self.frontier[run.zone], self.bytes) = (Some(end), self.bytes + end - start);
        Ok(node)
    }

    /// Parts with a hole that is a whole chunk, or with its last whole pages: all, or as many as make `bytes`.
    /// No work is pending on the hole.
    pub(super) fn surrender(&mut self, fit: &mut Fit, zone: Zone, hole: NodeId, bytes: usize) -> Result<Option<Run>> {
        let range = fit[hole].address..fit[hole].end();
        if fit[hole].is_whole_region() {
            fit.remove(hole);
            self.bytes -= range.len();
            return Ok(Some(Run { zone, range, pages: Vec::new() }));
        }
        let whole = self.whole_pages(range);
        let lowest = whole.end.saturating_sub(bytes).max(whole.start);
        let Some((&start, _)) = self.pages.range(..=lowest).next_back().filter(|_| lowest < whole.end) else {
            return Ok(None);
        };
        fit.prepare(2)?;
        let (range, mut node) = (start..whole.end, fit.take(hole, start, whole.end - start));
        if let Some(above) = self.foreign.remove(&range.end) {
            fit.extend_down(above);
            node = above;
        }
        if self.foreign.range(..start).next_back().is_some_and(|(_, &below)| fit[below].end() == start) {
            fit.extend_down(node);
        }
        self.foreign.insert(fit[node].address, node);
        let pages: Vec<_> = self.pages.range(range.clone()).map(|(_, &size)| size).collect();
        pages.iter().fold(start, |at, size| at + self.pages.remove(&at).unwrap_or(*size));
        (self.frontier[zone], self.bytes) = (None, self.bytes - range.len());
        Ok(Some(Run { zone, range, pages }))
    }

    /// How many bytes of a hole `surrender` could part with.
    pub(super) fn releasable(&self, hole: &Node<Pending>) -> usize {
        match self.pages.is_empty() {
            true => hole.size * hole.is_whole_region() as usize,
            false => self.whole_pages(hole.address..hole.end()).len(),
        }
    }

    /// The addresses of the whole pages inside `range`. It is empty if there are none.
    pub(super) fn whole_pages(&self, range: Range<usize>) -> Range<usize> {
        let (start, end) = (self.page_end(range.start), self.page_start(range.end));
        start.min(end)..end
    }

    /// The last end of a page at or before `address`, or that address itself in a chunk.
    pub(super) fn page_start(&self, address: usize) -> usize {
        let around = self.pages.range(..address).next_back().filter(|&(at, size)| address < at + size);
        around.map_or(address, |(&at, _)| at)
    }

    /// The first end of a page at or after `address`, or that address itself in a chunk.
    pub(super) fn page_end(&self, address: usize) -> usize {
        self.pages.range(..address).next_back().map_or(address, |(at, size)| address.max(at + size))
    }

    /// The least growth after which `lane` has a hole for such a block: one that extends a hole, if any can.
    pub(super) fn growth(&self, fit: &Fit, lane: LaneId, plain: Growth, outlook: &impl Outlook) -> Growth {
        let unit = outlook.granularity().unwrap_or(plain.align);
        let holes = fit.largest_first(lane).take(HOLES_PER_CALL).map(|hole| fit[hole].address..fit[hole].end());
        let edges = holes.filter(|hole| self.foreign.contains_key(&hole.end));
        let extend = |hole: Range<usize>| {
            let missing = (hole.start.next_multiple_of(plain.align) + plain.bytes).saturating_sub(hole.end);
            Growth { at: Some(hole.end), bytes: missing.max(1).next_multiple_of(unit), ..plain }
        };
        let ways = edges.chain(self.frontier[plain.zone].map(|end| end..end)).map(extend);
        let possible = ways.filter(|way| way.at.is_some_and(|at| outlook.gap_at(at) >= way.bytes));
        possible.min_by_key(|way| (way.bytes, way.at)).unwrap_or(plain)
    }

    /// Checks that the pages are exactly what lies between the foreign nodes.
    pub(super) fn validate(&self, fit: &Fit) {
        assert!(self.foreign.iter().all(|(&at, &node)| fit.is_taken(node) && fit[node].address == at));
        for (below, above) in self.foreign.values().zip(self.foreign.values().skip(1)) {
            let between = fit[*below].end()..fit[*above].address;
            let pages: usize = self.pages.range(between.clone()).map(|(_, size)| size).sum();
            assert!(!between.is_empty() && pages == between.len() && self.whole_pages(between.clone()) == between);
        }
        assert!(self.pages.is_empty() || self.pages.values().sum::<usize>() == self.bytes);
    }
}
