//! `replay`: each trace through each pool.

use crate::{output, traces};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use umpool::trace::Replayer;
use umpool::{Bytes, Config, Device, Error, Limit, PoolKind, ProviderKind, Result};

const WARM_PASSES: usize = 3;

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
#[derive(serde::Serialize)]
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
    let mut traces = traces::load(&options.traces)?;
    let first_failure =
        traces.iter().find_map(|trace| Some((trace.name().to_string(), trace.failure()?.requested_bytes)));
    traces.retain(|trace| trace.allocations() > 0);
    if let Some((name, bytes)) = first_failure.filter(|_| traces.is_empty()) {
        return Err(Error::input(format!(
            "{name}: the trace has no allocations, and a request for {} that failed",
            Bytes(bytes)
        )));
    }
    let inputs = [traces::files(&options.traces), Vec::from_iter(options.config.clone())].concat();
    let mut config = config_or_default(options.config.as_deref())?;
    if let Some(limit) = options.limit {
        config = config.with_limit(limit)?;
    }
    let names = chosen_pools(&config, options.pool.as_deref());
    let mut outcomes = Vec::new();
    for (trace, name) in traces.iter().flat_map(|trace| names.iter().map(move |&name| (trace, name))) {
        let records = trace_file(&config, name);
        records.iter().try_for_each(|file| output::protect(&inputs, file))?;
        // A recording holds the trace once.
        let (pool, warm_passes) = (config.open_pool(name)?, if records.is_some() { 0 } else { WARM_PASSES });
        let progress = output::share_done(format_args!("{} on {name}", trace.name()));
        let measured =
            Replayer::new(trace).verify(options.verify).warm_passes(warm_passes).progress(&progress).run(&*pool);
        outcomes.push(Outcome {
            trace: trace.name(),
            pool: name,
            kind: pool.kind(),
            provider: pool.provider().info().kind.into(),
            allocations: trace.allocations(),
            peak_live_bytes: trace.peak_live_bytes(),
            peak_held_bytes: measured.peak_held_bytes,
            provider_calls: measured.provider_calls,
            first_pass_ms: measured.first_pass.as_secs_f64() * 1e3,
            ns_per_call: measured.ns_per_call,
            verified: measured.is_verified,
            skipped: trace.skipped().collect(),
            error: measured.error.map(|error| error.to_string()),
        });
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
