//! The traces that a command is given.

use crate::output;
use std::path::PathBuf;
use umpool::Result;
use umpool::trace::Trace;

const EMBEDDED: (&str, &[u8]) = ("bert_serve_4streams", include_bytes!("../../../traces/bert_serve_4streams.csv.gz"));

/// Reads the files, or the embedded trace if there are none, and reports what was skipped.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Trace>> {
    let open = |path: &PathBuf| {
        Trace::open_with_progress(path, &output::share_done(format_args!("reading {}", path.display())))
    };
    let traces = match paths {
        [] => Trace::read(EMBEDDED.0, EMBEDDED.1)?,
        _ => paths.iter().map(open).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect(),
    };
    for trace in &traces {
        trace.skipped().for_each(|(what, count)| output::note(format_args!("{}: {what}: {count}", trace.name())));
    }
    Ok(traces)
}

/// The files with their notes, which no output may replace.
pub fn files(paths: &[PathBuf]) -> Vec<PathBuf> {
    paths.iter().flat_map(|path| [path.clone()].into_iter().chain(Trace::notes_of(path))).collect()
}
