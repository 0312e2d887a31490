//! The pool's pages, and every address at which each is mapped.
//!
//! A *frame* is a page's place in the heap. It keeps that place while the page behind it comes and goes, as in a sleep.
//! The table is never locked across a driver call. Only `add` and `add_view` may run beside other calls that change it.

use crate::source::{Source, or_if_short, pointer};
use crate::stream::policy;
use crate::sync::Lock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};
use umpool_providers::{Error, ErrorKind, Page, Pages, Result};

#[derive(Clone, Copy)]
struct Backing {
    page: Page,
    is_on_host: bool,
}

#[derive(Clone, Copy)]
struct Frame {
    size: usize,
    backing: Option<Backing>,
    is_mapped: bool,
    may_overflow: bool,
}

struct View {
    start: usize,
    /// Each one's address in the heap.
    frames: Vec<usize>,
    is_mapped: bool,
}

/// Pages side by side, for one call that maps or unmaps them.
struct Row {
    start: usize,
    pages: Vec<Page>,
    /// Its key, unless it lies in the heap.
    view: Option<usize>,
}

#[derive(Default)]
struct Table {
    frames: BTreeMap<usize, Frame>,
    /// By the address of their blocks.
    views: BTreeMap<usize, View>,
    view_bytes: usize,
    view_pages: usize,
    /// In no frame. A device's are those that the provider failed to destroy. The host's are kept, as they are slow to make.
    loose: Vec<Backing>,
}

pub(in crate::stream) struct Frames {
    source: Arc<Source>,
    table: Lock<Table>,
    /// Read by each call that adds a mapping, so that a sleep can wait for those.
    adding: RwLock<()>,
    /// Held while loose pages are destroyed, so that no caller returns while another still has one of its pages.
    destroying: Lock<()>,
}

fn size_of_pages(pages: &[Page]) -> usize {
    pages.iter().map(|page| page.size).sum()
}

impl Table {
    fn start_of(&self, address: usize) -> usize {
        self.frames.range(..=address).next_back().map_or(address, |(&start, _)| start)
    }

    /// The frames that hold any part of these runs.
    fn under(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Vec<usize> {
        runs.into_iter()
            .flat_map(|run| self.frames.range(self.start_of(run.start)..run.end))
            .map(|(&at, _)| at)
            .collect()
    }

    fn size_of(&self, frames: &[usize]) -> usize {
        frames.iter().map(|at| self.frames[at].size).sum()
    }

    fn pages_of(&self, frames: &[usize]) -> Vec<Page> {
        frames.iter().filter_map(|at| Some(self.frames[at].backing?.page)).collect()
    }

    /// The frames in a range that have pages, and are mapped or are not.
    fn rows_in(&self, range: Range<usize>, are_mapped: bool) -> Vec<Row> {
        let (mut rows, mut end) = (Vec::<Row>::new(), 0);
        for (&start, frame) in self.frames.range(range).filter(|(_, frame)| frame.is_mapped == are_mapped) {
            let Some(Backing { page, .. }) = frame.backing else { continue };
            match rows.last_mut().filter(|_| end == start) {
                Some(row) => row.pages.push(page),
                None => rows.push(Row { start, pages: vec![page], view: None }),
            }
            end = start + frame.size;
        }
        rows
    }

    fn rows(&self, are_mapped: bool) -> Vec<Row> {
        let views = self.views.iter().filter(|(_, view)| view.is_mapped == are_mapped);
        let views =
            views.map(|(&key, view)| Row { start: view.start, pages: self.pages_of(&view.frames), view: Some(key) });
        views.chain(self.rows_in(0..usize::MAX, are_mapped)).collect()
    }
}

/// Pages.
impl Frames {
    pub(super) fn new(source: Arc<Source>) -> Self {
        Self { source, table: Lock::new(Table::default()), adding: RwLock::new(()), destroying: Lock::new(()) }
    }

    pub(super) fn driver(&self) -> Result<&dyn Pages> {
        self.source.provider.pages().ok_or_else(|| Error::unsupported("this provider has no pages"))
    }

