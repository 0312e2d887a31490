//! The page store: the pool's addresses and pages, or its chunks, and every driver call on them.
//!
//! Its books are never locked across a driver call. Whoever makes one first takes what it concerns out of the books, or
//! out of its domain, so that no other thread can reach it meanwhile.

mod addresses;
#[cfg(test)]
mod tests;

use super::policy::{self, Churn, Climate};
use super::starts::Starts;
use super::terms::{Cut, DomainId, Growth, Outlook, Run, UNIT, Zone, Zoned, prefix};
use crate::ids::Id;
use crate::inside::Holding;
use crate::params::Values;
use crate::source::{Chunk, Source, is_short, or_if_short, persist, pointer};
use crate::sync::Lock;
use addresses::{Addresses, Use};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use umpool_providers::{Error, ErrorKind, MemoryKind, Page, Pages, Result, sys};

struct Books {
    addresses: Addresses,
    /// By address in the heap.
    pages: BTreeMap<usize, Page>,
    chunks: BTreeMap<usize, (Chunk, Zone)>,
    /// Where each view is mapped and its pages, by the address of its blocks.
    views: BTreeMap<usize, (usize, Vec<Page>)>,
    view_bytes: usize,
    view_pages: usize,
    /// Mapped, and in no domain, after a call that failed.
    spare: Vec<Run>,
    /// Mapped nowhere, after the provider failed to destroy them.
    leftovers: Vec<Page>,
    /// The bytes of pages in each domain's reservations. All chunks count as the first domain's.
    held: [Zoned<usize>; DomainId::COUNT],
    /// What the pool held and the device had free together, and what the pool held, when the driver was last asked.
    ceiling: Option<(usize, usize)>,
    churn: Churn,
    grown_since_trim: usize,
}

pub(super) struct Store {
    source: Arc<Source>,
    starts: Arc<Starts>,
    granularity: Option<usize>,
    page_size: usize,
    chunk_size: usize,
    books: Lock<Books>,
}

fn size_of_pages(pages: &[Page]) -> usize {
    pages.iter().map(|page| page.size).sum()
}

impl Store {
    /// It grows by chunks unless it is given the granularity of pages.
    pub(super) fn new(source: Arc<Source>, starts: Arc<Starts>, values: &Values, granularity: Option<usize>) -> Self {
        let books = Books {
            addresses: Addresses::new(granularity.unwrap_or(UNIT)),
            pages: BTreeMap::new(),
            chunks: BTreeMap::new(),
            views: BTreeMap::new(),
            view_bytes: 0,
            view_pages: 0,
            spare: Vec::new(),
            leftovers: Vec::new(),
            held: [Zoned::default(); _],
            ceiling: None,
            churn: Churn::default(),
            grown_since_trim: 0,
        };
        let (page_size, chunk_size) = (values.page_size, values.chunk_size.next_multiple_of(UNIT));
        Self { source, starts, granularity, page_size, chunk_size, books: Lock::new(books) }
    }

    fn driver(&self) -> Result<&dyn Pages> {
        self.source.provider.pages().ok_or_else(|| Error::unsupported("this provider has no pages"))
    }

    /// Gives a domain more memory: what it asks for or, rarely, a spare run that may not be enough.
    pub(super) fn grow(&self, domain: DomainId, growth: Growth) -> Result<Run> {
        if let Some(run) = self.books.lock().spare.extract_if(.., |run| run.zone == growth.zone).next() {
            return Ok(run);
        }
        let grown = match self.granularity {
            Some(unit) => self.grow_by_pages(domain, growth, unit),
            None => self.grow_by_a_chunk(growth),
        };
        if grown.as_ref().is_err_and(is_short) {
            let mut books = self.books.lock();
            (books.churn, books.ceiling) = (Churn::default(), None);
        }
        grown
    }

    fn grow_by_a_chunk(&self, Growth { zone, bytes, block, align, .. }: Growth) -> Result<Run> {
        let wanted = policy::chunk_size(block, self.books.lock().held[0][zone], self.chunk_size);
        let chunk = self.source.take_between(bytes, wanted, align)?;
        self.starts.prepare(zone, chunk.address, chunk.size).inspect_err(|_| persist(|| self.source.give(&chunk)))?;
        let mut books = self.books.lock();
        books.chunks.insert(chunk.address, (chunk, zone));
        books.held[0][zone] += chunk.size;
        Ok(Run { zone, range: chunk.address..chunk.address + chunk.size / UNIT * UNIT, pages: Vec::new() })
    }

