//! The memory under the heap: pages mapped into reserved addresses or, without pages, chunks.

use super::heap::{Heap, UNIT};
use super::lanes::UNBACKED;
use super::order::Pending;
use crate::fit::{LaneId, NodeId};
use crate::params::Values;
use crate::source::{Chunk, Source, persist, pointer};
use std::collections::BTreeMap;
use std::ops::Range;
use umpool_providers::{Error, ErrorKind, Page, Pages, Result, sys::HUGE_PAGE};

pub(super) struct Backing {
    /// `None` when growing by chunks.
    granularity: Option<usize>,
    page_size: usize,
    chunk_size: usize,
    /// By address in the heap.
    pub pages: BTreeMap<usize, Page>,
    /// Pages that are unmapped, but that the provider failed to destroy.
    leftovers: Vec<Page>,
    reservations: Vec<Range<usize>>,
    chunks: BTreeMap<usize, Chunk>,
}

pub(super) fn pages_of(source: &Source) -> Result<&dyn Pages> {
    source.provider.pages().ok_or_else(|| Error::unsupported("this provider has no pages"))
}

impl Backing {
    pub(super) fn new(values: &Values, granularity: Option<usize>) -> Self {
        Self {
            granularity,
            page_size: values.page_size,
            chunk_size: values.chunk_size.next_multiple_of(UNIT),
            pages: BTreeMap::new(),
            leftovers: Vec::new(),
            reservations: Vec::new(),
            chunks: BTreeMap::new(),
        }
    }

    pub(super) fn granularity(&self) -> usize {
        self.granularity.unwrap_or(HUGE_PAGE)
    }

    pub(super) fn grows_by_chunks(&self) -> bool {
        self.granularity.is_none()
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.reservations.iter().map(Range::len).sum()
    }

    /// A page costs the same to map whatever its size, and each hole wastes about one. So pages grow with the pool.
    fn next_page_size(&self, source: &Source) -> usize {
        let by_size = match source.held() >> 20 {
            0..64 => 2 << 20,
            64..256 => 4 << 20,
            256..4096 => 8 << 20,
            _ => 32 << 20,
        };
        let by_limit = 1 << (source.limit().unwrap_or(usize::MAX) / 128).max(1).ilog2();
        if self.page_size == 0 { by_limit.min(by_size) } else { self.page_size }.next_multiple_of(self.granularity())
    }

    /// The addresses of the whole pages inside `range`.
    pub(super) fn whole_pages(&self, range: Range<usize>) -> Range<usize> {
        let mut inside = self.pages.range(range.clone()).map(|(&at, page)| at..at + page.size);
        let Some(first) = inside.next().filter(|first| first.end <= range.end) else { return 0..0 };
        first.start
            ..inside.next_back().map_or(first.end, |last| if last.end <= range.end { last.end } else { last.start })
    }

    fn destroy_leftovers(&mut self, source: &Source) -> Result<()> {
        while let Some(&page) = self.leftovers.last() {
            // SAFETY: the page is ours, and mapped nowhere.
            source.lose(page.size, || unsafe { pages_of(source)?.destroy(page) })?;
            self.leftovers.pop();
        }
        Ok(())
    }

    /// Creates pages for at least `bytes` and at most `most`. They are leftovers until they are mapped.
    fn create_pages(&mut self, source: &Source, bytes: usize, most: usize) -> Result<()> {
        let (pages, mut total) = (pages_of(source)?, 0);
        let create = |size| source.gain(size, || pages.create(size));
        while total < bytes {
            let (usual, least) = (self.next_page_size(source).min(most - total), bytes - total);
            let page = create(usual).or_else(|error| match error.kind() {
                ErrorKind::OutOfMemory if least < usual => create(least),
                _ => Err(error),
            })?;
            total += page.size;
            self.leftovers.push(page);
        }
        Ok(())
    }
}

