//! Synthetic workloads, over any allocator. `umpool bench` and `cargo bench` share this file.

use crossbeam_queue::ArrayQueue;
use fastrand::Rng;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

/// One thread's handle on an allocator.
pub trait Heap: Clone + Send {
    /// Null if it fails.
    fn alloc(&mut self, size: usize) -> *mut u8;

    /// # Safety
    /// The block is live, and came from this allocator with this size.
    unsafe fn free(&mut self, block: *mut u8, size: usize);

    /// Whether the host may write to blocks.
    fn is_writable(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// Allocate and free 64 B, over and over
    Fixed,
    /// Replace random blocks of 16 B to 4 KiB among 10,000
    Random,
    /// Allocate 100,000 blocks of 16 to 256 B, then free them all
    Batch,
    /// Replace random blocks of 4 KiB to 16 MiB, log-uniform, among 500
    Large,
    /// Half of the threads allocate 16 to 512 B, and the others free
    Handoff,
    /// Short-lived threads replace blocks of 16 B to 1 KiB that earlier ones left, as in Larson's server test
    Larson,
}

/// Dropping one leaks it.
#[derive(Default)]
struct Block {
    address: usize,
    size: usize,
}

impl Block {
    #[inline(always)]
    fn new(heap: &mut impl Heap, size: usize, writes: bool) -> Self {
        let block = black_box(heap.alloc(size));
        if writes && !block.is_null() {
            // SAFETY: the block is new, writable and not empty.
            unsafe { block.write_volatile(1) };
        }
        Self { address: block as usize, size }
    }

    #[inline(always)]
    fn free(self, heap: &mut impl Heap) {
        if self.address != 0 {
            // SAFETY: `new` made it, and a workload uses only one allocator.
            unsafe { heap.free(self.address as *mut u8, self.size) };
        }
    }
}

/// Sizes drawn ahead of time, so that drawing costs next to nothing.
struct Sizes(Box<[u32; 1 << 12]>, Rng);

impl Sizes {
    fn new(workload: Workload, seed: usize) -> Self {
        let mut rng = Rng::with_seed(seed as u64);
        let draw = |_| match workload {
            Workload::Fixed => 64,
            Workload::Random => rng.u32(16..=4096),
            Workload::Batch => rng.u32(16..=256),
            Workload::Large => (12.0 + 12.0 * rng.f64()).exp2() as u32,
            Workload::Handoff => rng.u32(16..=512),
            Workload::Larson => rng.u32(16..=1024),
        };
        Self(Box::new(std::array::from_fn(draw)), rng)
    }

    /// A size, and an index below `count`.
    #[inline(always)]
    fn next(&mut self, count: usize) -> (usize, usize) {
        let bits = self.1.u64(..) as usize;
        (self.0[bits % self.0.len()] as usize, ((bits >> 32) * count) >> 32)
    }

    #[inline(always)]
    fn fill(&mut self, heap: &mut impl Heap, blocks: &mut Vec<Block>, count: usize, writes: bool) {
        blocks.extend((0..count).map(|_| Block::new(heap, self.next(0).0, writes)));
    }

    #[inline(always)]
    fn replace(&mut self, heap: &mut impl Heap, blocks: &mut [Block], pairs: usize, writes: bool) {
        for _ in 0..pairs {
            let (size, index) = self.next(blocks.len());
            std::mem::take(&mut blocks[index]).free(heap);
            blocks[index] = Block::new(heap, size, writes);
        }
    }
}

#[inline(always)]
fn free_all(heap: &mut impl Heap, blocks: &mut Vec<Block>) {
    blocks.drain(..).for_each(|block| block.free(heap));
}

/// How much to run.
#[derive(Clone, Copy)]
pub struct Plan {
    pub workload: Workload,
    pub threads: usize,
    /// Allocations, each with its free, for each thread that allocates.
    pub pairs: usize,
    /// Live blocks for each thread.
    pub live: usize,
}

impl Plan {
    pub fn new(workload: Workload, threads: usize, pairs: usize) -> Self {
        let (live, threads) = match workload {
            Workload::Fixed => (1, threads),
            Workload::Random => (10_000, threads),
            Workload::Batch => (100_000, threads),
            Workload::Large => (500, threads),
            Workload::Handoff => (4096, threads.next_multiple_of(2)),
            Workload::Larson => (5000, threads.max(2)),
        };
        Self { workload, threads, pairs, live }
    }

