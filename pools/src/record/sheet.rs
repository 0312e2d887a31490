//! A trace's file, which holds only whole rows, and its notes.

use super::entry::{Action, Entry, HEADER, ROW_ROOM};
use super::notes::{Notes, Shortage};
use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use umpool_providers::{Error, ProviderInfo, Result, sys};

/// Text is written in pieces that stay in the processor's cache.
const PIECE: usize = 256 << 10;

pub(super) struct Sheet {
    path: PathBuf,
    file: File,
    /// Shorter than a piece between calls, so that it never grows.
    text: Vec<u8>,
    rows: u64,
    notes: Option<Notes>,
    /// Why the notes have stopped, until somebody has been told.
    complaint: Option<io::Error>,
}

impl Sheet {
    /// Unless it `starts_now`, the file keeps what it holds until `start_over`.
    pub(super) fn open(path: PathBuf, starts_now: bool) -> Result<Self> {
        let refuse = |why: &dyn std::fmt::Display| Error::input(format!("cannot record to {}: {why}", path.display()));
        let file = File::options().append(true).create(true).open(&path).map_err(|error| refuse(&error))?;
        if file.metadata().is_ok_and(|about| about.is_file()) {
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Err(refuse(&"another pool is recording to it; put {pid} or {device} in the name"));
            } else if starts_now {
                file.set_len(0).map_err(|error| refuse(&error))?;
            }
        }
        let mut text = Vec::new();
        text.try_reserve_exact(PIECE + ROW_ROOM).map_err(|error| refuse(&error))?;
        starts_now.then(|| text.extend_from_slice(HEADER));
        Ok(Self { notes: Notes::beside(&path, starts_now), path, file, text, rows: 0, complaint: None })
    }

    /// The trace goes on if its notes cannot.
    fn note(&mut self, add: impl FnOnce(&mut Notes) -> io::Result<()>) {
        if let Some(Err(error)) = self.notes.as_mut().map(add) {
            // Dropping them would call the heap.
            std::mem::forget(self.notes.take());
            self.complaint = Some(error);
        }
    }

    pub(super) fn take_complaint(&mut self) -> Option<io::Error> {
        self.complaint.take()
    }

    pub(super) fn describe(&mut self, provider: &ProviderInfo) {
        self.notes.iter_mut().for_each(|notes| notes.describe(provider));
    }

    /// For the last row, which is a failure.
    pub(super) fn explain(&mut self, shortage: Shortage) {
        let row = self.rows;
        self.note(|notes| notes.add_failure(row, shortage));
    }

    /// Gives the path. A child may have the file open too, and would keep its lock.
    pub(super) fn close(self) -> PathBuf {
        let _ = self.file.unlock();
        self.path
    }

    /// Drops every row. A pipe cannot be emptied, and simply gets the header again.
    pub(super) fn start_over(&mut self) {
        let _ = self.file.set_len(0);
        self.text.clear();
        self.text.extend_from_slice(HEADER);
        self.rows = 0;
        self.notes.iter_mut().for_each(Notes::start_over);
    }

    #[inline]
    pub(super) fn add(&mut self, entry: Entry) -> io::Result<()> {
        entry.append_to(&mut self.text);
        self.rows += 1;
        if entry.stack | entry.label != 0 && entry.action != Action::Free {
            let row = self.rows;
            self.note(|notes| notes.add_origin(row, &entry));
        }
        if self.text.len() >= PIECE { self.flush() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.note(Notes::flush);
        if self.text.is_empty() {
            return Ok(());
        }
        let whole_rows = self.file.seek(io::SeekFrom::End(0));
        let written = sys::without_signals(|| self.file.write_all(&self.text));
        self.text.clear();
        written.inspect_err(|_| drop(whole_rows.and_then(|len| self.file.set_len(len))))
    }
}
