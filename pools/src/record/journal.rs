//! Turns events into rows of a file: all of them, or the latest when the pool runs out.

use super::entry::{Action, Entry};
use super::notes::Shortage;
use super::sheet::Sheet;
use crate::meta::{MetaMap, MetaVec};
use std::io;
use std::path::PathBuf;
use umpool_providers::Result;

/// A table with room for this many blocks is not worth shrinking.
const SMALL_TABLE: usize = 16 << 10;

/// The allocation of each live block.
type Live = MetaMap<usize, Entry>;

pub(super) struct Journal {
    sheet: Sheet,
    live: Live,
    time_us: u64,
    /// How many events a flight recorder keeps, or 0.
    capacity: usize,
    /// Once it is full, a ring that starts at `oldest`.
    latest: MetaVec<Entry>,
    oldest: usize,
}

fn no_room<E>(_: E) -> io::Error {
    io::ErrorKind::OutOfMemory.into()
}

/// A copy with room for `more` blocks.
fn copy_of(live: &Live, more: usize) -> io::Result<Live> {
    let mut copy = Live::default();
    copy.try_reserve(live.len() + more).map_err(no_room)?;
    copy.extend(live.iter());
    Ok(copy)
}

fn insert(live: &mut Live, allocation: Entry) -> io::Result<()> {
    live.try_reserve(1).map_err(no_room)?;
    live.insert(allocation.address, allocation);
    Ok(())
}

impl Journal {
    pub(super) fn open(path: PathBuf, capacity: usize) -> Result<Self> {
        let sheet = Sheet::open(path, capacity == 0)?;
        Ok(Self { sheet, live: Live::default(), time_us: 0, capacity, latest: MetaVec::new(), oldest: 0 })
    }

    /// Gives the file's path.
    pub(super) fn close(self) -> PathBuf {
        self.sheet.close()
    }

    pub(super) fn sheet(&mut self) -> &mut Sheet {
        &mut self.sheet
    }

    pub(super) fn fail(&mut self, entry: Entry, shortage: Shortage) -> io::Result<()> {
        self.note(entry)?;
        (self.capacity > 0).then(|| self.write_latest()).transpose()?;
        self.sheet.explain(shortage);
        self.sheet.flush()
    }

    pub(super) fn write(&mut self, mut entries: impl Iterator<Item = Entry>) -> io::Result<()> {
        let noted = entries.try_for_each(|entry| self.note(entry));
        noted.and(self.sheet.flush())
    }

    fn note(&mut self, mut entry: Entry) -> io::Result<()> {
        match entry.action {
            Action::Allocate => insert(&mut self.live, entry)?,
            // A free that matches nothing was refused by the pool.
            Action::Free | Action::FreeOwned => {
                let Some(allocation) = self.live.remove(&entry.address) else { return Ok(()) };
                let stream = if entry.action == Action::Free { entry.stream } else { allocation.stream };
                entry = Entry { time: entry.time, thread: entry.thread, stream, action: Action::Free, ..allocation };
            }
            Action::Failure => {}
        }
        // Threads read the clock just before they join the queue.
        self.time_us = self.time_us.max(entry.time);
        entry.time = self.time_us;
        if self.capacity == 0 { self.sheet.add(entry) } else { self.remember(entry) }
    }

    fn remember(&mut self, entry: Entry) -> io::Result<()> {
        if self.latest.len() < self.capacity {
            self.latest.push(entry).map_err(no_room)?;
        } else {
            self.latest[self.oldest] = entry;
            self.oldest = (self.oldest + 1) % self.capacity;
        }
        Ok(())
    }

    fn write_latest(&mut self) -> io::Result<()> {
        self.latest.rotate_left(std::mem::take(&mut self.oldest));
        // Undoing the latest events leaves the blocks that were live before them.
        let mut before = copy_of(&self.live, 0)?;
        for &entry in self.latest.iter().rev() {
            match entry.action {
                Action::Free => insert(&mut before, Entry { action: Action::Allocate, ..entry })?,
                _ => drop(before.remove(&entry.address)),
            }
        }
        let mut earlier = MetaVec::new();
        before.into_values().try_for_each(|entry| earlier.push(entry)).map_err(no_room)?;
        earlier.sort_unstable_by_key(|entry| (entry.time, entry.address));
        self.sheet.start_over();
        // They keep their times, by which a slow leak shows. That of a block which has been freed since is lost.
        let first = self.latest[0].time;
        let earlier = earlier.iter().map(|&entry| Entry { time: entry.time.min(first), ..entry });
        let mut all = earlier.chain(self.latest.iter().copied());
        all.try_for_each(|entry| self.sheet.add(entry))
    }

    /// Moves to a smaller table if most of this one is unused, and there is room to.
    pub(super) fn shrink(&mut self) {
        let slots = self.live.allocation_size() / size_of::<(usize, Entry)>();
        if slots > SMALL_TABLE.max(8 * self.live.len())
            && let Ok(smaller) = copy_of(&self.live, self.live.len())
        {
            self.live = smaller;
        }
    }
}