    fn grow_by_pages(&self, domain: DomainId, growth: Growth, unit: usize) -> Result<Run> {
        self.destroy_leftovers()?;
        let bytes = growth.bytes.next_multiple_of(unit);
        self.source.admit(bytes)?;
        let (usual, sizes) = match self.page_size.next_multiple_of(unit) {
            0 => {
                let usual = policy::page_size(growth, self.climate(domain, growth)?).next_multiple_of(unit);
                (usual, policy::pages_for(growth, usual, unit))
            }
            fixed => (fixed, vec![fixed; bytes.div_ceil(fixed)]),
        };
        let exact = || (0..bytes).step_by(usual).map(|start| usual.min(bytes - start)).collect();
        let (wanted, gap) = (sizes.iter().sum::<usize>(), growth.at.map_or(0, |at| self.gap_at(at)));
        if wanted > self.source.room() || (bytes..wanted).contains(&gap) {
            return self.add_pages(domain, growth, exact());
        }
        or_if_short(self.add_pages(domain, growth, sizes), |error| {
            if wanted > bytes { self.add_pages(domain, growth, exact()) } else { Err(error) }
        })
    }

    fn climate(&self, domain: DomainId, growth: Growth) -> Result<Climate> {
        let held = self.source.held();
        let known = self.books.lock().ceiling.filter(|&(_, then)| !policy::is_ceiling_stale(then, held));
        let ceiling = match known {
            Some(known) => known,
            None => (self.driver()?.available().map_or(usize::MAX, |free| free + held), held),
        };
        let mut books = self.books.lock();
        books.ceiling = Some(ceiling);
        Ok(Climate {
            held: books.held[domain.index()][growth.zone] + growth.bytes,
            ceiling: ceiling.0.min(self.source.limit().unwrap_or(usize::MAX)),
            churn: books.expected_churn(),
        })
    }

    fn add_pages(&self, domain: DomainId, Growth { zone, at, align, .. }: Growth, sizes: Vec<usize>) -> Result<Run> {
        let (driver, size, mut pages) = (self.driver()?, sizes.iter().sum(), Vec::new());
        let extended = at.and_then(|at| self.books.lock().addresses.take_at(at, size));
        let start = extended.map_or_else(|| self.take_addresses(Use::Heap(domain, zone), size, align), Ok)?;
        let create = |&size: &usize| self.source.gain(size, || driver.create(size)).map(|page| pages.push(page));
        let mapped = sizes.iter().try_for_each(create).and_then(|()| self.map(zone, start, &pages));
        let mut books = self.books.lock();
        if let Err(error) = mapped {
            books.addresses.give(start..start + size);
            books.leftovers.extend(pages);
            drop(books);
            drop(self.destroy_leftovers());
            return Err(error);
        }
        let mut end = start;
        for page in pages {
            books.pages.insert(end, page);
            end += page.size;
        }
        books.grown_since_trim += size;
        *books.held_at(start, zone) += size;
        Ok(Run { zone, range: start..end, pages: sizes })
    }

    fn map(&self, zone: Zone, start: usize, pages: &[Page]) -> Result<()> {
        self.starts.prepare(zone, start, size_of_pages(pages))?;
        // SAFETY: the pages are live, and the addresses are reserved, unmapped, and taken by the caller.
        self.source.call(|| unsafe { self.driver()?.map(pointer(start), pages) })
    }

    fn take_addresses(&self, used_for: Use, size: usize, align: usize) -> Result<usize> {
        let take = |books: &mut Books| books.addresses.take(used_for, size, align);
        if let Some(start) = take(&mut self.books.lock()) {
            return Ok(start);
        }
        let range = or_if_short(self.reserve(used_for, size, align), |error| match self.unreserve()? {
            true => self.reserve(used_for, size, align),
            false => Err(error),
        })?;
        let mut books = self.books.lock();
        books.addresses.add(range, used_for);
        take(&mut books).ok_or_else(|| Error::new(ErrorKind::Corruption, "a reservation is smaller than was asked"))
    }

    fn reserve(&self, used_for: Use, size: usize, align: usize) -> Result<Range<usize>> {
        let (needed, reserved) = {
            let addresses = &self.books.lock().addresses;
            (addresses.needed_for(size, align), addresses.reserved_for(used_for))
        };
        // Twice what can be held, so that the gaps left by trims rarely use the range up.
        let whole = 2 * self.source.info.capacity.unwrap_or(1 << 38).min(1 << 40);
        let usual = if used_for == Use::Heap(DomainId::FIRST, Zone::Large) { whole } else { policy::RESERVATION };
        let spare = sys::spare_addresses();
        let wanted = policy::reservation(needed, usual, reserved, spare);
        if used_for == Use::Views && !policy::views_may_reserve(reserved, wanted, self.source.peak(), spare) {
            return Err(Error::new(ErrorKind::OutOfMemory, "views have used up their addresses"));
        }
        let reserve = |size: usize| {
            let size = size.next_multiple_of(self.granularity.unwrap_or(UNIT));
            let start = self.source.call(|| self.driver()?.reserve(size))?.as_ptr().expose_provenance();
            Ok(start..start + size)
        };
        or_if_short(reserve(wanted), |error| if needed < wanted { reserve(needed) } else { Err(error) })
    }

