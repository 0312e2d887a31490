//! `replay`: each trace through each pool.

use crate::replay::Replay;
use crate::trace::{self, Trace};
use crate::{output, verify::Verifier};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;
use umpool::{Bytes, Config, Device, ErrorKind, Limit, Pool, PoolKind, ProviderKind, Result};

/// The trace is run again for its warm time, this often or until this much time has gone by.
const WARM_PASSES: usize = 3;
const WARM_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// RMM logs or PyTorch snapshots, plain or gzipped [default: an embedded trace of a BERT server]
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Use this file's pools [default: one of each kind, on CUDA device 0 or else on sim]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use only this pool; without --config, pools are named for their kinds
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Limit each pool to a size such as 10GiB, or a share such as 50%
    #[arg(long, value_name = "SIZE")]
    limit: Option<Limit>,
    /// Check that live blocks never overlap and, on real memory, that their contents survive
    #[arg(long)]
    verify: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Memory and calls are those of the first pass, and `ns_per_call` is that of the last.
#[derive(Default, serde::Serialize)]
struct Outcome<'a> {
    trace: &'a str,
    pool: &'a str,
    kind: &'a str,
    provider: String,
    allocations: usize,
    peak_live_bytes: usize,
    peak_held_bytes: usize,
    provider_calls: u64,
    first_pass_ms: f64,
    ns_per_call: f64,
    verified: bool,
    skipped: BTreeMap<&'static str, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// A config with one pool of each kind, named for it.
pub fn every_kind(provider: ProviderKind) -> Result<Config> {
    let pools: String = PoolKind::ALL.iter().map(|kind| format!("pools.{kind}.kind = '{kind}'\n")).collect();
    Config::parse(&format!("providers.{provider}.kind = '{provider}'\n{pools}"))
}

pub fn chosen_pools<'a>(config: &'a Config, only: Option<&'a str>) -> Vec<&'a str> {
    only.map_or_else(|| config.pool_names().collect(), |name| vec![name])
}

/// The user's config, or every kind on the best device there is.
pub fn config_or_default(path: Option<&Path>) -> Result<Config> {
    if let Some(path) = path {
        return Config::from_path(path);
    }
    let gpu = Device::list(ProviderKind::Cuda).ok().and_then(|devices| devices.into_iter().next());
    match &gpu {
        Some(gpu) => output::note(format_args!("Running on CUDA device 0, {}.", gpu.name)),
        None => output::note(
            "No CUDA device was found, so this runs on sim: memory is exact, and times leave out the driver.",
        ),
    }
    every_kind(if gpu.is_some() { ProviderKind::Cuda } else { ProviderKind::Sim })
}

/// The file that a pool records to.
fn trace_file(config: &Config, pool: &str) -> Option<PathBuf> {
    Some(serde_json::to_value(config).ok()?["pools"][pool]["trace"].as_str()?.into())
}

fn measure(trace: &Trace, pool: &dyn Pool, verify: bool, warm_passes: usize, outcome: &mut Outcome<'_>) -> Result<()> {
    let bar = output::progress(format_args!("{} on {}", trace.name, outcome.pool), trace.events.len() as u64);
    let (mut replay, advance) = (Replay::new(trace, pool)?, |events| bar.inc(events));
    let first = match verify {
        true => replay.pass(&mut Verifier::new(&**pool.provider(), trace.slots), advance),
        false => replay.pass(&mut (), advance),
    };
    let stats = pool.stats();
    (outcome.peak_held_bytes, outcome.provider_calls) = (stats.peak_held_bytes, stats.provider_calls);
    let (mut last, mut total) = (first.clone()?, first?);
    (outcome.first_pass_ms, outcome.verified) = (last.as_secs_f64() * 1e3, verify);
    for pass in 0..warm_passes {
        if total > WARM_TIME && (pass > 0 || !verify) {
            break;
        }
        bar.reset();
        match replay.pass(&mut (), advance) {
            Ok(time) => (last, total) = (time, total + time),
            // The trace itself has run. A repeat starts from another layout, and under a limit it may not fit.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
            Err(error) => return Err(error),
        }
    }
    outcome.ns_per_call = last.as_nanos() as f64 / trace.events.len() as f64;
    Ok(())
}

fn row(outcome: &Outcome<'_>) -> [String; 10] {
    let done = |text: String| if outcome.error.is_some() { "failed".into() } else { text };
    [
        outcome.trace.into(),
        outcome.pool.into(),
        outcome.provider.clone(),
        outcome.allocations.to_string(),
        Bytes(outcome.peak_live_bytes).to_string(),
        Bytes(outcome.peak_held_bytes).to_string(),
        done(output::ratio(outcome.peak_held_bytes, outcome.peak_live_bytes)),
        outcome.provider_calls.to_string(),
        done(format!("{:.1}", outcome.first_pass_ms)),
        done(format!("{:.0}", outcome.ns_per_call)),
    ]
}

pub fn run(options: &Options) -> Result<()> {
    let traces = trace::load(&options.traces)?;
    let mut config = config_or_default(options.config.as_deref())?;
    if let Some(limit) = options.limit {
        config = config.with_limit(limit)?;
    }
    let names = chosen_pools(&config, options.pool.as_deref());
    let mut outcomes = Vec::new();
    for (trace, name) in traces.iter().flat_map(|trace| names.iter().map(move |&name| (trace, name))) {
        let records = trace_file(&config, name);
        records.iter().try_for_each(|file| output::protect(options.traces.iter().chain(&options.config), file))?;
        // A recording holds the trace once.
        let (pool, warm_passes) = (config.open_pool(name)?, if records.is_some() { 0 } else { WARM_PASSES });
        let mut outcome = Outcome {
            trace: &trace.name,
            pool: name,
            kind: pool.kind(),
            provider: pool.provider().info().kind.into(),
            allocations: trace.allocations,
            peak_live_bytes: trace.peak_live_bytes,
            skipped: trace.skipped.clone(),
            ..Outcome::default()
        };
        outcome.error =
            measure(trace, &*pool, options.verify, warm_passes, &mut outcome).err().map(|error| error.to_string());
        outcomes.push(outcome);
    }
    if options.json {
        output::json(&outcomes)?;
    } else {
        let header = [
            "trace",
            "pool",
            "provider",
            "allocations",
            "peak live",
            "peak held",
            "held/live",
            "provider calls",
            "first pass ms",
            "ns/call",
        ];
        output::table(header, 3, outcomes.iter().map(row))?;
    }
    let describe =
        |outcome: &Outcome<'_>| Some(format!("{} on {}: {}", outcome.trace, outcome.pool, outcome.error.as_ref()?));
    output::failures(outcomes.iter().filter_map(describe))?;
    if options.verify {
        output::note("Verified: no live blocks overlapped, and no checked byte changed.");
    }
    Ok(())
}
