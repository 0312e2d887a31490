//! Traces, whatever their format: allocations and frees in order.

mod builder;
mod pickle;
mod rmm;
mod snapshot;

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use umpool::{Error, Result};

/// The limit on a file, both as it is and decompressed.
const MAX_BYTES: u64 = 2 << 30;
const LARGEST: usize = 15;
const EMBEDDED: (&str, &[u8]) =
    ("bert_serve_4streams", include_bytes!("../../../../traces/bert_serve_4streams.csv.gz"));

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub size: usize,
    /// Numbers the block among those that are live. It is used again after the free.
    pub slot: u32,
    pub stream: u16,
    pub is_alloc: bool,
}

/// The events of one device. Every free matches an earlier allocation.
#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    pub name: String,
    pub events: Vec<Event>,
    /// For each event, microseconds from the first. Empty if the file has no usable times.
    pub times: Vec<u64>,
    pub slots: usize,
    pub streams: usize,
    pub allocations: usize,
    pub peak_live_bytes: usize,
    /// The event that first reaches the peak.
    pub peak_event: usize,
    /// What was left out or mended, and how often.
    pub skipped: BTreeMap<&'static str, u64>,
    /// What the recorded program's own allocator held, from each of these events on. Only a snapshot says.
    pub recorded_held: Vec<(usize, usize)>,
    /// For `largest_at_peak`, the frames that allocated the block, innermost first.
    pub call_sites: BTreeMap<usize, Vec<String>>,
}

impl Trace {
    /// The events that allocated the blocks that are live at the peak.
    pub fn live_at_peak(&self) -> impl Iterator<Item = usize> {
        let mut live = vec![None; self.slots];
        for (index, event) in self.events.iter().enumerate().take(self.peak_event + 1) {
            live[event.slot as usize] = event.is_alloc.then_some(index);
        }
        live.into_iter().flatten()
    }

    /// The same for the largest few, largest first.
    pub fn largest_at_peak(&self) -> Vec<usize> {
        let mut events: Vec<_> = self.live_at_peak().collect();
        events.sort_unstable_by_key(|&event| (std::cmp::Reverse(self.events[event].size), event));
        events.truncate(LARGEST);
        events
    }
}

/// Fails once more than a set number of bytes have been read.
struct Capped<R>(R, u64);

impl<R: Read> Read for Capped<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1 = self.1.checked_sub(count as u64).ok_or_else(|| io::Error::other("a trace may be at most 2 GiB"))?;
        Ok(count)
    }
}

fn unreadable(file: &str, error: impl std::fmt::Display) -> Error {
    Error::input(format!("{file}: {error}"))
}

/// Reads a trace from bytes, which may be gzipped. `file` is for errors, and `name` for results.
pub fn read(file: &str, name: &str, input: impl Read) -> Result<Vec<Trace>> {
    let mut raw = BufReader::with_capacity(1 << 16, input);
    let plain: Box<dyn Read + '_> = match raw.fill_buf().map_err(|error| unreadable(file, error))? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(raw)),
        _ => Box::new(raw),
    };
    let mut plain = BufReader::new(Capped(plain, MAX_BYTES));
    // No text starts with this byte, and every pickle since protocol 2 does.
    if !plain.fill_buf().map_err(|error| unreadable(file, error))?.starts_with(&[0x80]) {
        return Ok(vec![rmm::read(file, name, plain)?]);
    }
    let mut bytes = Vec::new();
    plain.read_to_end(&mut bytes).map_err(|error| unreadable(file, error))?;
    snapshot::read(file, name, &bytes)
}

fn open(path: &Path) -> Result<Vec<Trace>> {
    let label = path.display().to_string();
    let file = std::fs::File::open(path).map_err(|error| unreadable(&label, error))?;
    let size = file.metadata().map_err(|error| unreadable(&label, error))?.len();
    if size > MAX_BYTES {
        return Err(unreadable(&label, "a trace may be at most 2 GiB"));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = [".gz", ".csv", ".pickle"].iter().fold(&*name, |name, end| name.strip_suffix(end).unwrap_or(name));
    read(&label, name, crate::output::progress(format_args!("reading {name}"), size).wrap_read(file))
}

/// Reads the files, or the embedded trace if there are none, and reports what was skipped.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Trace>> {
    let traces = match paths {
        [] => read(EMBEDDED.0, EMBEDDED.0, EMBEDDED.1)?,
        _ => paths.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
    };
    for trace in &traces {
        trace
            .skipped
            .iter()
            .for_each(|(what, count)| crate::output::note(format_args!("{}: {what}: {count}", trace.name)));
    }
    Ok(traces)
}
