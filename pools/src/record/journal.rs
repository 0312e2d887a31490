//! Turns events into rows of a file: all of them, or the latest when the pool runs out.

use super::entry::{Action, Entry, HEADER};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use umpool_providers::{Error, Result};

/// Text is written in pieces that stay in the processor's cache.
const PIECE: usize = 256 << 10;

pub(super) struct Journal {
    path: PathBuf,
    file: File,
    text: Vec<u8>,
    /// The allocation of each live block.
    live: FxHashMap<usize, Entry>,
    time_us: u64,
    /// How many events a flight recorder keeps, or 0.
    capacity: usize,
    latest: VecDeque<Entry>,
}

impl Journal {
    pub(super) fn open(path: PathBuf, capacity: usize) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| Error::input(format!("cannot record to {}: {why}", path.display()));
        let file = File::options().append(true).create(true).open(&path).map_err(|error| refuse(&error))?;
        if file.metadata().is_ok_and(|about| about.is_file()) {
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Err(refuse(&"another pool is recording to it; put {pid} or {device} in the name"));
            } else if capacity == 0 {
                file.set_len(0).map_err(|error| refuse(&error))?;
            }
        }
        let text = if capacity == 0 { HEADER.to_vec() } else { Vec::new() };
        Ok(Self { path, file, text, live: FxHashMap::default(), time_us: 0, capacity, latest: VecDeque::new() })
    }

    /// A child may have the file open too, and would keep its lock.
    pub(super) fn close(self) {
        let _ = self.file.unlock();
    }

    /// After a failure, gives the warning to log.
    pub(super) fn write(&mut self, entries: impl Iterator<Item = Entry>) -> Result<(), String> {
        self.write_entries(entries).map_err(|error| format!("the trace {} has stopped: {error}", self.path.display()))
    }

    fn write_entries(&mut self, entries: impl Iterator<Item = Entry>) -> io::Result<()> {
        for mut entry in entries {
            match entry.action {
                Action::Allocate => drop(self.live.insert(entry.address, entry)),
                // A free that matches nothing was refused by the pool.
                Action::Free | Action::FreeOwned => {
                    let Some(allocation) = self.live.remove(&entry.address) else { continue };
                    let stream = if entry.action == Action::Free { entry.stream } else { allocation.stream };
                    entry = Entry { size: allocation.size, stream, action: Action::Free, ..entry };
                }
                Action::Failure => {}
            }
            // Threads read the clock just before they join the queue.
            self.time_us = self.time_us.max(entry.time);
            entry.time = self.time_us;
            if self.capacity == 0 {
                entry.append_to(&mut self.text)
            } else {
                self.remember(entry)
            }
            if self.text.len() >= PIECE {
                self.write_text()?;
            }
        }
        self.write_text()
    }

    fn remember(&mut self, entry: Entry) {
        if self.latest.len() == self.capacity {
            self.latest.pop_front();
        }
        self.latest.push_back(entry);
        if entry.action != Action::Failure {
            return;
        }
        // Undoing the latest events leaves the blocks that were live before them.
        let mut earlier = self.live.clone();
        for &entry in self.latest.iter().rev() {
            match entry.action {
                Action::Free => earlier.insert(entry.address, Entry { action: Action::Allocate, ..entry }),
                _ => earlier.remove(&entry.address),
            };
        }
        let mut earlier: Vec<_> = earlier.into_values().collect();
        earlier.sort_unstable_by_key(|entry| (entry.time, entry.address));
        self.text = HEADER.to_vec();
        let time = self.latest[0].time;
        let all = earlier.into_iter().map(|entry| Entry { time, ..entry }).chain(self.latest.iter().copied());
        all.for_each(|entry| entry.append_to(&mut self.text));
    }

    fn write_text(&mut self) -> io::Result<()> {
        if self.text.is_empty() {
            return Ok(());
        } else if self.capacity > 0 {
            // A pipe cannot be emptied, and simply gets each record in turn.
            let _ = self.file.set_len(0);
        }
        let whole_rows = self.file.seek(io::SeekFrom::End(0));
        let written = self.file.write_all(&self.text);
        self.text.clear();
        written.inspect_err(|_| drop(whole_rows.and_then(|len| self.file.set_len(len))))
    }
}
