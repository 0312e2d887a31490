//! Tables, JSON, notes and progress bars. Results go to standard output, and all else to standard error.

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use umpool::trace::plain;
use umpool::{Error, ErrorKind, Result};

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Native, error.to_string()))
        }
        _ => Ok(()),
    }
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(|error| Error::new(ErrorKind::Native, error.to_string()))?)
}

/// Prints a table whose columns from `first_number` on are aligned right.
pub fn table<const N: usize>(
    header: [&str; N],
    first_number: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows.into_iter().map(|row| row.map(plain)));
    table.column_iter_mut().skip(first_number).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    print(table.trim_fmt())
}

/// A bar that shows only on a terminal, and clears itself when dropped.
pub fn progress(what: impl Display, steps: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent}%").unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps).with_style(style).with_message(plain(what)).with_finish(indicatif::ProgressFinish::AndClear)
}

/// The same, for work that tells of the share that is done.
pub fn share_done(what: impl Display) -> Box<dyn Fn(f64) + Sync> {
    let bar = progress(what, 1000);
    Box::new(move |share| bar.set_position((share * 1000.0) as u64))
}

/// `part / whole` to three places.
pub fn ratio(part: usize, whole: usize) -> String {
    if whole == 0 { "-".into() } else { format!("{:.3}", part as f64 / whole as f64) }
}

/// Prints each failure but the last, which becomes the command's own error.
pub fn failures(all: impl Iterator<Item = String>) -> Result<()> {
    let last = all.reduce(|earlier, later| {
        note(format_args!("error: {earlier}"));
        later
    });
    last.map_or(Ok(()), |failure| Err(Error::new(ErrorKind::Native, failure)))
}

/// Refuses to write over one of a command's own inputs.
pub fn protect<'a>(inputs: impl IntoIterator<Item = &'a PathBuf>, output: &Path) -> Result<()> {
    let identity =
        |path: &Path| path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()));
    match identity(output).is_some_and(|output| inputs.into_iter().any(|input| identity(input) == Some(output))) {
        true => Err(Error::input(format!("{} is an input, and would be overwritten", output.display()))),
        false => Ok(()),
    }
}

pub fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::new(ErrorKind::Native, format!("{}: {error}", path.display()))
}

pub fn save(path: &Path, text: String) -> Result<()> {
    std::fs::write(path, text).map_err(|error| unwritable(path, error))
}
