//! The file beside a trace that has what RMM's layout has no place for. `docs/traces.md` gives its format.
//!
//! It is made only once there is something to note.

use super::entry::Entry;
use super::texts;
use crate::meta::MetaMap;
use std::ffi::CString;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use umpool_providers::{MemoryKind, ProviderInfo, sys};

/// Text is written in pieces of about this size.
const PIECE: usize = 32 << 10;

/// How things stood when a request failed.
#[derive(Clone, Copy)]
pub(super) struct Shortage {
    pub held_bytes: usize,
    /// The most that the trace's pools could have held together.
    pub limit_bytes: Option<usize>,
    /// What the device had free.
    pub free_bytes: Option<usize>,
}

/// An empty field for `None`.
struct Maybe(Option<usize>);

impl Display for Maybe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |number| number.fmt(f))
    }
}

pub(super) struct Notes {
    path: CString,
    file: Option<File>,
    provider: (&'static str, MemoryKind, Option<usize>),
    /// The texts that the file has.
    written: MetaMap<u32, ()>,
    /// Shorter than a piece between calls, so that it never grows.
    text: Vec<u8>,
}

impl Notes {
    /// `None` if the trace is no ordinary file.
    pub(super) fn beside(trace: &Path, starts_now: bool) -> Option<Self> {
        let mut path = trace.canonicalize().ok().filter(|path| path.is_file())?.into_os_string();
        path.push(".notes");
        starts_now.then(|| std::fs::remove_file(&path));
        let mut text = Vec::new();
        text.try_reserve_exact(PIECE + 2 * texts::LONGEST + 1024).ok()?;
        let (path, provider) = (CString::new(path.into_vec()).ok()?, ("", MemoryKind::Device, None));
        Some(Self { path, file: None, provider, written: MetaMap::default(), text })
    }

    pub(super) fn describe(&mut self, provider: &ProviderInfo) {
        self.provider = (provider.kind, provider.memory, provider.capacity);
    }

    pub(super) fn start_over(&mut self) {
        self.file = None;
        self.written.clear();
        self.text.clear();
    }

    pub(super) fn add_origin(&mut self, row: u64, entry: &Entry) -> io::Result<()> {
        for number in [entry.stack, entry.label].into_iter().filter(|&number| number != 0) {
            self.written.try_reserve(1).or(Err(io::ErrorKind::OutOfMemory))?;
            if self.written.insert(number, ()).is_none() {
                write!(self.text, "text\t{number}\t")?;
                texts::read(number, |text| self.text.extend_from_slice(text));
                self.text.push(b'\n');
            }
        }
        let Entry { address, size, stack, label, shift, .. } = *entry;
        writeln!(self.text, "origin\t{row}\t{address:#x}\t{stack}\t{}\t{label}", size.max(1 << shift))?;
        if self.text.len() >= PIECE { self.flush() } else { Ok(()) }
    }

    pub(super) fn add_failure(&mut self, row: u64, shortage: Shortage) -> io::Result<()> {
        let (held, limit, free) = (shortage.held_bytes, Maybe(shortage.limit_bytes), Maybe(shortage.free_bytes));
        writeln!(self.text, "failure\t{row}\t{held}\t{limit}\t{free}").and_then(|()| self.flush())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        if self.text.is_empty() {
            return Ok(());
        }
        sys::without_signals(|| self.write())
    }

    fn write(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let (mut file, (kind, memory, size)) = (sys::create(&self.path)?, self.provider);
                write!(file, "umpool-notes\t1\nprovider\t{kind}\t{memory}\t{}\n", Maybe(size))?;
                self.file.insert(file)
            }
        };
        let written = file.write_all(&self.text);
        self.text.clear();
        written
    }
}