    fn create(&self, size: usize, may_overflow: bool) -> Result<Backing> {
        let (driver, source) = (self.driver()?, &self.source);
        // A pool that overflows runs with the device full, and the driver still needs room to load kernels.
        let margin = if source.may_overflow() && source.info.context != 0 { policy::DRIVERS_MARGIN } else { 0 };
        let on_device =
            source.gain(size, || match margin > 0 && driver.available().is_some_and(|free| free < size + margin) {
                true => Err(Error::new(ErrorKind::OutOfMemory, "the device is full")),
                false => driver.create(size),
            });
        or_if_short(on_device.map(|page| Backing { page, is_on_host: false }), |error| {
            if !may_overflow {
                return Err(error);
            }
            let kept = self.table.lock().loose.extract_if(.., |kept| kept.is_on_host && kept.page.size == size).next();
            let new = || {
                source.gain_on_host(size, || driver.create_on_host(size)).map(|page| Backing { page, is_on_host: true })
            };
            kept.map_or_else(|| or_if_short(new(), |_| self.destroy_loose(true).and_then(|()| new())), Ok)
        })
    }

    /// Destroys the device's pages that are in no frame, and the host's if asked.
    pub(in crate::stream) fn destroy_loose(&self, hosts_too: bool) -> Result<()> {
        let _turn = self.destroying.lock_unless_mine();
        let next = || {
            let loose = &mut self.table.lock().loose;
            loose.iter().rposition(|loose| hosts_too || !loose.is_on_host).map(|index| loose.swap_remove(index))
        };
        while let Some(loose @ Backing { page, is_on_host }) = next() {
            // SAFETY: the page is ours, and mapped nowhere.
            let destroy = || unsafe { self.driver()?.destroy(page) };
            let lost = if is_on_host {
                self.source.lose_on_host(page.size, destroy)
            } else {
                self.source.lose(page.size, destroy)
            };
            lost.inspect_err(|_| self.table.lock().loose.push(loose))?;
        }
        Ok(())
    }

    fn map(&self, start: usize, pages: &[Page]) -> Result<()> {
        // SAFETY: the pages are live, and callers have taken the reserved addresses, which are unmapped.
        self.source.call(|| unsafe { self.driver()?.map(pointer(start), pages) })
    }

    fn unmap(&self, start: usize, pages: &[Page]) -> Result<()> {
        // SAFETY: the pages are mapped there, and callers know that no work is pending on those addresses.
        self.source.call(|| unsafe { self.driver()?.unmap(pointer(start), pages) })
    }

    fn set_mapped(&self, rows: Vec<Row>, is_mapped: bool) -> Result<()> {
        for Row { start, pages, view } in rows {
            if is_mapped { self.map(start, &pages) } else { self.unmap(start, &pages) }?;
            let (table, end) = (&mut *self.table.lock(), start + size_of_pages(&pages));
            match view {
                Some(key) => _ = table.views.entry(key).and_modify(|view| view.is_mapped = is_mapped),
                None => table.frames.range_mut(start..end).for_each(|(_, frame)| frame.is_mapped = is_mapped),
            }
        }
        Ok(())
    }

    /// Puts new pages side by side, at addresses that the caller has taken.
    pub(super) fn add(&self, start: usize, sizes: &[usize], may_overflow: bool) -> Result<()> {
        let (_adding, mut backings) = (self.adding.read().unwrap_or_else(PoisonError::into_inner), Vec::new());
        self.source.require_awake()?;
        let created = sizes.iter().try_for_each(|&size| self.create(size, may_overflow).map(|new| backings.push(new)));
        let pages: Vec<_> = backings.iter().map(|backing| backing.page).collect();
        if let Err(error) = created.and_then(|()| self.map(start, &pages)) {
            self.table.lock().loose.extend(backings);
            drop(self.destroy_loose(false));
            return Err(error);
        }
        let (mut table, mut at) = (self.table.lock(), start);
        for backing in backings {
            table
                .frames
                .insert(at, Frame { size: backing.page.size, backing: Some(backing), is_mapped: true, may_overflow });
            at += backing.page.size;
        }
        Ok(())
    }

