//! From files to traces.

mod builder;
mod clock;
mod notes;
mod pickle;
mod rmm;
mod rows;
mod snapshot;

use crate::{Progress, Trace};
use notes::Notes;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use umpool_providers::{Error, Result};

/// The limit on a file, both as it is and decompressed.
const MAX_BYTES: u64 = 2 << 30;
const TOO_LARGE: &str = "a trace may be at most 2 GiB";

/// Shows the count of bytes so far to a function, which may refuse it.
struct Counted<R, F>(R, u64, F);

impl<R: Read, F: Fn(u64) -> io::Result<()>> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1 += count as u64;
        self.2(self.1).map(|()| count)
    }
}

fn unreadable(file: &str, error: impl std::fmt::Display) -> Error {
    Error::input(format!("{file}: {error}"))
}

/// `file` is for errors, and `name` for results.
fn read(file: &str, name: &str, input: impl Read, notes: Option<Notes>) -> Result<Vec<Trace>> {
    let mut raw = BufReader::with_capacity(1 << 16, input);
    let plain: Box<dyn Read + '_> = match raw.fill_buf().map_err(|error| unreadable(file, error))? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(raw)),
        _ => Box::new(raw),
    };
    let cap = |count| if count > MAX_BYTES { Err(io::Error::other(TOO_LARGE)) } else { Ok(()) };
    let mut plain = BufReader::new(Counted(plain, 0, cap));
    // No text starts with this byte, and every pickle since protocol 2 does.
    let by_device = match plain.fill_buf().map_err(|error| unreadable(file, error))? {
        [0x80, ..] => snapshot::read(&mut plain).map_err(|why| unreadable(file, why))?,
        _ => rmm::read(file, plain, notes)?,
    };
    let is_alone = by_device.len() == 1;
    let name = |device| if is_alone { name.into() } else { format!("{name} (device {device})") };
    Ok(by_device.into_iter().map(|(device, trace)| Trace { name: name(device), ..trace }).collect())
}

impl Trace {
    /// Reads CSV in RMM's layout or a PyTorch snapshot, plain or gzipped. It gives a trace for each device, and at least one.
    pub fn read(name: &str, input: impl Read) -> Result<Vec<Self>> {
        read(name, name, input, None)
    }

    /// The same for a file, with the notes that umpool has recorded beside it, if any.
    pub fn open(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::open_with_progress(path.as_ref(), &|_| ())
    }

    #[doc(hidden)]
    pub fn open_with_progress(path: &Path, progress: Progress<'_>) -> Result<Vec<Self>> {
        let label = path.display().to_string();
        let file = std::fs::File::open(path).map_err(|error| unreadable(&label, error))?;
        let size = file.metadata().map_err(|error| unreadable(&label, error))?.len();
        if size > MAX_BYTES {
            return Err(unreadable(&label, TOO_LARGE));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = [".gz", ".csv", ".pickle"].iter().fold(&*name, |name, end| name.strip_suffix(end).unwrap_or(name));
        let show = |count| {
            progress(count as f64 / size.max(count).max(1) as f64);
            Ok(())
        };
        let notes = Self::notes_of(path).map(|path| Notes::open(&path)).transpose()?;
        read(&label, name, Counted(file, 0, show), notes)
    }

    /// The file that has a trace's notes. Compressing the trace does not rename it.
    #[doc(hidden)]
    pub fn notes_of(trace: &Path) -> Option<PathBuf> {
        let trace = trace.canonicalize().ok()?;
        let unpacked = trace.extension().is_some_and(|end| end == "gz").then(|| trace.with_extension(""));
        let beside = |trace: PathBuf| PathBuf::from_iter([[trace.as_os_str(), "notes".as_ref()].join(".".as_ref())]);
        [trace].into_iter().chain(unpacked).map(beside).find(|notes| notes.is_file())
    }
}