    pub fn total_pairs(self) -> usize {
        self.pairs * if self.workload == Workload::Handoff { self.threads / 2 } else { self.threads }
    }

    /// Runs it, and gives the time of the slowest thread, without setting up and tearing down.
    pub fn run(self, heap: &impl Heap) -> Duration {
        let writes = heap.is_writable() && self.workload != Workload::Large;
        if self.workload == Workload::Larson {
            return self.larson(heap, writes);
        }
        let queues: Vec<_> = (0..self.threads / 2).map(|_| ArrayQueue::new(16)).collect();
        let start = Barrier::new(self.threads);
        let work = |mut heap, thread| {
            let (heap, mut sizes, mut blocks) =
                (&mut heap, Sizes::new(self.workload, thread), Vec::with_capacity(self.live));
            // Each thread first meets the allocator, and its working set, off the clock.
            sizes.fill(heap, &mut blocks, if self.workload == Workload::Handoff { 1 } else { self.live }, writes);
            if self.workload == Workload::Batch {
                free_all(heap, &mut blocks);
            }
            start.wait();
            let began = Instant::now();
            match self.workload {
                Workload::Fixed => (0..self.pairs).for_each(|_| Block::new(heap, black_box(64), writes).free(heap)),
                Workload::Batch => (0..self.pairs).step_by(self.live).for_each(|done| {
                    sizes.fill(heap, &mut blocks, self.live.min(self.pairs - done), writes);
                    free_all(heap, &mut blocks);
                }),
                Workload::Handoff => {
                    self.handoff(heap, (thread % 2 == 0).then_some(sizes), &queues[thread / 2], writes)
                }
                _ => sizes.replace(heap, &mut blocks, self.pairs, writes),
            }
            let time = began.elapsed();
            free_all(heap, &mut blocks);
            time
        };
        std::thread::scope(|scope| {
            let spawn = |(thread, heap)| scope.spawn(move || work(heap, thread));
            let threads: Vec<_> = std::iter::repeat_n(heap.clone(), self.threads).enumerate().map(spawn).collect();
            threads.into_iter().filter_map(|thread| thread.join().ok()).max().unwrap_or_default()
        })
    }

    /// Blocks travel in parcels, so that the queue is a small part of the time.
    #[inline(always)]
    fn handoff(self, heap: &mut impl Heap, mut producer: Option<Sizes>, queue: &ArrayQueue<Vec<Block>>, writes: bool) {
        let parcel_size = self.live.div_ceil(queue.capacity());
        for done in (0..self.pairs).step_by(parcel_size) {
            let mut parcel = Vec::new();
            match &mut producer {
                Some(sizes) => {
                    sizes.fill(heap, &mut parcel, parcel_size.min(self.pairs - done), writes);
                    while let Err(refused) = queue.push(parcel) {
                        parcel = refused;
                        std::thread::yield_now();
                    }
                }
                None => loop {
                    match queue.pop() {
                        Some(mut parcel) => break free_all(heap, &mut parcel),
                        None => std::thread::yield_now(),
                    }
                },
            }
        }
    }

    fn larson(self, heap: &impl Heap, writes: bool) -> Duration {
        let (mut main, lifetime) = (heap.clone(), 20 * self.live);
        let mut clients: Vec<_> = (0..self.threads).map(|seed| (Sizes::new(self.workload, seed), Vec::new())).collect();
        clients.iter_mut().for_each(|(sizes, blocks)| sizes.fill(&mut main, blocks, self.live, writes));
        let began = Instant::now();
        for done in (0..self.pairs).step_by(lifetime) {
            std::thread::scope(|scope| {
                for (client, mut heap) in clients.iter_mut().zip(std::iter::repeat(heap.clone())) {
                    scope.spawn(move || {
                        // Moved onto the stack, so that no two threads write to one cache line.
                        let (mut sizes, blocks) = (Sizes(client.0.0.clone(), client.0.1.fork()), &mut client.1);
                        sizes.replace(&mut heap, blocks, lifetime.min(self.pairs - done), writes);
                    });
                }
            });
            clients.rotate_left(1);
        }
        let time = began.elapsed();
        clients.iter_mut().for_each(|(_, blocks)| free_all(&mut main, blocks));
        time
    }
}
