//! No physical byte, under any address, reaches a new owner unless that comes after the old owner's work.

use crate::support::wrapped::without_waits;
use crate::support::*;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use umpool::sim::{Sim, Work};
use umpool::{ErrorKind, Limit, OwnedStream, Pool, PoolParams, Provider, ProviderKind, Stream};

type Ranges = Vec<Range<u64>>;

struct World {
    pool: Arc<dyn Pool>,
    device: Arc<dyn Provider>,
    live: Mutex<Vec<(usize, Ranges)>>,
    work: Mutex<Vec<(Work, Ranges)>>,
    breaches: AtomicUsize,
}

struct Held {
    block: NonNull<u8>,
    size: usize,
    /// The thread's stream on which it was last used, which is alive; `None` if it has no work.
    last_on: Option<usize>,
    allocated_on: Option<usize>,
}

struct Worker<'a> {
    world: &'a World,
    rng: fastrand::Rng,
    /// Each with whether it is attached.
    streams: Vec<(Arc<dyn OwnedStream>, bool)>,
    held: Vec<Held>,
}

fn overlap(a: &Ranges, b: &Ranges) -> bool {
    a.iter().any(|a| b.iter().any(|b| a.start < b.end && b.start < a.end))
}

impl World {
    fn sim(&self) -> &Sim {
        Sim::of(&*self.device).unwrap()
    }

    fn receive(&self, block: NonNull<u8>, size: usize, stream: Option<Stream>) {
        let ranges = self.sim().physical(block, size).unwrap();
        let mut work = self.work.lock().unwrap();
        work.retain(|(work, _)| !self.sim().is_ordered(*work, None));
        let early = work.iter().filter(|(work, used)| overlap(used, &ranges) && !self.sim().is_ordered(*work, stream));
        let mut live = self.live.lock().unwrap();
        self.breaches
            .fetch_add(early.count() + live.iter().filter(|(_, other)| overlap(other, &ranges)).count(), Relaxed);
        live.push((block.addr().get(), ranges));
    }

    fn launch(&self, stream: Stream, held: &Held) {
        let ranges = self.sim().physical(held.block, held.size).unwrap();
        self.work.lock().unwrap().push((self.sim().launch(stream, held.block, held.size), ranges));
    }
}

impl Worker<'_> {
    fn stream(&self, index: usize) -> Stream {
        self.streams.get(index).map_or(Stream::PER_THREAD, |(owned, _)| owned.stream())
    }

    fn any_stream(&mut self) -> usize {
        self.rng.usize(..=self.streams.len())
    }

    fn open_stream(&mut self) -> (Arc<dyn OwnedStream>, bool) {
        let (owned, attach) = (self.world.device.streams().unwrap().create().unwrap(), self.rng.bool());
        if attach {
            unsafe { self.world.pool.attach(owned.stream(), None) }.unwrap();
        }
        (owned, attach)
    }

    /// Orders `to` after the block's allocation and work, as a program must before it uses the block there.
    fn follow(&self, held: &Held, to: usize) {
        for from in [held.allocated_on, held.last_on].into_iter().flatten().filter(|&from| from != to) {
            unsafe {
                self.world.device.streams().unwrap().record(self.stream(from)).unwrap().order_before(self.stream(to))
            }
            .unwrap();
        }
    }

    fn alloc(&mut self) {
        let size = if self.rng.u8(..3) == 0 { self.rng.usize(1..24 * MIB) } else { any_size(&mut self.rng, 22) + 1 };
        let on = (self.rng.u8(..8) > 0).then(|| self.any_stream());
        let stream = on.map(|index| self.stream(index));
        match stream.map_or_else(
            || self.world.pool.alloc(size, 0),
            |stream| unsafe { self.world.pool.alloc_async(size, 0, stream) },
        ) {
            Ok(block) => {
                self.world.receive(block, size, stream);
                self.held.push(Held { block, size, last_on: None, allocated_on: on });
            }
            Err(error) => assert!(
                error.kind() == ErrorKind::OutOfMemory && self.world.pool.stats().limit_bytes.is_some(),
                "{error}"
            ),
        }
    }

    fn work(&mut self, index: usize) {
        let on = match self.held[index].allocated_on {
            Some(own) if self.rng.u8(..4) > 0 => own,
            _ => self.any_stream(),
        };
        self.follow(&self.held[index], on);
        self.world.launch(self.stream(on), &self.held[index]);
        if self.rng.u8(..4) == 0 {
            unsafe { self.world.pool.record_use(self.held[index].block, self.stream(on)) }.unwrap();
        } else {
            self.held[index].last_on = Some(on);
        }
    }

    /// A block that has no work of its own may be freed plainly, or on any stream, with no ordering at all.
    fn free(&mut self, index: usize) {
        let held = self.held.swap_remove(index);
        self.world.live.lock().unwrap().retain(|(address, _)| *address != held.block.addr().get());
        let on = held.last_on.or_else(|| self.rng.bool().then(|| self.any_stream()));
        let pool = &self.world.pool;
        unsafe { on.map_or_else(|| pool.free(held.block), |on| pool.free_async(held.block, self.stream(on))) }.unwrap();
    }

    /// Destroys a stream with its work pending. The next one gets its handle.
    fn replace_stream(&mut self, stream: usize) {
        while let Some(index) =
            self.held.iter().position(|held| [held.allocated_on, held.last_on].contains(&Some(stream)))
        {
            self.free(index);
        }
        let (owned, is_attached) = self.streams.remove(stream);
        if is_attached {
            self.world.pool.detach(owned.stream()).unwrap();
        }
        drop(owned);
        let fresh = self.open_stream();
        self.streams.insert(stream, fresh);
    }

    fn run(mut self, streams: usize, steps: usize) {
        self.streams = (0..streams).map(|_| self.open_stream()).collect();
        for _ in 0..steps {
            let (index, stream) = (self.rng.usize(..self.held.len().max(1)), self.rng.usize(..streams));
            match self.rng.u32(..1000) {
                0 => self.world.pool.trim(self.rng.usize(..64 * MIB)).unwrap(),
                1..10 => self.replace_stream(stream),
                10..40 => self.world.sim().finish(self.stream(stream)),
                _ if self.rng.usize(..60) >= self.held.len() => self.alloc(),
                40..500 => self.work(index),
                _ => self.free(index),
            }
        }
        (0..self.held.len()).for_each(|_| self.free(0));
        self.streams
            .iter()
            .filter(|(_, is_attached)| *is_attached)
            .for_each(|(owned, _)| self.world.pool.detach(owned.stream()).unwrap());
    }
}

