//! `bench`: the synthetic workloads on a user's pools.

use crate::output;
use crate::workloads::{Heap, Plan, Workload};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use umpool::{Access, Config, Error, ErrorKind, Pool, Provider, Result};

/// Each measurement aims at this long.
const TARGET: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// Use this file's pools [default: one of each kind, on OS memory]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use only this pool
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Run only these workloads
    #[arg(long, value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Threads for each workload; handoff and larson use at least 2
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A pool or, without one, its provider alone.
#[derive(Clone, Copy)]
struct Subject<'a> {
    pool: Option<&'a dyn Pool>,
    provider: &'a dyn Provider,
    failure: &'a OnceLock<Error>,
}

impl Heap for Subject<'_> {
    #[inline]
    fn alloc(&mut self, size: usize) -> *mut u8 {
        let raw = || self.provider.alloc(size.next_multiple_of(self.provider.info().granularity), 1);
        let block = self.pool.map_or_else(raw, |pool| pool.alloc(size, 0));
        block.map_err(|error| self.failure.get_or_init(|| error)).map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn free(&mut self, block: *mut u8, size: usize) {
        let Some(block) = NonNull::new(block) else { return };
        // SAFETY: the caller's promise.
        let freed = unsafe {
            let raw = || self.provider.free(block, size.next_multiple_of(self.provider.info().granularity));
            self.pool.map_or_else(raw, |pool| pool.free(block))
        };
        let _ = freed.map_err(|error| self.failure.set(error));
    }

    fn is_writable(&self) -> bool {
        self.provider.info().access == Access::Direct
    }
}

/// What all threads have seen.
#[derive(Default)]
struct Totals {
    latencies: Mutex<Vec<Histogram<u64>>>,
    live_bytes: AtomicUsize,
    peak_live_bytes: AtomicUsize,
}

/// Times each call and counts live bytes, which slows the run, so throughput is measured without it.
struct Probe<'a> {
    subject: Subject<'a>,
    latencies: Histogram<u64>,
    totals: &'a Totals,
}

impl<'a> Probe<'a> {
    fn timed<T>(&mut self, call: impl FnOnce(&mut Subject<'a>) -> T) -> T {
        let began = Instant::now();
        let result = call(&mut self.subject);
        self.latencies.saturating_record(began.elapsed().as_nanos() as u64);
        result
    }
}

impl Clone for Probe<'_> {
    fn clone(&self) -> Self {
        Self { latencies: Histogram::new_from(&self.latencies), ..*self }
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        if let Ok(mut all) = self.totals.latencies.lock() {
            all.push(self.latencies.clone());
        }
    }
}

impl Heap for Probe<'_> {
    fn alloc(&mut self, size: usize) -> *mut u8 {
        self.totals.peak_live_bytes.fetch_max(self.totals.live_bytes.fetch_add(size, Relaxed) + size, Relaxed);
        self.timed(|subject| subject.alloc(size))
    }

    unsafe fn free(&mut self, block: *mut u8, size: usize) {
        // SAFETY: the caller's promise.
        self.timed(|subject| unsafe { subject.free(block, size) });
        self.totals.live_bytes.fetch_sub(size, Relaxed);
    }

    fn is_writable(&self) -> bool {
        self.subject.is_writable()
    }
}

