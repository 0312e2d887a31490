//! Frames as a person reads them. Native addresses become functions and lines, from the files that were running.

use crate::sites::{Frame, Sites};
use std::collections::HashMap;
use std::fmt;
use std::path::Path;

/// Parts of the paths of frameworks, of language runtimes and of the system.
const PLUMBING: &str = "/torch/ /cupy/ /_distutils <frozen /rustc/ /rustlib/ /cudarc- /usr/include/ /include/c++/ /cccl/ \
    /thrust/ /cub/ /usr/local/cuda /include/umpool. /sysdeps/ /nptl/ /csu/ ??";
const PLUMBING_MODULES: &str =
    "libc. libc- ld-linux libstdc++ libgcc libpthread libcuda libc10 libtorch libpython libffi _ctypes";
const PLUMBING_FUNCTIONS: &str =
    "std:: core:: alloc:: thrust:: cub:: cudarc:: cudart __ _start cudaMalloc cudaHostAlloc operator";
/// The same for other people's packages.
const PACKAGES: &str = "/site-packages/ /dist-packages/ /.cargo/";

/// Whose code a frame is. A block is put down to its innermost frame of the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Author {
    Program,
    Package,
    Plumbing,
    Umpool,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Line {
    /// Each of these is empty, or 0, where it is not known.
    pub file: String,
    pub line: u64,
    pub function: String,
    pub module: String,
    pub address: u64,
    is_umpools: bool,
}

fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Line {
    pub(super) fn is_named(&self) -> bool {
        !self.file.is_empty() || !self.function.is_empty()
    }

    /// With only the end of its file's path.
    pub(super) fn short(&self) -> String {
        let start = self.file.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
        Self { file: self.file[start..].into(), ..self.clone() }.to_string()
    }

    pub(super) fn author(&self) -> Author {
        let (file, module) = (format!("/{}", self.file), last_part(&self.module));
        let is_in = |parts: &str| parts.split(' ').any(|part| file.contains(part));
        // The name of a template starts with what it returns.
        let function = self.function.trim_start_matches('<').split(['<', '(']).next().unwrap_or_default();
        let starts = |names: &str, text: &str| names.split(' ').any(|name| text.starts_with(name));
        let is_plumbing = is_in(PLUMBING)
            || starts(PLUMBING_MODULES, module)
            || !module.is_empty() && function.split(' ').any(|word| starts(PLUMBING_FUNCTIONS, word));
        // Python's own modules, and the scripts that pip writes.
        let is_pythons = file.contains("/lib/python3")
            || module.is_empty() && file.contains("/bin/") && !last_part(&file).contains('.');
        match () {
            () if self.is_umpools => Author::Umpool,
            () if is_plumbing => Author::Plumbing,
            () if is_in(PACKAGES) || PACKAGES.split(' ').any(|part| self.module.contains(part)) => Author::Package,
            () if is_pythons => Author::Plumbing,
            () => Author::Program,
        }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, line, function, module, address, .. } = self;
        match (file.is_empty(), function.is_empty()) {
            (false, false) => write!(f, "{file}:{line} in {function}"),
            (false, true) => write!(f, "{file}:{line}"),
            (true, false) if module.is_empty() => write!(f, "{function}"),
            (true, false) => write!(f, "{function} in {}", last_part(module)),
            (true, true) => write!(f, "{}+{address:#x}", last_part(module)),
        }
    }
}

/// One line for each call that was inlined there, innermost first.
fn look_up(loader: Option<&addr2line::Loader>, module: &str, address: u64) -> Vec<Line> {
    let symbol =
        loader.and_then(|loader| loader.find_symbol(address)).map(|name| addr2line::demangle_auto(name.into(), None));
    let function = symbol.map(|name| crate::sites::name(name.as_bytes())).unwrap_or_default();
    let crates = ["umpool::", "umpool_pools::", "umpool_providers::"];
    let is_umpools = last_part(module).starts_with("libumpool")
        || crates.iter().any(|name| function.trim_start_matches('<').starts_with(name));
    let bare = Line { module: module.into(), address, function, is_umpools, ..Line::default() };
    let (mut lines, mut frames) = (Vec::new(), loader.and_then(|loader| loader.find_frames(address).ok()));
    while let Some(frame) = frames.as_mut().and_then(|frames| frames.next().ok()?) {
        let function = frame.function.and_then(|name| Some(crate::sites::name(name.demangle().ok()?.as_bytes())));
        let (file, line) = frame.location.map_or((None, None), |place| (place.file, place.line));
        let (file, line) = (file.unwrap_or_default().into(), line.unwrap_or(0).into());
        lines.push(Line { file, line, function: function.unwrap_or_else(|| bare.function.clone()), ..bare.clone() });
    }
    if lines.is_empty() { vec![bare] } else { lines }
}

/// The lines of each of a trace's frames.
pub(super) struct Frames(Vec<Vec<Line>>);

impl Frames {
    pub(super) fn resolve(sites: &Sites) -> Self {
        // A file that has been built again since would give wrong lines.
        let is_unchanged = |about: std::fs::Metadata| about.is_file() && about.modified().ok() <= sites.recorded_at();
        let load = |module: &str| {
            Path::new(module).metadata().is_ok_and(is_unchanged).then(|| addr2line::Loader::new(module).ok())?
        };
        let mut loaders = HashMap::new();
        let mut lines = Vec::new();
        for frame in sites.frames() {
            lines.push(match frame {
                Frame::Native { module, address } => {
                    look_up(loaders.entry(module).or_insert_with(|| load(module)).as_ref(), module, *address)
                }
                Frame::Source { file, line, function } => {
                    let is_umpools = ["_cupy_memory.py", "_pools.py", "cupy.py"]
                        .iter()
                        .any(|name| file.ends_with(&format!("/umpool/{name}")));
                    vec![Line {
                        file: file.clone(),
                        line: *line,
                        function: function.clone(),
                        is_umpools,
                        ..Line::default()
                    }]
                }
            });
        }
        Self(lines)
    }

    /// Innermost first, from the call that has entered umpool.
    pub(super) fn of(&self, stack: &[u32]) -> Vec<&Line> {
        let mut lines: Vec<_> = stack.iter().flat_map(|&frame| &self.0[frame as usize]).collect();
        let below_the_program = lines.iter().take_while(|line| line.author() != Author::Program).count();
        let inside = lines[..below_the_program].iter().rposition(|line| line.is_umpools).map_or(0, |last| last + 1);
        lines.drain(..if inside < lines.len() { inside } else { 0 });
        lines
    }
}

#[test]
fn frames_are_put_down_to_their_authors() {
    let line = |file: &str, function: &str, module: &str| Line {
        file: file.into(),
        function: function.into(),
        module: module.into(),
        ..Line::default()
    };
    for (author, lines) in [
        (
            Author::Program,
            vec![
                line("/home/a/train.py", "__init__", ""),
                line("", "main", "/a/job"),
                line("src/bin/job.rs", "job::main", "/a/job"),
            ],
        ),
        (Author::Package, vec![line("/v/lib/python3.12/site-packages/transformers/gpt2.py", "forward", "")]),
        (
            Author::Plumbing,
            vec![
                line("/v/lib/python3.12/site-packages/torch/nn/functional.py", "gelu", ""),
                line("/usr/lib/python3.12/runpy.py", "run", ""),
                line("/v/bin/accelerate", "<module>", ""),
                line("", "void thrust::sort<int*>(int*, int*)", "/a/job"),
                line("", "", "/lib/libc.so.6"),
            ],
        ),
    ] {
        lines.iter().for_each(|line| assert!(line.author() == author, "{line}"));
    }
}