    /// Unmaps whole frames that are in no view and have no work pending. Their pages are left for `destroy_loose`.
    pub(super) fn remove(&self, range: Range<usize>) -> Result<()> {
        let rows = self.table.lock().rows_in(range.clone(), true);
        self.set_mapped(rows, false)?;
        let table = &mut *self.table.lock();
        for at in table.under([range]) {
            table.loose.extend(table.frames.remove(&at).and_then(|frame| frame.backing));
        }
        Ok(())
    }
}

/// Views.
impl Frames {
    /// The addresses that a view of these runs needs.
    pub(super) fn view_size(&self, runs: &[Range<usize>]) -> usize {
        let table = self.table.lock();
        table.size_of(&table.under(runs.iter().cloned()))
    }

    /// Maps the frames of these runs a second time, and gives the new address of the first run's start.
    pub(super) fn add_view(&self, start: usize, runs: &[Range<usize>]) -> Result<usize> {
        let _adding = self.adding.read().unwrap_or_else(PoisonError::into_inner);
        self.source.require_awake()?;
        let table = self.table.lock();
        let frames = table.under(runs.iter().cloned());
        let (pages, address) = (table.pages_of(&frames), start + (runs[0].start - frames[0]));
        drop(table);
        self.map(start, &pages)?;
        let mut table = self.table.lock();
        (table.view_bytes, table.view_pages) =
            (table.view_bytes + size_of_pages(&pages), table.view_pages + pages.len());
        table.views.insert(address, View { start, frames, is_mapped: true });
        Ok(address)
    }

    /// Unmaps all of a view past the frames of these runs, and gives the addresses that it no longer has.
    pub(super) fn cut_view(
        &self,
        address: usize,
        kept: impl Iterator<Item = Range<usize>>,
    ) -> Result<Option<Range<usize>>> {
        let table = self.table.lock();
        let Some(view) = table.views.get(&address) else { return Ok(None) };
        let (kept, gone) = view.frames.split_at(table.under(kept).len());
        let (start, size, counts) = (view.start + table.size_of(kept), table.size_of(gone), (kept.len(), gone.len()));
        let pages = view.is_mapped.then(|| table.pages_of(gone));
        drop(table);
        pages.map_or(Ok(()), |pages| self.unmap(start, &pages))?;
        let mut table = self.table.lock();
        (table.view_bytes, table.view_pages) = (table.view_bytes - size, table.view_pages - counts.1);
        table.views.entry(address).and_modify(|view| view.frames.truncate(counts.0));
        (counts.0 == 0).then(|| table.views.remove(&address));
        Ok(Some(start..start + size))
    }

    /// The bytes and pages of all views.
    pub(super) fn in_views(&self) -> (usize, usize) {
        let table = self.table.lock();
        (table.view_bytes, table.view_pages)
    }
}

/// Changing the pages behind frames. Nothing uses the memory meanwhile. After a failure, each call can go on where it was.
impl Frames {
    /// For once the pool counts as asleep.
    pub(in crate::stream) fn wait_for_additions(&self) {
        drop(self.adding.write());
    }

    pub(in crate::stream) fn set_all_mapped(&self, are_mapped: bool) -> Result<()> {
        let rows = self.table.lock().rows(!are_mapped);
        self.set_mapped(rows, are_mapped)
    }

    /// Takes the page from each frame, none of which is mapped.
    pub(in crate::stream) fn empty(&self) -> Result<()> {
        {
            let Table { frames, loose, .. } = &mut *self.table.lock();
            loose.extend(frames.values_mut().filter_map(|frame| frame.backing.take()));
        }
        self.destroy_loose(true)
    }

    pub(in crate::stream) fn clear(&self) -> Result<()> {
        self.set_all_mapped(false).and_then(|()| self.empty())
    }

    /// Gives a page to each frame that has none. The device's memory goes first to those that can have no other.
    pub(in crate::stream) fn fill(&self) -> Result<()> {
        let mut empty = self.select(|frame| frame.backing.is_none());
        empty.sort_by_key(|(_, frame)| frame.may_overflow);
        self.source.admit(empty.iter().filter(|(_, frame)| !frame.may_overflow).map(|(_, frame)| frame.size).sum())?;
        empty.into_iter().try_for_each(|(at, frame)| {
            self.create(frame.size, frame.may_overflow).map(|new| _ = self.set_backing(at, new))
        })
    }

