//! Runs traces through a config's pools with every provider replaced by `sim`. `report` and `tune` share it.

use crate::output;
use crate::replay::{Observer, Replay};
use crate::trace::Trace;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool::{Config, Error, Pool, Result};

/// A device on which no pool should run out, unless it has a limit.
pub fn roomy_size(traces: &[Trace]) -> usize {
    let peak = traces.iter().map(|trace| trace.peak_live_bytes).max().unwrap_or(0);
    if peak <= 8 << 30 { 80 << 30 } else { (peak.min(1 << 41) * 10).next_multiple_of(1 << 30) }
}

/// The same pools, recording nothing, on simulated devices. Those that were not simulated get the default size.
pub fn on_sim(config: &Config) -> Result<Config> {
    let mut root = toml::Table::try_from(config).map_err(|error| Error::input(error.to_string()))?;
    for (section, entries) in root.iter_mut().filter_map(|(name, value)| Some((name, value.as_table_mut()?))) {
        for entry in entries.iter_mut().filter_map(|(_, entry)| entry.as_table_mut()) {
            entry.retain(|key, _| !["trace", "flight_recorder"].contains(&key));
            if section == "providers" && entry["kind"].as_str() != Some("sim") {
                *entry = toml::Table::from_iter([("kind".into(), "sim".into())]);
            }
        }
    }
    Config::parse(&root.to_string())
}

/// One pass of `trace` through `pool`.
pub fn pass(trace: &Trace, pool: &Arc<dyn Pool>, observer: &mut impl Observer, advance: &dyn Fn(u64)) -> Result<()> {
    Replay::new(trace, &**pool)?.pass(observer, advance).map(drop)
}

/// Maps `jobs` on every processor, under a progress bar that the jobs advance by `steps` in all.
pub fn in_parallel<J: Sync, T: Send>(
    what: &str,
    steps: usize,
    jobs: &[J],
    work: impl Fn(&J, &dyn Fn(u64)) -> T + Sync,
) -> Vec<T> {
    let (bar, next) = (output::progress(what, steps as u64), AtomicUsize::new(0));
    let worker = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < jobs.len());
        indices.map(|index| (index, work(&jobs[index], &|steps| bar.inc(steps)))).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let mut done: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        let join = |worker: std::thread::ScopedJoinHandle<'_, _>| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        workers.into_iter().flat_map(join).collect()
    });
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, result)| result).collect()
}
