//! The page store: the pool's addresses and pages, or its chunks, and every driver call on them.
//!
//! Its books are never locked across a driver call. Whoever makes one first takes what it concerns out of the books, or
//! out of its domain, so that no other thread can reach it meanwhile.

mod addresses;
mod frames;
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
pub(super) use frames::Frames;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use umpool_providers::{Error, ErrorKind, MemoryKind, Result, sys};

struct Books {
    addresses: Addresses,
    chunks: BTreeMap<usize, (Chunk, Zone)>,
    /// Mapped, and in no domain, after a call that failed.
    spare: Vec<Run>,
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
    frames: Frames,
}

impl Store {
    /// It grows by chunks unless it is given the granularity of pages.
    pub(super) fn new(source: Arc<Source>, starts: Arc<Starts>, values: &Values, granularity: Option<usize>) -> Self {
        let books = Books {
            addresses: Addresses::new(granularity.unwrap_or(UNIT)),
            chunks: BTreeMap::new(),
            spare: Vec::new(),
            held: [Zoned::default(); _],
            ceiling: None,
            churn: Churn::default(),
            grown_since_trim: 0,
        };
        let (page_size, chunk_size) = (values.page_size, values.chunk_size.next_multiple_of(UNIT));
        Self {
            frames: Frames::new(source.clone()),
            source,
            starts,
            granularity,
            page_size,
            chunk_size,
            books: Lock::new(books),
        }
    }

    pub(super) fn frames(&self) -> &Frames {
        &self.frames
    }