#[derive(Default, serde::Serialize)]
struct Outcome {
    workload: String,
    pool: String,
    provider: String,
    threads: usize,
    live_blocks_per_thread: usize,
    calls_per_second: f64,
    ns_per_call: f64,
    p50_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    peak_live_bytes: usize,
    peak_held_bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Finds a number of pairs that takes about the target time. A subject too slow to fill the working set gets less.
fn calibrate(mut plan: Plan, subject: &Subject<'_>) -> Plan {
    let full = plan.live;
    loop {
        plan.live = full.min(plan.pairs);
        let began = Instant::now();
        let time = plan.run(subject);
        if time >= TARGET / 2 || began.elapsed() >= 4 * TARGET || subject.failure.get().is_some() {
            return plan;
        }
        plan.pairs *= if began.elapsed() < TARGET / 16 { 8 } else { 2 };
    }
}

fn measure(workload: Workload, threads: usize, pool: Option<&dyn Pool>, provider: &dyn Provider) -> Result<Outcome> {
    let (failure, totals, info) = (OnceLock::new(), Totals::default(), provider.info());
    let subject = Subject { pool, provider, failure: &failure };
    // The first call may take a whole chunk, which says nothing of the rest.
    Plan::new(Workload::Fixed, 1, 1).run(&subject);
    let plan = calibrate(Plan::new(workload, threads, 4), &subject);
    let seconds = plan.run(&subject).min(plan.run(&subject)).as_secs_f64();
    let mut latencies =
        Histogram::new_with_max(60_000_000_000, 2).map_err(|error| Error::new(ErrorKind::Native, error.to_string()))?;
    Plan { pairs: plan.pairs.min(500_000), ..plan }.run(&Probe {
        subject,
        latencies: latencies.clone(),
        totals: &totals,
    });
    totals.latencies.into_inner().unwrap_or_default().iter().for_each(|thread| latencies += thread);
    let calls = 2.0 * plan.total_pairs() as f64;
    Ok(Outcome {
        workload: format!("{workload:?}").to_lowercase(),
        pool: String::new(),
        provider: format!("{} {}", info.kind, info.memory),
        threads: plan.threads,
        live_blocks_per_thread: plan.live,
        calls_per_second: calls / seconds,
        ns_per_call: seconds * 1e9 / calls,
        p50_ns: latencies.value_at_quantile(0.5),
        p99_ns: latencies.value_at_quantile(0.99),
        p999_ns: latencies.value_at_quantile(0.999),
        peak_live_bytes: totals.peak_live_bytes.into_inner(),
        peak_held_bytes: pool.map(|pool| pool.stats().peak_held_bytes),
        error: failure.get().map(Error::to_string),
    })
}

fn row(outcome: &Outcome) -> [String; 10] {
    let done = |text: String| if outcome.error.is_some() { "failed".into() } else { text };
    [
        outcome.workload.clone(),
        outcome.pool.clone(),
        outcome.provider.clone(),
        outcome.threads.to_string(),
        outcome.live_blocks_per_thread.to_string(),
        done(format!("{:.0}", outcome.calls_per_second)),
        done(outcome.p50_ns.to_string()),
        done(outcome.p99_ns.to_string()),
        done(outcome.p999_ns.to_string()),
        done(outcome.peak_held_bytes.map_or("-".into(), |held| output::ratio(held, outcome.peak_live_bytes))),
    ]
}

pub fn run(options: &Options) -> Result<()> {
    let config = options
        .config
        .as_ref()
        .map_or_else(|| crate::compare::every_kind(umpool::ProviderKind::Os), Config::from_path)?;
    let names = crate::compare::chosen_pools(&config, options.pool.as_deref());
    let workloads = if options.workload.is_empty() { Workload::value_variants() } else { &options.workload };
    let (bar, mut outcomes) = (output::progress("benchmarking", (workloads.len() * names.len()) as u64), Vec::new());
    for &workload in workloads {
        let mut seen = Vec::new();
        for &name in &names {
            let pool = config.open_pool(name)?;
            let provider = &**pool.provider();
            if !seen.contains(provider.info()) {
                seen.push(provider.info().clone());
                outcomes.push(Outcome {
                    pool: "(raw provider)".into(),
                    ..measure(workload, options.threads.into(), None, provider)?
                });
            }
            outcomes.push(Outcome {
                pool: name.into(),
                ..measure(workload, options.threads.into(), Some(&*pool), provider)?
            });
            bar.inc(1);
        }
    }
    drop(bar);
    if options.json {
        output::json(&outcomes)?;
    } else {
        let header = [
            "workload",
            "pool",
            "provider",
            "threads",
            "live blocks",
            "calls/s",
            "p50 ns",
            "p99 ns",
            "p99.9 ns",
            "held/live",
        ];
        output::table(header, 3, outcomes.iter().map(row))?;
        output::note("Latencies include reading the clock. A slow subject is given fewer live blocks.");
    }
    output::failures(
        outcomes.iter().filter_map(|outcome| {
            Some(format!("{} on {}: {}", outcome.workload, outcome.pool, outcome.error.as_ref()?))
        }),
    )
}
