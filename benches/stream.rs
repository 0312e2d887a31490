//! How the stream pool's time and bookkeeping grow, on `sim`.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each block is freed once, on an attached stream")]

use fastrand::Rng;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;
use umpool::{Bytes, Config, Pool, Stream};

const STREAM: Stream = Stream::DEFAULT;

struct Churn {
    pool: Arc<dyn Pool>,
    live: Vec<NonNull<u8>>,
    rng: Rng,
    /// Sizes are log-uniform from 256 B to 2 to this power.
    bits: f64,
}

impl Churn {
    fn new(blocks: usize, bits: f64) -> Self {
        let pool = Config::parse("providers.gpu = { kind = 'sim', size = '1TiB' }\n[pools.main]")
            .unwrap()
            .open_pool("main")
            .unwrap();
        unsafe { pool.attach(STREAM, None) }.unwrap();
        let mut churn = Self { pool, live: Vec::new(), rng: Rng::with_seed(1), bits };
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