    /// Ends each reservation that is empty, and says whether there was one.
    fn unreserve(&self) -> Result<bool> {
        let (mut has_ended, next) = (false, || self.books.lock().addresses.remove_empty());
        while let Some((range, used_for)) = next() {
            // SAFETY: this is a whole reservation, and it is empty.
            let ended = self.source.call(|| unsafe { self.driver()?.unreserve(pointer(range.start), range.len()) });
            ended.inspect_err(|_| self.books.lock().addresses.add(range, used_for))?;
            has_ended = true;
        }
        Ok(has_ended)
    }

    /// Maps the pages of these runs a second time, side by side, and gives the new address of the first run's start.
    /// The caller has a part of each page.
    pub(super) fn map_view(&self, runs: &[Range<usize>]) -> Result<usize> {
        let pages = self.books.lock().pages_in(runs.iter().cloned());
        let size = size_of_pages(&pages);
        let start = self.take_addresses(Use::Views, size, 1)?;
        self.map(Zone::Large, start, &pages).inspect_err(|_| self.books.lock().addresses.give(start..start + size))?;
        let mut books = self.books.lock();
        let address = start + runs.first().map_or(0, |first| first.start - books.page_start(first.start));
        (books.view_bytes, books.view_pages) = (books.view_bytes + size, books.view_pages + pages.len());
        books.views.insert(address, (start, pages));
        Ok(address)
    }

    /// The caller knows that no work is pending on that part of the view, and keeps other cuts and releases away.
    pub(super) fn cut_view(&self, cut: &Cut) -> Result<()> {
        let books = self.books.lock();
        let Some((start, pages)) = books.views.get(&cut.address) else { return Ok(()) };
        let kept = books.pages_in(prefix(&cut.runs, cut.keep)).len();
        let (start, pages) = (start + size_of_pages(&pages[..kept]), pages[kept..].to_vec());
        drop(books);
        // SAFETY: those pages are mapped there, and their work is done.
        self.source.call(|| unsafe { self.driver()?.unmap(pointer(start), &pages) })?;
        let (mut books, size) = (self.books.lock(), size_of_pages(&pages));
        (books.view_bytes, books.view_pages) = (books.view_bytes - size, books.view_pages - pages.len());
        books.addresses.give(start..start + size);
        books.views.entry(cut.address).and_modify(|(_, pages)| pages.truncate(kept));
        (kept == 0).then(|| books.views.remove(&cut.address));
        Ok(())
    }

    /// Takes runs that no domain has, for the next growth or release.
    pub(super) fn keep(&self, runs: impl IntoIterator<Item = Run>) {
        self.books.lock().spare.extend(runs);
    }

    pub(super) fn take_spare(&self) -> Vec<Run> {
        std::mem::take(&mut self.books.lock().spare)
    }

    /// Gives runs that are in no view back to the provider. What it fails to take stays spare.
    pub(super) fn release(&self, mut runs: Vec<Run>) -> Result<()> {
        while let Some(run) = runs.last() {
            let released = if run.pages.is_empty() { self.release_chunk(run) } else { self.unmap_run(run) };
            released.inspect_err(|_| self.keep(runs.drain(..)))?;
            runs.pop();
        }
        self.destroy_leftovers()
    }

    fn release_chunk(&self, run: &Run) -> Result<()> {
        // The provider may give this address to another thread as soon as it has it back.
        let Some((chunk, zone)) = self.books.lock().chunks.remove(&run.range.start) else { return Ok(()) };
        self.source.give(&chunk).inspect_err(|_| _ = self.books.lock().chunks.insert(chunk.address, (chunk, zone)))?;
        self.books.lock().held[0][run.zone] -= chunk.size;
        Ok(())
    }

    fn unmap_run(&self, Run { zone, range, .. }: &Run) -> Result<()> {
        let pages = self.books.lock().pages_in([range.clone()]);
        // SAFETY: the pages are mapped there, and a run has no work pending.
        self.source.call(|| unsafe { self.driver()?.unmap(pointer(range.start), &pages) })?;
        let mut books = self.books.lock();
        pages.iter().fold(range.start, |at, page| at + books.pages.remove(&at).map_or(page.size, |page| page.size));
        *books.held_at(range.start, *zone) -= range.len();
        books.addresses.give(range.clone());
        books.leftovers.extend(pages);
        Ok(())
    }

