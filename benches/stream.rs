//! How the stream pool's time and bookkeeping grow, on `sim`.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each block is freed once, on an attached stream")]

use fastrand::Rng;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;
use umpool::{Bytes, Config, Pool, Stream};

const STREAM: Stream = Stream::DEFAULT;

fn open() -> Arc<dyn Pool> {
    let config = Config::parse("providers.gpu = { kind = 'sim', size = '1TiB' }\n[pools.main]").unwrap();
    config.open_pool("main").inspect(|pool| unsafe { pool.attach(STREAM, None) }.unwrap()).unwrap()
}

/// The nanoseconds of an allocation and its free, when `count` streams take turns at that.
fn in_turn(count: usize, attach: bool) -> f64 {
    const PAIRS: usize = 200_000;
    let (pool, streams) = (open(), Vec::from_iter((1..=count).map(|index| Stream::from_raw((index << 8) as *mut _))));
    streams.iter().filter(|_| attach).for_each(|&stream| unsafe { pool.attach(stream, None) }.unwrap());
    let round = |_| {
        let began = Instant::now();
        for &stream in streams.iter().cycle().take(PAIRS) {
            unsafe { pool.free_async(pool.alloc_async(4 << 20, 0, stream).unwrap(), stream) }.unwrap();
        }
        began.elapsed().as_nanos() as f64 / PAIRS as f64
    };
    (0..3).map(round).fold(f64::MAX, f64::min)
}

/// The median nanoseconds of an allocation that fits none of `holes` holes, and so gets a new view.
fn among_holes(holes: usize) -> u128 {
    let pool = open();
    let alloc = |size| unsafe { pool.alloc_async(size, 0, STREAM) }.unwrap();
    let comb: Vec<_> = (0..2 * holes).map(|_| alloc(4 << 20)).collect();
    let lone: Vec<_> = (0..400).map(|_| [512 << 20, 4 << 20].map(alloc)[0]).collect();
    comb.into_iter().step_by(2).chain(lone).for_each(|block| unsafe { pool.free_async(block, STREAM) }.unwrap());
    let timed = |_| {
        let began = Instant::now();
        alloc(600 << 20);
        began.elapsed().as_nanos()
    };
    let mut times: Vec<_> = (0..101).map(timed).collect();
    *times.select_nth_unstable(50).1
}

struct Churn {
    pool: Arc<dyn Pool>,
    live: Vec<NonNull<u8>>,
    rng: Rng,
    /// Sizes are log-uniform from 256 B to 2 to this power.
    bits: f64,
}

impl Churn {
    fn new(blocks: usize, bits: f64) -> Self {
        let mut churn = Self { pool: open(), live: Vec::new(), rng: Rng::with_seed(1), bits };
        churn.live = churn
            .steps(blocks, 1)
            .into_iter()
            .map(|(_, size)| unsafe { churn.pool.alloc_async(size, 0, STREAM) }.unwrap())
            .collect();
        churn
    }

    fn steps(&mut self, count: usize, among: usize) -> Vec<(usize, usize)> {
        (0..count)
            .map(|_| (self.rng.usize(..among), (8.0 + (self.bits - 8.0) * self.rng.f64()).exp2() as usize))
            .collect()
    }

    /// Replaces random blocks among the first `among`, and gives the nanoseconds per call.
    fn run(&mut self, pairs: usize, among: usize) -> f64 {
        let (steps, began) = (self.steps(pairs, among), Instant::now());
        for (index, size) in steps {
            unsafe { self.pool.free_async(self.live[index], STREAM) }.unwrap();
            self.live[index] = unsafe { self.pool.alloc_async(size, 0, STREAM) }.unwrap();
        }
        began.elapsed().as_nanos() as f64 / (2 * pairs) as f64
    }
}

fn main() {
    println!("| Live blocks | Sizes up to | ns per call, churning 1,000 of them | churning all |\n|--:|--:|--:|--:|");
    for (bits, blocks) in
        [12, 16, 20].into_iter().flat_map(|bits| [1000, 100_000, 1_000_000].map(|blocks| (bits, blocks)))
    {
        let mut churn = Churn::new(blocks, bits as f64);
        let mut best = |among| (0..3).map(|_| churn.run(1_000_000, among)).fold(f64::MAX, f64::min);
        println!("| {blocks} | {} | {:.0} | {:.0} |", Bytes(1 << bits), best(1000), best(blocks));
    }
    println!("\n| Streams in turn | ns per pair, attached | bare |\n|--:|--:|--:|");
    for count in [65, 1000, 10_000] {
        println!("| {count} | {:.0} | {:.0} |", in_turn(count, true), in_turn(count, false));
    }
    println!("\n| Holes | ns for a new view |\n|--:|--:|");
    [100, 100_000].into_iter().for_each(|holes| println!("| {holes} | {} |", among_holes(holes)));
    println!(
        "\n| Calls with new sizes | Held / peak live | Addresses | Views | Views made | Metadata |\n|--:|--:|--:|--:|--:|--:|"
    );
    let mut churn = Churn::new(300, 30.0);
    for millions in (2..=10).step_by(2) {
        churn.run(1_000_000, 300);
        let stats = churn.pool.stats();
        let figure = |name| stats.get(name).unwrap() as usize;
        let (addresses, metadata) = (Bytes(figure("reserved_address_bytes")), Bytes(figure("metadata_bytes")));
        let ratio = stats.peak_held_bytes as f64 / figure("peak_live_bytes") as f64;
        println!(
            "| {millions} million | {ratio:.3} | {addresses} | {} | {} | {metadata} |",
            figure("views"),
            figure("views_made")
        );
    }
}
