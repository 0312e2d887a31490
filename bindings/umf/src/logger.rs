//! `umf.logger.*`, which say where umpool's own messages go.

use crate::abi::{Code, Outcome, given};
use crate::ctl::{Query, Value};
use std::ffi::{CString, c_int};
use std::io::Write;
use std::sync::{Arc, Mutex};
use umpool::concrete::lock_briefly;
use umpool_providers::sys;

const LEVELS: [&str; 5] = ["debug", "info", "warning", "error", "fatal"];

#[derive(Clone)]
struct Settings {
    /// With its name.
    output: Option<Arc<(CString, std::fs::File)>>,
    level: c_int,
    /// Every line is written at once, so this changes nothing.
    flush_level: c_int,
    timestamp: bool,
    pid: bool,
}

struct Logger(Mutex<Settings>);

static LOGGER: Logger =
    Logger(Mutex::new(Settings { output: None, level: 3, flush_level: 3, timestamp: false, pid: false }));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let (settings, level) = (lock_briefly(&self.0).clone(), 4usize.saturating_sub(record.level() as usize));
        let Some(output) = settings.output.filter(|_| level as c_int >= settings.level) else { return };
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let time = if settings.timestamp { format!("{now:.3} ") } else { String::new() };
        let pid = if settings.pid { format!("PID:{} ", std::process::id()) } else { String::new() };
        let line = format!("[{time}{pid}{} UMF] {}\n", LEVELS[level].to_uppercase(), record.args());
        let _ = sys::without_signals(|| (&output.1).write_all(line.as_bytes()));
    }

    fn flush(&self) {}
}

fn open(name: CString) -> Outcome<Arc<(CString, std::fs::File)>> {
    use std::os::fd::AsFd;
    let file = match name.to_bytes() {
        b"stdout" => std::io::stdout().as_fd().try_clone_to_owned().map(Into::into),
        b"stderr" => std::io::stderr().as_fd().try_clone_to_owned().map(Into::into),
        _ => std::fs::File::options().append(true).create(true).open(given(name.to_str().ok())?),
    };
    let _ = log::set_logger(&LOGGER).map(|()| log::set_max_level(log::LevelFilter::Debug));
    Ok(Arc::new((name, given(file.ok())?)))
}

pub fn set(key: &str, value: &Value) -> Outcome {
    let level = || given(value.number::<c_int>()?.try_into().ok().filter(|level| (0..5).contains(level)));
    // A file may take long to open, so the lock comes last.
    let settings = || lock_briefly(&LOGGER.0);
    match key {
        "output" => open(value.string()).map(|output| settings().output = Some(output)),
        "level" => level().map(|level| settings().level = level),
        "flush_level" => level().map(|level| settings().flush_level = level),
        "timestamp" => value.number::<bool>().map(|flag| settings().timestamp = flag != 0),
        "pid" => value.number::<bool>().map(|flag| settings().pid = flag != 0),
        _ => Err(Code::NO_PATH),
    }
}

/// One entry of `level:debug;flush:error;output:file,PATH;timestamp:yes;pid:no`.
pub fn set_as_in_umf_log(entry: &str) -> Outcome {
    let (key, text) = given(entry.split_once(':'))?;
    let place = |words: &[&str]| given(words.iter().position(|word| *word == text)).map(|place| place.to_string());
    let (key, text) = match key {
        "level" => (key, place(&LEVELS)?),
        "flush" => ("flush_level", place(&LEVELS)?),
        "timestamp" | "pid" => (key, place(&["no", "yes"])?),
        _ => (key, text.strip_prefix("file,").unwrap_or(text).into()),
    };
    set(key, &Value::text(&text))
}

pub fn get(key: &str, query: &Query) -> Outcome {
    let settings = lock_briefly(&LOGGER.0).clone();
    match key {
        "output" => query.give_bytes(settings.output.as_ref().map_or(c"disabled", |it| &it.0).to_bytes_with_nul()),
        "level" => query.give(settings.level),
        "flush_level" => query.give(settings.flush_level),
        "timestamp" => query.give(settings.timestamp),
        "pid" => query.give(settings.pid),
        _ => Err(Code::NO_PATH),
    }
}