fn run(params: &PoolParams, honest: bool, threads: u64, streams: usize, seed: u64) -> World {
    let device = provider(ProviderKind::Sim);
    let pool = params.build(if honest { device.clone() } else { without_waits(device.clone()) }).unwrap();
    let world = World { pool, device, live: Mutex::default(), work: Mutex::default(), breaches: AtomicUsize::new(0) };
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let (world, rng) = (&world, fastrand::Rng::with_seed(seed * 100 + thread));
            let steps = if honest { 8000 / threads as usize } else { 300 };
            scope.spawn(move || Worker { world, rng, streams: Vec::new(), held: Vec::new() }.run(streams, steps));
        }
    });
    world
}

/// Gives the number of stitched blocks.
fn holds_for(params: PoolParams) -> u64 {
    let seeds: u64 = std::env::var("UMPOOL_TEST_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    let shapes = (0..seeds).flat_map(|seed| [(1, 1, seed), (1, 4, seed), (4, 3, seed), (2, 40, seed)]);
    let stitched = shapes.map(|(threads, streams, seed)| {
        let world = run(&params, true, threads, streams, seed);
        assert_eq!(world.breaches.load(Relaxed), 0, "{threads} threads, {streams} streams, seed {seed}");
        world.pool.trim(0).unwrap();
        assert_eq!((world.pool.stats().held_bytes, world.sim().violations()), (0, vec![]));
        world.pool.stats().get("stitched_blocks").unwrap_or(0)
    });
    stitched.sum()
}

#[test]
fn every_kind_keeps_stream_order() {
    assert!(every_kind().map(holds_for).sum::<u64>() > 100);
}

#[test]
fn order_holds_without_waits_and_without_pages() {
    assert!(holds_for(stream_pool().cross_stream_wait(false)) > 20);
    assert_eq!(holds_for(stream_pool().pages(false)), 0);
}

#[test]
fn order_holds_under_a_limit_and_while_views_are_evicted() {
    assert!(holds_for(stream_pool().limit(Limit::Bytes(200 * MIB))) > 100);
    assert!(holds_for(stream_pool().max_views(4).page_size(2 * MIB)) > 20);
}

#[test]
fn order_holds_between_groups_of_streams() {
    for seed in 0..4 {
        let world = run(&stream_pool(), true, 1, 6, 1000 + seed);
        assert_eq!((figure(&world.pool, "stream_groups"), world.breaches.load(Relaxed)), (2, 0), "seed {seed}");
    }
    assert!(holds_for(stream_pool().overlap_streams(false)) > 20);
}

#[test]
fn the_model_catches_a_missing_wait() {
    assert!(run(&stream_pool(), false, 1, 4, 0).breaches.load(Relaxed) > 0);
}
