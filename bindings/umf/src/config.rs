//! `UMF_LOG`, `UMF_CONF` and `UMF_CONF_FILE`, which apply in that order.

use crate::abi::{Code, Outcome};
use crate::ctl::Value;
use crate::{defaults, logger};
use std::sync::Once;
use umpool::concrete::NoFork;
use umpool_providers::sys::complain;

fn set(entry: &str) -> Outcome {
    let (path, text) = entry.split_once('=').filter(|(_, text)| !text.contains('=')).ok_or(Code::INVALID)?;
    match path.splitn(4, '.').collect::<Vec<_>>()[..] {
        ["umf", "pool", "default", rest] => defaults::OF_POOLS.set(rest, Value::text(text)),
        ["umf", "provider", "default", rest] => defaults::OF_PROVIDERS.set(rest, Value::text(text)),
        ["umf", "logger", key] => logger::set(key, &Value::text(text))?,
        _ => return Err(Code::NO_PATH),
    }
    Ok(())
}

fn apply(variable: &str, entries: &str, set: impl Fn(&str) -> Outcome) {
    for entry in entries.split(';').filter(|entry| !entry.is_empty()) {
        match set(entry) {
            Ok(()) => {}
            Err(Code::NO_PATH) => complain(format_args!("{variable}: {entry:?} is no setting, and is ignored")),
            Err(_) => complain(format_args!("{variable}: {entry:?} is ignored: its value is wrong, or lacks a `;`")),
        }
    }
}

/// Reads them, once.
pub fn load() {
    static ONCE: Once = Once::new();
    let _no_fork = (!ONCE.is_completed()).then(NoFork::begin);
    ONCE.call_once(|| {
        let variable = |name| std::env::var(name).unwrap_or_default();
        apply("UMF_LOG", &variable("UMF_LOG"), logger::set_as_in_umf_log);
        apply("UMF_CONF", &variable("UMF_CONF"), set);
        let Some(path) = std::env::var_os("UMF_CONF_FILE").filter(|path| !path.is_empty()) else { return };
        match std::fs::read_to_string(&path) {
            Ok(text) => {
                // In a file, white space counts for nothing, and `#` starts a comment.
                let lines = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
                apply("UMF_CONF_FILE", &lines.flat_map(str::split_whitespace).collect::<String>(), set);
            }
            Err(error) => complain(format_args!("UMF_CONF_FILE: {} is ignored: {error}", path.display())),
        }
    });
}