    fn set_backing(&self, at: usize, backing: Backing) -> Option<Backing> {
        self.table.lock().frames.get_mut(&at)?.backing.replace(backing)
    }

    /// Moves a host page's contents to a new page of the device, by way of `spare`: unmapped addresses of the caller's.
    pub(super) fn move_to_device(&self, frame: Range<usize>, spare: usize) -> Result<()> {
        let new = self.create(frame.len(), false)?;
        let rows = |are_mapped| self.table.lock().rows_in(frame.clone(), are_mapped);
        let copied = self.map(spare, &[new.page]).and_then(|()| {
            // SAFETY: both are whole mapped pages, which nothing else uses.
            let copied = unsafe { self.source.provider.copy(pointer(spare), pointer(frame.start), frame.len()) };
            self.unmap(spare, &[new.page]).or_else(|_| self.unmap(spare, &[new.page])).and(copied)
        });
        let unmapped = copied.and_then(|()| self.set_mapped(rows(true), false));
        let unused = if unmapped.is_ok() { self.set_backing(frame.start, new) } else { Some(new) };
        self.table.lock().loose.extend(unused);
        // Its blocks are live, so this gets a second chance.
        unmapped.and(self.set_mapped(rows(false), true).or_else(|_| self.set_mapped(rows(false), true)))
    }
}

/// Looking inside.
impl Frames {
    fn select(&self, is_wanted: impl Fn(&Frame) -> bool) -> Vec<(usize, Frame)> {
        self.table.lock().frames.iter().filter(|(_, frame)| is_wanted(frame)).map(|(&at, &frame)| (at, frame)).collect()
    }

    fn ranges(&self, is_wanted: impl Fn(Option<Backing>) -> bool) -> Vec<Range<usize>> {
        self.select(|frame| is_wanted(frame.backing)).into_iter().map(|(at, frame)| at..at + frame.size).collect()
    }

    /// The frames that have a page, in order.
    pub(super) fn filled(&self) -> Vec<Range<usize>> {
        self.ranges(|backing| backing.is_some())
    }

    pub(in crate::stream) fn on_host(&self) -> Vec<Range<usize>> {
        self.ranges(|backing| backing.is_some_and(|backing| backing.is_on_host))
    }

    /// The bytes of the frames that do not count as held.
    pub(in crate::stream) fn bytes_off_device(&self) -> usize {
        self.ranges(|backing| backing.is_none_or(|backing| backing.is_on_host)).iter().map(Range::len).sum()
    }

    pub(super) fn loose_host_bytes(&self) -> usize {
        self.table.lock().loose.iter().filter(|loose| loose.is_on_host).map(|loose| loose.page.size).sum()
    }

    pub(super) fn may_overflow(&self, frame: usize) -> bool {
        self.table.lock().frames.get(&frame).is_some_and(|frame| frame.may_overflow)
    }

    /// The first start of a frame at or after `address`, or the end of the frame that it lies in.
    pub(super) fn end_of(&self, address: usize) -> usize {
        self.table
            .lock()
            .frames
            .range(..address)
            .next_back()
            .map_or(address, |(at, frame)| address.max(at + frame.size))
    }

    /// Checks the table while no call is under way. Gives the bytes of the device's pages, of frames and of views.
    #[cfg(test)]
    pub(super) fn validate(&self) -> [usize; 3] {
        let table = self.table.lock();
        let in_views: Vec<_> = table.views.values().flat_map(|view| view.frames.clone()).collect();
        assert_eq!((in_views.len(), table.size_of(&in_views)), (table.view_pages, table.view_bytes));
        let backings = table.frames.values().filter_map(|frame| frame.backing).chain(table.loose.iter().copied());
        let on_device = backings.filter(|backing| !backing.is_on_host).map(|backing| backing.page.size).sum();
        [on_device, table.frames.values().map(|frame| frame.size).sum(), table.view_bytes]
    }
}