    /// Gives a domain more memory: what it asks for or, rarely, a spare run that may not be enough.
    pub(super) fn grow(&self, domain: DomainId, growth: Growth) -> Result<Run> {
        let overflows = domain == DomainId::OVERFLOW && self.source.may_overflow();
        let suits = |run: &mut Run| run.zone == growth.zone && self.frames.may_overflow(run.range.start) == overflows;
        if let Some(run) = self.books.lock().spare.extract_if(.., suits).next() {
            return Ok(run);
        }
        let grown = match self.granularity {
            Some(unit) if overflows => self
                .admit(growth.bytes, true)
                .and_then(|()| self.add_pages(domain, growth, policy::plain_pages(growth.bytes, unit))),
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

    /// Refuses a growth that cannot succeed, since host pages take long to make.
    fn admit(&self, bytes: usize, may_overflow: bool) -> Result<()> {
        self.frames.destroy_loose(false)?;
        if !may_overflow {
            return self.source.admit(bytes);
        }
        let on_device = self.source.room().min(self.frames.driver()?.available().unwrap_or(usize::MAX));
        let on_host = self.source.overflow_room() + self.frames.loose_host_bytes();
        (bytes <= on_device.saturating_add(on_host)).then_some(()).ok_or_else(Source::over_overflow)
    }

    fn grow_by_pages(&self, domain: DomainId, growth: Growth, unit: usize) -> Result<Run> {
        let bytes = growth.bytes.next_multiple_of(unit);
        self.admit(bytes, false)?;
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
            None => (self.frames.driver()?.available().map_or(usize::MAX, |free| free + held), held),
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
        let (size, may_overflow) = (sizes.iter().sum(), domain == DomainId::OVERFLOW && self.source.may_overflow());
        let extended = at.and_then(|at| self.books.lock().addresses.take_at(at, size));
        let start = extended.map_or_else(|| self.take_addresses(Use::Heap(domain, zone), size, align), Ok)?;
        let added = self.starts.prepare(zone, start, size).and_then(|()| self.frames.add(start, &sizes, may_overflow));
        let mut books = self.books.lock();
        added.inspect_err(|_| books.addresses.give(start..start + size))?;
        books.grown_since_trim += size;
        *books.held_at(start, zone) += size;
        Ok(Run { zone, range: start..start + size, pages: sizes })
    }

    fn unit(&self) -> usize {
        self.granularity.unwrap_or(UNIT)
    }

    /// Takes addresses that are no domain's.
    pub(super) fn take_range(&self, size: usize) -> Result<usize> {
        self.take_addresses(Use::Other, size.next_multiple_of(self.unit()), 1)
    }

    pub(super) fn give_range(&self, start: usize, size: usize) {
        self.books.lock().addresses.give(start..start + size.next_multiple_of(self.unit()));
    }

    /// Adds or removes pages at the end of those in such a range, so that `size` bytes have some. Gives the bytes that do.
    pub(super) fn back(&self, start: usize, [backed, size]: [usize; 2], may_overflow: bool) -> Result<usize> {
        if size > backed {
            let added = (size - backed).next_multiple_of(self.unit());
            self.admit(added, may_overflow)?;
            return self
                .frames
                .add(start + backed, &policy::plain_pages(added, self.unit()), may_overflow)
                .map(|()| backed + added);
        }
        let end = self.frames.end_of(start + size);
        if end < start + backed {
            self.frames.remove(end..start + backed)?;
            // What the provider fails to take goes with the next growth or release.
            let _ = self.frames.destroy_loose(false);
        }
        Ok(end - start)
    }

    /// Replaces host pages by the device's until that is full. Nothing uses them meanwhile.
    pub(super) fn move_to_device(&self) -> Result<()> {
        self.frames.set_all_mapped(true)?;
        let frames = self.frames.on_host();
        let Some(most) = frames.iter().map(Range::len).max() else { return Ok(()) };
        let spare = self.take_range(most)?;
        let moved =
            or_if_short(frames.into_iter().try_for_each(|frame| self.frames.move_to_device(frame, spare)), |_| Ok(()));
        // After another failure, a page may still be mapped there.
        moved.map(|()| self.give_range(spare, most))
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
            let size = size.next_multiple_of(self.unit());
            let start = self.source.call(|| self.frames.driver()?.reserve(size))?.as_ptr().expose_provenance();
            Ok(start..start + size)
        };
        or_if_short(reserve(wanted), |error| if needed < wanted { reserve(needed) } else { Err(error) })
    }

    /// Ends each reservation that is empty, and says whether there was one.
    fn unreserve(&self) -> Result<bool> {
        let (mut has_ended, next) = (false, || self.books.lock().addresses.remove_empty());
        while let Some((range, used_for)) = next() {
            // SAFETY: this is a whole reservation, and it is empty.
            let ended =
                self.source.call(|| unsafe { self.frames.driver()?.unreserve(pointer(range.start), range.len()) });
            ended.inspect_err(|_| self.books.lock().addresses.add(range, used_for))?;
            has_ended = true;
        }
        Ok(has_ended)
    }

    /// Maps the pages of these runs a second time, side by side, and gives the new address of the first run's start.
    /// The caller has a part of each page.
    pub(super) fn map_view(&self, runs: &[Range<usize>]) -> Result<usize> {
        let size = self.frames.view_size(runs);
        let start = self.take_addresses(Use::Views, size, 1)?;
        let mapped = self.starts.prepare(Zone::Large, start, size).and_then(|()| self.frames.add_view(start, runs));
        mapped.inspect_err(|_| self.books.lock().addresses.give(start..start + size))
    }

    /// The caller knows that no work is pending on that part of the view, and keeps other cuts and releases away.
    pub(super) fn cut_view(&self, cut: &Cut) -> Result<()> {
        let unused = self.frames.cut_view(cut.address, prefix(&cut.runs, cut.keep))?;
        unused.into_iter().for_each(|range| self.books.lock().addresses.give(range));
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
        self.frames.destroy_loose(false)
    }

    fn release_chunk(&self, run: &Run) -> Result<()> {
        // The provider may give this address to another thread as soon as it has it back.
        let Some((chunk, zone)) = self.books.lock().chunks.remove(&run.range.start) else { return Ok(()) };
        self.source.give(&chunk).inspect_err(|_| _ = self.books.lock().chunks.insert(chunk.address, (chunk, zone)))?;
        self.books.lock().held[0][run.zone] -= chunk.size;
        Ok(())
    }

    fn unmap_run(&self, Run { zone, range, .. }: &Run) -> Result<()> {
        self.frames.remove(range.clone())?;
        let mut books = self.books.lock();
        *books.held_at(range.start, *zone) -= range.len();
        books.addresses.give(range.clone());
        Ok(())
    }

    /// Notes what a trim has released, and the free bytes that it could not.
    pub(super) fn note_trim(&self, released: usize, stranded: usize) {
        let mut books = self.books.lock();
        books.churn.note_trim(released, stranded);
        (books.grown_since_trim, books.ceiling) = (0, None);
    }

    pub(super) fn holdings(&self) -> Vec<Holding> {
        let (frames, books, mut holdings) = (self.frames.filled(), self.books.lock(), Vec::<Holding>::new());
        for (address, size) in frames.iter().map(|frame| (frame.start, frame.len())) {
            match holdings.last_mut().filter(|last| last.address + last.size == address) {
                Some(last) => last.size += size,
                None => {
                    let is_small = matches!(books.addresses.use_of(address), Some(Use::Heap(_, Zone::Small)));
                    holdings.push(Holding { address, size, is_small });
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
        let ([on_device, in_frames, in_views], books) = (self.frames.validate(), self.books.lock());
        let chunks: usize = books.chunks.values().map(|(chunk, _)| chunk.size).sum();
        assert_eq!(on_device + chunks, self.source.held());
        assert_eq!(in_frames + chunks, books.held.iter().flat_map(|held| held.0).sum());
        assert_eq!(in_frames + in_views, books.addresses.taken());
    }
}

impl Books {
    fn expected_churn(&self) -> usize {
        self.churn.expected(self.grown_since_trim)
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
        let ((bytes, pages), is_on_device) = (self.frames.in_views(), self.source.info.memory == MemoryKind::Device);
        policy::view_load(bytes, pages, self.source.held(), is_on_device)
    }
}

impl Drop for Store {
    /// The shell has waited for the work on freed blocks; any other is the caller's to finish.
    fn drop(&mut self) {
        let books = self.books.get_mut();
        books.chunks.values().for_each(|(chunk, _)| persist(|| self.source.give(chunk)));
        persist(|| self.frames.clear());
        for (range, _) in books.addresses.reservations() {
            // SAFETY: the blocks end with the pool, and the reservations are empty now.
            persist(|| unsafe { self.frames.driver()?.unreserve(pointer(range.start), range.len()) });
        }
    }
}
