//! `stress`: random calls from many threads, in rounds that each end with the pool empty.

mod worker;

use crate::{compare, output};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use umpool::trace::verify::corrupt;
use umpool::{Bytes, Config, Pool, ProviderKind, Result};
use worker::{Counts, Round};

const ROUND: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// Use this file's pools [default: one of each kind, on OS memory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use only this pool
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// How long to run in all, shared evenly among the pools
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Decides each thread's calls, though not how threads interleave [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Threads, each with a stream of its own
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, serde::Serialize)]
struct Outcome<'a> {
    pool: &'a str,
    provider: String,
    seed: u64,
    #[serde(flatten)]
    counts: Counts,
    /// The process's, with the pool empty.
    resident_bytes_halfway: usize,
    resident_bytes_at_end: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    pages.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * umpool_providers::sys::page_size()
}

fn strain(pool: &dyn Pool, threads: u16, time: Duration, tick: impl Fn(Duration), outcome: &mut Outcome) -> Result<()> {
    let (began, mut rng) = (Instant::now(), fastrand::Rng::with_seed(outcome.seed));
    // Emptying the pool takes long on a busy device, so the clock decides how many rounds there are.
    while began.elapsed() < time {
        let start = Instant::now();
        Round::run(pool, threads, (start + ROUND.min(time / 2)).min(began + time), &mut rng, &mut outcome.counts)?;
        pool.trim(0)?;
        let stats = pool.stats();
        if stats.live_blocks + stats.pending_bytes + stats.held_bytes != 0 {
            return Err(corrupt(format!("with every block freed and the pool trimmed, it still has {stats:?}")));
        }
        outcome.resident_bytes_at_end = resident_bytes();
        if start < began + time / 2 {
            outcome.resident_bytes_halfway = outcome.resident_bytes_at_end;
        }
        tick(start.elapsed());
    }
    Ok(())
}

fn row(outcome: &Outcome) -> [String; 11] {
    let Counts { operations, owner_stream, refusals, trims, limits, sleeps } = outcome.counts;
    [
        outcome.pool.into(),
        outcome.provider.clone(),
        if outcome.error.is_some() { "FAILED" } else { "ok" }.into(),
        operations.to_string(),
        owner_stream.to_string(),
        trims.to_string(),
        limits.to_string(),
        sleeps.to_string(),
        refusals.to_string(),
        Bytes(outcome.resident_bytes_halfway).to_string(),
        Bytes(outcome.resident_bytes_at_end).to_string(),
    ]
}

pub fn run(options: &Options) -> Result<()> {
    // An OpenCL driver may `malloc` as much as each chunk, and what glibc keeps of that would pass for a leak.
    umpool_providers::sys::keep_c_heap_lean();
    let config = options.config.as_ref().map_or_else(|| compare::every_kind(ProviderKind::Os), Config::from_path)?;
    let names = compare::chosen_pools(&config, options.pool.as_deref());
    let (seed, total) =
        (options.seed.unwrap_or_else(|| fastrand::u32(..).into()), Duration::from_secs(options.seconds.into()));
    output::note(format_args!("The seed is {seed}."));
    let (bar, mut outcomes) = (output::progress("stressing", total.as_millis() as u64), Vec::new());
    for &name in &names {
        let pool = config.open_pool(name)?;
        let (info, tick) = (pool.provider().info(), |time: Duration| bar.inc(time.as_millis() as u64));
        let mut outcome =
            Outcome { pool: name, provider: format!("{} {}", info.kind, info.memory), seed, ..Outcome::default() };
        let result = strain(&*pool, options.threads, total / names.len() as u32, tick, &mut outcome);
        outcomes.push(Outcome { error: result.err().map(|error| error.to_string()), ..outcome });
    }
    drop(bar);
    if options.json {
        output::json(&outcomes)?;
    } else {
        let header = [
            "pool",
            "provider",
            "result",
            "operations",
            "owner-stream",
            "trims",
            "limits",
            "sleeps",
            "refusals",
            "resident halfway",
            "at end",
        ];
        output::table(header, 3, outcomes.iter().map(row))?;
    }
    output::failures(outcomes.iter().filter_map(|it| Some(format!("{}: {}", it.pool, it.error.as_ref()?))))
}