impl Heap {
    /// Adds reserved addresses to a lane: `wanted` bytes if the provider has them, and otherwise `needed`.
    pub(super) fn reserve(&mut self, lane: LaneId, needed: usize, wanted: usize) -> Result<NodeId> {
        self.fit.prepare(1)?;
        let (source, granularity) = (&self.source, self.backing.granularity());
        let reserve = |size: usize| {
            let size = size.next_multiple_of(granularity);
            source.call(|| pages_of(source)?.reserve(size)).map(|at| (at.as_ptr().expose_provenance(), size))
        };
        let (address, size) = reserve(wanted.max(needed)).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory if needed < wanted => reserve(needed),
            _ => Err(error),
        })?;
        self.backing.reservations.push(address..address + size);
        Ok(self.fit.add(address, size, lane, Pending::default()))
    }

    /// The unbacked hole at which a block needs the fewest new bytes, counting a hole of `lane` just below it.
    pub(super) fn growth_site(&self, lane: LaneId, size: usize, align: usize) -> Option<(NodeId, usize)> {
        let missing = |site: NodeId| {
            let (gap, below) = (&self.fit[site], &self.fit[self.fit[site].below]);
            let start = if below.is_in(lane) { below.address } else { gap.address };
            let missing = (start.next_multiple_of(align) + size).saturating_sub(gap.address).max(1);
            (missing <= gap.size).then_some((site, missing.next_multiple_of(self.backing.granularity())))
        };
        self.fit.holes(UNBACKED, 0).filter_map(missing).min_by_key(|&(site, missing)| (missing, self.fit[site].address))
    }

    /// Grows until `lane` has a hole for such a block, or by `at_most` bytes of pages. Gives the hole.
    pub(super) fn grow(&mut self, lane: LaneId, size: usize, align: usize, at_most: usize) -> Result<NodeId> {
        self.fit.prepare(1)?;
        let source = self.source.clone();
        let Some(granularity) = self.backing.granularity else {
            let step = (source.held() / 8 + 1).next_multiple_of(HUGE_PAGE).min(self.backing.chunk_size);
            let chunk = source.take_between(size, step.max(size.next_multiple_of(step.min(HUGE_PAGE))), align)?;
            self.starts.prepare(chunk.address, chunk.size).inspect_err(|_| persist(|| source.give(&chunk)))?;
            self.backing.chunks.insert(chunk.address, chunk);
            return Ok(self.fit.add(chunk.address, chunk.size / UNIT * UNIT, lane, Pending::default()));
        };
        self.backing.destroy_leftovers(&source)?;
        let site = self.growth_site(lane, size, align);
        let bytes = site.map_or(size, |(_, missing)| missing).min(at_most).next_multiple_of(granularity);
        // Asking page by page for what cannot be had would take long, and on the OS would not even fail.
        if bytes > source.room() {
            return Err(Source::over_limit());
        } else if source.info.capacity.is_some_and(|capacity| source.held() + bytes > capacity) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the device is not that large"));
        }
        let Some((site, _)) = site else {
            // Twice what can be held, so that the gaps left by trims rarely use the range up.
            let most = source.info.capacity.unwrap_or(1 << 38).min(1 << 40);
            self.reserve(UNBACKED, size + align.max(granularity), 2 * most)?;
            return self.grow(lane, size, align, at_most);
        };
        let (address, room) = (self.fit[site].address, self.fit[site].size);
        let mapped = self.backing.create_pages(&source, bytes, room).and_then(|()| {
            let pages = &self.backing.leftovers;
            self.starts.prepare(address, pages.iter().map(|page| page.size).sum())?;
            // SAFETY: the pages are new, and the addresses are reserved and unmapped.
            source.call(|| unsafe { pages_of(&source)?.map(pointer(address), pages) })
        });
        mapped.inspect_err(|_| drop(self.backing.destroy_leftovers(&source)))?;
        let mut end = address;
        for page in self.backing.leftovers.drain(..) {
            self.backing.pages.insert(end, page);
            end += page.size;
        }
        let node = self.fit.take_front(site, end - address);
        Ok(self.fit.give(node, lane, Pending::default()))
    }

    /// Releases whole pages or chunks from a lane with no pending work, from the top down, until `keep` bytes are held.
    pub(super) fn shrink(&mut self, lane: LaneId, keep: usize) -> Result<()> {
        let source = self.source.clone();
        self.backing.destroy_leftovers(&source)?;
        let mut holes: Vec<NodeId> = self.fit.holes(lane, 0).collect();
        holes.sort_by_key(|&hole| self.fit[hole].address);
        while let Some(hole) = holes.pop().filter(|_| source.held() > keep) {
            let node = self.fit[hole];
            if let Some(chunk) = self.backing.chunks.get(&node.address).filter(|_| node.is_whole_region()) {
                source.give(chunk)?;
                self.backing.chunks.remove(&node.address);
                self.fit.remove(hole);
            }
            let whole = self.backing.whole_pages(node.address..node.end());
            let lowest = whole.end.saturating_sub(source.held().saturating_sub(keep)).max(whole.start);
            let first = self.backing.pages.range(..=lowest).next_back().map(|(&first, _)| first);
            if let Some(first) = first.filter(|_| lowest < whole.end) {
                self.release_pages(hole, first..whole.end)?;
            }
        }
        Ok(())
    }

    fn release_pages(&mut self, hole: NodeId, range: Range<usize>) -> Result<()> {
        self.fit.prepare(2)?;
        self.cut_views(&range)?;
        let pages: Vec<Page> = self.backing.pages.range(range.clone()).map(|(_, &page)| page).collect();
        // SAFETY: the pages are mapped there, and are free with no work pending.
        self.source.call(|| unsafe { pages_of(&self.source)?.unmap(pointer(range.start), &pages) })?;
        pages
            .iter()
            .fold(range.start, |at, page| at + self.backing.pages.remove(&at).map_or(page.size, |page| page.size));
        let node = self.fit.take(hole, range.start, range.len());
        self.fit.give(node, UNBACKED, Pending::default());
        self.backing.leftovers.extend(pages);
        self.backing.destroy_leftovers(&self.source)
    }
}

impl Drop for Heap {
    /// The shell has waited for the work on freed blocks; any other is the caller's to finish.
    fn drop(&mut self) {
        persist(|| self.cut_views(&(0..usize::MAX)));
        let (source, backing) = (&self.source, &mut self.backing);
        backing.chunks.values().for_each(|chunk| persist(|| source.give(chunk)));
        for (&at, &page) in &backing.pages {
            // SAFETY: the page is mapped there, and its blocks end with the pool.
            persist(|| unsafe { pages_of(source)?.unmap(pointer(at), &[page]) });
            backing.leftovers.push(page);
        }
        persist(|| backing.destroy_leftovers(source));
        for range in &backing.reservations {
            // SAFETY: this is a whole reservation, and it is empty now.
            persist(|| unsafe { pages_of(source)?.unreserve(pointer(range.start), range.len()) });
        }
    }
}
