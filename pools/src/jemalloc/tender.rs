//! The one thread that lets pools decay while nobody calls them. It runs only while some pool wants it.

use super::threads::each_pool;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;
use umpool_providers::sys;

/// The longest that a pool waits to be noticed, and that the thread outlasts the last pool that wants it.
const LONGEST_SLEEP_MS: u64 = 250;
const SHORTEST_SLEEP_MS: u64 = 10;

/// The process in which the thread runs, or 0. A forked child has none.
static RUNS_IN: AtomicU32 = AtomicU32::new(0);

/// Starts the thread if need be. No lock is held, since that allocates.
pub(super) fn summon() {
    let process = std::process::id();
    if RUNS_IN.swap(process, SeqCst) != process && !sys::spawn_quietly(c"umpool-decay", run) {
        RUNS_IN.store(0, SeqCst);
    }
}

fn tend_all() -> Option<u64> {
    let mut next_ms = None;
    each_pool(|pool| next_ms = next_ms.into_iter().chain(pool.tend()).min());
    next_ms
}

fn run() {
    loop {
        while let Some(next_ms) = tend_all() {
            std::thread::sleep(Duration::from_millis(next_ms.clamp(SHORTEST_SLEEP_MS, LONGEST_SLEEP_MS)));
        }
        RUNS_IN.store(0, SeqCst);
        // A pool may have grown since, and have found the thread still running.
        if tend_all().is_none() || RUNS_IN.swap(std::process::id(), SeqCst) != 0 {
            return;
        }
    }
}
