//! umpool's pools beside other allocators. `docs/performance.md` has the commands and the results.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call is an allocator's own, on its own blocks")]

mod contenders;
mod summary;
#[path = "../../src/bin/umpool/workloads.rs"]
mod workloads;

use clap::ValueEnum;
use criterion::Criterion;
use std::time::{Duration, Instant};
use summary::Results;
use workloads::{Heap, Plan, Workload};

/// Pairs for each of criterion's iterations, so that setting up threads is a small part of each sample.
const PAIRS: usize = 100_000;

fn measure(
    criterion: &mut Criterion,
    results: &mut Results,
    (name, run): &contenders::Contender,
    workload: Workload,
    threads: usize,
) {
    let (label, mut samples) = (format!("{workload:?}").to_lowercase(), Vec::new());
    let pairs = if workload == Workload::Large { PAIRS / 10 } else { PAIRS };
    let mut group = criterion.benchmark_group(format!("{label}/{threads}"));
    group.sampling_mode(criterion::SamplingMode::Flat).bench_function(*name, |bencher| {
        bencher.iter_custom(|iterations| {
            let plan = Plan::new(workload, threads, pairs * iterations as usize);
            let time = run(plan);
            samples.push(time.as_nanos() as f64 / plan.total_pairs() as f64);
            time
        })
    });
    // The last ten runs are the samples, and those before them the warm-up.
    let mut samples = samples.split_off(samples.len().saturating_sub(10));
    samples.sort_by(f64::total_cmp);
    results.0.extend(samples.get(samples.len() / 2).map(|&median| (label, threads, *name, median)));
}

/// Resident bytes over live bytes, with 1 GiB of blocks from 16 B to 4 KiB, log-uniform and written whole.
fn residency(mut heap: impl Heap) -> f64 {
    let resident = || {
        std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 4096.0
    };
    let (before, mut rng, mut live) = (resident(), fastrand::Rng::with_seed(1), 0);
    while live < 1 << 30 {
        let size = (4.0 + 8.0 * rng.f64()).exp2() as usize;
        unsafe { std::hint::black_box(heap.alloc(size)).write_bytes(1, size) };
        live += size;
    }
    (resident() - before) / live as f64
}

/// Nanoseconds on the clock for each pair, with 3,000 threads that replace blocks among 100 each.
fn crowd((name, run): &contenders::Contender, workload: Workload) {
    let plan = Plan { workload, threads: 3000, pairs: 20_000, live: if workload == Workload::Fixed { 1 } else { 100 } };
    let mut times = [(); 3].map(|()| (Instant::now(), run(plan)).0.elapsed());
    times.sort();
    println!("3,000 threads, {workload:?}, {name}: {:.1} ns", times[1].as_nanos() as f64 / plan.total_pairs() as f64);
}

fn main() {
    let quick = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400));
    let (mut criterion, mut results, all) =
        (quick.nresamples(2000).configure_from_args(), Results::default(), contenders::all());
    if std::env::args().any(|argument| argument == "resident") {
        let (ours, jemalloc) = (residency(contenders::ours("")), residency(contenders::jemalloc()));
        println!("resident/live at 1 GiB: umpool {ours:.3}, jemalloc {jemalloc:.3}, ratio {:.3}", ours / jemalloc);
    }
    if std::env::args().any(|argument| argument == "crowd") {
        for workload in [Workload::Fixed, Workload::Random, Workload::Batch] {
            all[..3].iter().for_each(|contender| crowd(contender, workload));
        }
    }
    for &workload in Workload::value_variants() {
        all.iter().for_each(|contender| measure(&mut criterion, &mut results, contender, workload, 1));
    }
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    for workload in [Workload::Fixed, Workload::Random, Workload::Batch, Workload::Large] {
        for threads in [2, 4, 8, 16].into_iter().filter(|&threads| threads <= processors) {
            all[..2].iter().for_each(|contender| measure(&mut criterion, &mut results, contender, workload, threads));
        }
    }
    results.print();
    if let Some(path) = std::env::var_os("UMPOOL_PLOT") {
        std::fs::write(path, results.plot()).unwrap();
    }
}