    fn destroy_leftovers(&self) -> Result<()> {
        let next = || self.books.lock().leftovers.pop();
        while let Some(page) = next() {
            // SAFETY: the page is ours, and mapped nowhere.
            let destroyed = self.source.lose(page.size, || unsafe { self.driver()?.destroy(page) });
            destroyed.inspect_err(|_| self.books.lock().leftovers.push(page))?;
        }
        Ok(())
    }

    /// Notes what a trim has released, and the free bytes that it could not.
    pub(super) fn note_trim(&self, released: usize, stranded: usize) {
        let mut books = self.books.lock();
        books.churn.note_trim(released, stranded);
        (books.grown_since_trim, books.ceiling) = (0, None);
    }

    pub(super) fn holdings(&self) -> Vec<Holding> {
        let (books, mut holdings) = (self.books.lock(), Vec::<Holding>::new());
        for (&address, page) in &books.pages {
            match holdings.last_mut().filter(|last| last.address + last.size == address) {
                Some(last) => last.size += page.size,
                None => {
                    let is_small = matches!(books.addresses.use_of(address), Some(Use::Heap(_, Zone::Small)));
                    holdings.push(Holding { address, size: page.size, is_small });
                }
            }
        }
        let holding = |&(Chunk { address, size, .. }, zone)| Holding { address, size, is_small: zone == Zone::Small };
        holdings.extend(books.chunks.values().map(holding));
        holdings
    }

    pub(super) fn reserves(&self, address: usize) -> bool {
        self.books.lock().addresses.use_of(address).is_some()
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.books.lock().addresses.reservations().map(|(range, _)| range.len()).sum()
    }

    /// Checks that the books agree with each other and with the bytes held, while no call is under way.
    #[cfg(test)]
    pub(super) fn validate(&self) {
        let books = self.books.lock();
        let mapped: usize = books.pages.values().map(|page| page.size).sum();
        let chunks: usize = books.chunks.values().map(|(chunk, _)| chunk.size).sum();
        assert_eq!(mapped + chunks + size_of_pages(&books.leftovers), self.source.held());
        assert_eq!(mapped + chunks, books.held.iter().flat_map(|held| held.0).sum());
        assert_eq!(mapped + books.view_bytes, books.addresses.taken());
        let in_views = || books.views.values().flat_map(|(_, pages)| pages);
        assert_eq!((in_views().count(), in_views().map(|page| page.size).sum()), (books.view_pages, books.view_bytes));
        assert!(in_views().all(|page| books.pages.values().any(|known| known == page)), "a view outlived its page");
    }
}

impl Books {
    fn expected_churn(&self) -> usize {
        self.churn.expected(self.grown_since_trim)
    }

    fn page_start(&self, address: usize) -> usize {
        self.pages.range(..=address).next_back().map_or(address, |(&start, _)| start)
    }

    /// The pages that hold any part of these runs.
    fn pages_in(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Vec<Page> {
        runs.into_iter()
            .flat_map(|run| self.pages.range(self.page_start(run.start)..run.end))
            .map(|(_, &page)| page)
            .collect()
    }

    fn held_at(&mut self, address: usize, zone: Zone) -> &mut usize {
        match self.addresses.use_of(address) {
            Some(Use::Heap(domain, zone)) => &mut self.held[domain.index()][zone],
            _ => &mut self.held[0][zone],
        }
    }
}

impl Outlook for Store {
    fn granularity(&self) -> Option<usize> {
        self.granularity
    }

    fn gap_at(&self, address: usize) -> usize {
        self.books.lock().addresses.gap_at(address)
    }

    fn room(&self) -> usize {
        self.source.room()
    }

    fn is_churning(&self) -> bool {
        self.books.lock().expected_churn() > 0
    }

    fn view_load(&self) -> f64 {
        let (books, is_on_device) = (self.books.lock(), self.source.info.memory == MemoryKind::Device);
        policy::view_load(books.view_bytes, books.view_pages, self.source.held(), is_on_device)
    }
}

impl Drop for Store {
    /// The shell has waited for the work on freed blocks; any other is the caller's to finish.
    fn drop(&mut self) {
        let books = self.books.get_mut();
        books.chunks.values().for_each(|(chunk, _)| persist(|| self.source.give(chunk)));
        books.leftovers.extend(books.pages.values());
        let mut mapped = Vec::from_iter(std::mem::take(&mut books.views).into_values());
        mapped.extend(books.pages.iter().map(|(&at, &page)| (at, vec![page])));
        let reservations: Vec<_> = books.addresses.reservations().collect();
        // SAFETY: the pages are mapped there, and their blocks end with the pool. The reservations are then empty.
        unsafe {
            mapped.iter().for_each(|(at, pages)| persist(|| self.driver()?.unmap(pointer(*at), pages)));
            persist(|| self.destroy_leftovers());
            for (range, _) in reservations {
                persist(|| self.driver()?.unreserve(pointer(range.start), range.len()));
            }
        }
    }
}
