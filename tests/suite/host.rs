//! Host pools under what real programs do. Each test has a process of its own, and most measure its resident memory.

use crate::support::*;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use umpool::{ErrorKind, Limit, Pool, PoolKind, PoolParams};

macro_rules! alone {
    ($(fn $name:ident() $body:block)+) => {$(
        #[test]
        fn $name() {
            if is_alone(concat!("host::", stringify!($name))) $body
        }
    )+};
}

fn status(key: &str) -> usize {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    text.lines()
        .find_map(|line| line.strip_prefix(key))
        .unwrap()
        .trim_matches([' ', '\t', 'k', 'B'])
        .parse::<usize>()
        .unwrap()
        * KIB
}

/// Resident memory since it was made.
struct Meter(usize);

impl Meter {
    fn new() -> Self {
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        Self(status("VmRSS:"))
    }

    fn now(&self) -> usize {
        status("VmRSS:").saturating_sub(self.0)
    }

    #[track_caller]
    fn assert_peak(&self, pool: &Arc<dyn Pool>, most: usize) {
        // The kernel counts a page once for each view that has it.
        let has_views = pool.stats().get("views_made").is_some_and(|views| views > 0);
        let peak = if has_views { pool.stats().peak_held_bytes } else { status("VmHWM:").saturating_sub(self.0) };
        println!("{pool:?}: {} MiB, of {} allowed", peak / MIB, most / MIB);
        assert!(peak <= most);
    }
}

fn jemalloc() -> PoolParams {
    PoolParams::new(PoolKind::Jemalloc)
}

fn written(pool: &Arc<dyn Pool>, size: usize) -> NonNull<u8> {
    let block = pool.alloc(size, 0).unwrap();
    unsafe { block.write_bytes(1, size) };
    block
}

fn free(pool: &Arc<dyn Pool>, blocks: impl IntoIterator<Item = NonNull<u8>>) {
    blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
}

fn all_are(block: NonNull<u8>, len: usize, byte: u8) -> bool {
    (0..len).step_by(4000).chain([len - 1]).all(|at| unsafe { block.add(at).read() } == byte)
}

fn limited(bytes: usize) -> impl Iterator<Item = Arc<dyn Pool>> {
    every_kind().map(move |params| on_os(params.limit(Limit::Bytes(bytes))))
}

fn limit_addresses(spare: usize) {
    let limit = libc::rlimit { rlim_cur: (status("VmSize:") + spare) as u64, rlim_max: libc::RLIM_INFINITY };
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

/// The growth in resident memory while threads wait, once each has done its job in its turn.
fn with_idle_threads(count: usize, job: impl Fn(usize) + Sync) -> usize {
    let (barrier, turn) = (Barrier::new(count + 1), Mutex::new(()));
    std::thread::scope(|scope| {
        for number in 0..count {
            let (barrier, turn, job) = (&barrier, &turn, &job);
            let life = move || {
                barrier.wait();
                barrier.wait();
                turn.lock().map(|_turn| job(number)).unwrap();
                barrier.wait();
                barrier.wait();
            };
            std::thread::Builder::new().stack_size(256 * KIB).spawn_scoped(scope, life).unwrap();
        }
        let meter = (barrier.wait(), Meter::new(), barrier.wait(), barrier.wait()).1;
        (meter.now(), barrier.wait()).0
    })
}

alone! {
    fn a_growing_block_leaves_no_trail() {
        for pool in every_kind().map(on_os) {
            let (meter, mut block) = (Meter::new(), written(&pool, 256 * KIB));
            for size in (2..=400).map(|step| step * 256 * KIB) {
                block = unsafe { pool.realloc(block, size, 0) }.unwrap();
                unsafe { block.add(size - 256 * KIB).write_bytes(1, 256 * KIB) };
            }
            assert!(all_are(block, 100 * MIB, 1));
            meter.assert_peak(&pool, 332 * MIB);
        }
    }

    fn small_appends_move_a_block_rarely() {
        for pool in every_kind().map(on_os) {
            let (mut block, mut moved) = (pool.alloc(8, 0).unwrap(), 0);
            for size in (16..=10 * MIB).step_by(8) {
                let grown = unsafe { pool.realloc(block, size, 0) }.unwrap();
                moved += if std::mem::replace(&mut block, grown) == grown { 0 } else { size };
                assert!(moved <= 16 * size.max(64 * KIB), "{pool:?} has moved {moved} bytes by {size}");
            }
        }
    }

    fn a_huge_block_grows_with_no_second_copy() {
        for pool in every_kind().map(on_os) {
            let (meter, block, _later) = (Meter::new(), written(&pool, 500 * MIB), written(&pool, MIB));
            assert!(all_are(unsafe { pool.realloc(block, 600 * MIB, 0) }.unwrap(), 500 * MIB, 1));
            meter.assert_peak(&pool, 532 * MIB);
        }
    }

    fn a_block_shrinks_in_a_full_pool_and_its_tail_serves_again() {
        for pool in limited(GIB) {
            let block = pool.alloc(900 * MIB, 0).unwrap();
            unsafe { block.add(299 * MIB).write_bytes(7, MIB) };
            let block = unsafe { pool.realloc(block, 300 * MIB, 0) }.unwrap();
            free(&pool, [pool.alloc(600 * MIB, 0).unwrap()]);
            assert!(all_are(offset(block, 299 * MIB), MIB, 7));
        }
    }

    fn zeros_are_not_written() {
        for pool in every_kind().map(on_os) {
            let meter = Meter::new();
            for size in [GIB, 500 * MIB + 1, 500 * MIB, 500 * MIB + 1, 500 * MIB + 1] {
                let block = pool.alloc_zeroed(1, size, 0).unwrap();
                [0, 250 * MIB, size - 1].into_iter().for_each(|at| assert_eq!(unsafe { block.add(at).replace(1) }, 0));
                free(&pool, [block]);
            }
            meter.assert_peak(&pool, 32 * MIB);
            for size in [100, 300 * KIB, 5 * MIB + 1].repeat(2) {
                let block = pool.alloc_zeroed(1, size, 0).unwrap();
                assert!(all_are(block, size, 0));
                unsafe { block.write_bytes(1, size) };
                free(&pool, [block]);
            }
        }
    }

    fn memory_decays_under_light_traffic_and_under_none() {
        for has_thread in [false, true] {
            let (pool, meter) = (on_os(jemalloc().decay_ms(100).decay_thread(Some(has_thread))), Meter::new());
            (0..2).for_each(|_| free(&pool, [written(&pool, 64)]));
            free(&pool, (0..400).map(|_| written(&pool, MIB)).collect::<Vec<_>>());
            assert!(eventually(|| {
                (!has_thread).then(|| free(&pool, [written(&pool, 64)]));
                meter.now() < 50 * MIB
            }));
        }
        assert!(eventually(|| status("Threads:") / KIB <= 2));
    }

    fn idle_threads_keep_little() {
        let pool = on_os(jemalloc());
        let grown = with_idle_threads(2000, |_| _ = written(&pool, 1000));
        assert!(grown <= 2000 * 40 * KIB + 8 * MIB, "{grown}");
        let pool = on_os(jemalloc());
        let grown = with_idle_threads(500, |number| {
            let mut rng = fastrand::Rng::with_seed(number as u64);
            free(&pool, [(); 50].map(|()| written(&pool, (4.0 + 13.0 * rng.f64()).exp2() as usize)));
        });
        assert!(grown <= 500 * 768 * KIB + 8 * MIB, "{grown}");
    }

    fn busy_threads_keep_to_one_budget() {
        let (pool, most) = (on_os(jemalloc().all_thread_caches(4 * MIB)), AtomicUsize::new(0));
        with_idle_threads(50, |_| {
            (0..400).for_each(|step| free(&pool, [(); 40].map(|()| pool.alloc(100 + step % 40 * 400, 0).unwrap())));
            most.fetch_max(figure(&pool, "thread_cache_bytes"), Relaxed);
        });
        assert!((MIB..=4 * MIB + 50 * 128 * KIB).contains(&most.into_inner()));
    }

    fn workers_that_take_turns_share_memory() {
        let (pool, meter) = (on_os(jemalloc().arenas(32)), Meter::new());
        with_idle_threads(20, |number| {
            let mut rng = fastrand::Rng::with_seed(number as u64);
            let sizes = [50 * MIB].into_iter().chain((0..1600).map(|_| rng.usize(32 * KIB..=96 * KIB)));
            free(&pool, sizes.map(|size| written(&pool, size)).collect::<Vec<_>>());
        });
        meter.assert_peak(&pool, 300 * MIB);
    }

    fn limits_are_exact() {
        for (count, size) in [(8, 8 * MIB), (20, 5 * MIB / 2), (8, 5 * MIB / 4)] {
            let pools = [on_os, on_sim].map(|open| open(jemalloc().limit(Limit::Bytes(count * size))));
            pools.iter().for_each(|pool| (0..count).for_each(|_| _ = pool.alloc(size, 0).unwrap()));
        }
        limited(200 * MIB).for_each(|pool| _ = [512 * KIB, 200 * MIB - 512 * KIB].map(|size| pool.alloc(size, 0).unwrap()));
        for pool in limited(GIB) {
            let blocks: Vec<_> = (0..448).map(|_| pool.alloc(2 * MIB, 0).unwrap()).collect();
            blocks.chunks(16).for_each(|sixteen| unsafe { sixteen[0].write(9) });
            blocks.chunks(16).for_each(|sixteen| free(&pool, sixteen[1..].to_vec()));
            free(&pool, [pool.alloc(500 * MIB, 0).unwrap()]);
            assert!(blocks.iter().step_by(16).all(|block| unsafe { block.read() } == 9));
        }
        for pool in limited(GIB) {
            free(&pool, [pool.alloc(700 * MIB, 0).unwrap()]);
            free(&pool, [100, 700 * MIB].map(|size| pool.alloc(size, 0).unwrap()));
            assert_eq!(pool.trim(0).map(|()| pool.stats().held_bytes).unwrap(), 0);
        }
    }

    fn changing_sizes_stay_near_the_live_bytes() {
        for pool in every_kind().map(on_os) {
            let meter = Meter::new();
            (10..=100).step_by(5).for_each(|mib| free(&pool, [(); 2].map(|()| written(&pool, mib * MIB))));
            meter.assert_peak(&pool, 400 * MIB);
        }
        for pool in every_kind().map(on_os) {
            let (meter, mut rng, mut ring, mut peak) = (Meter::new(), fastrand::Rng::with_seed(1), [None; 4], 0);
            for slot in (0..4).cycle().take(404) {
                free(&pool, ring[slot].take().map(|(block, _)| block));
                let size = rng.usize(2 * MIB..=24 * MIB);
                ring[slot] = Some((written(&pool, size), size));
                peak = peak.max(ring.iter().flatten().map(|(_, size)| size).sum());
            }
            meter.assert_peak(&pool, peak / 10 * 16);
        }
    }

    fn scattered_frees_do_not_use_up_the_mappings() {
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        for pool in every_kind().map(on_os) {
            let mut blocks = Vec::with_capacity(140_000);
            blocks.extend((0..140_000).map(|_| pool.alloc(100 * KIB, 0).unwrap()));
            free(&pool, blocks.iter().copied().step_by(2));
            assert!(pool.kind() == "proxy" || mappings() <= 14_000, "{pool:?}");
            free(&pool, blocks.into_iter().skip(1).step_by(2));
        }
        assert!(mappings() < 500);
    }

    fn a_limit_on_addresses_is_enough_room() {
        for (spare, most) in [(4 * GIB, 100 * MIB), (600 * MIB, 12 * MIB)] {
            limit_addresses(spare);
            for pool in every_kind().map(on_os) {
                let (mut rng, mut slots) = (fastrand::Rng::with_seed(1), [None; 20]);
                for _ in 0..5000 {
                    let (slot, most) = (rng.usize(..20), if rng.u8(..3) == 0 { 1000 } else { most });
                    free(&pool, slots[slot].take());
                    slots[slot] = Some(pool.alloc(rng.usize(..most), 0).unwrap());
                }
            }
        }
    }

    fn a_trace_gives_its_memory_back_after_a_burst() {
        let (inner, mut blocks) = (on_sim(jemalloc()), vec![NonNull::dangling(); 400_000]);
        let burst = |pool: &Arc<dyn Pool>, blocks: &mut [NonNull<u8>]| {
            blocks.fill_with(|| pool.alloc(64, 0).unwrap());
            free(pool, blocks.iter().copied());
        };
        burst(&inner, &mut blocks);
        let (meter, pool) = (Meter::new(), umpool::Recorder::new("/dev/null").record(inner).unwrap());
        burst(&pool, &mut blocks);
        assert!(status("VmHWM:") > meter.0 + 16 * MIB && eventually(|| meter.now() < 4 * MIB), "{}", meter.now());
    }

    fn a_full_process_gets_errors_and_can_go_on() {
        let (mut blocks, mut ballast) = (Vec::with_capacity(1 << 22), Vec::with_capacity(1 << 20));
        for (params, fills_heap) in every_kind().flat_map(|params| [(params.clone(), false), (params, true)]) {
            for size in [64, 5000, 100 * KIB] {
                let pool = on_os(params.clone());
                free(&pool, [written(&pool, size)]);
                limit_addresses(24 * MIB);
                for size in [MIB, 4 * KIB, 16].into_iter().filter(|_| fills_heap) {
                    ballast.extend(std::iter::from_fn(|| NonNull::new(unsafe { libc::malloc(size) })));
                }
                let error = loop {
                    match pool.alloc(size, 0) {
                        // A `stream` pool has its addresses already.
                        Ok(block) if blocks.len() == blocks.capacity() => break unsafe { pool.free(block) }.err(),
                        Ok(block) => blocks.push(block),
                        Err(error) => break Some(error),
                    }
                };
                let is_freed = blocks.drain(..).all(|block| unsafe { pool.free(block) }.is_ok());
                ballast.drain(..).for_each(|block| unsafe { libc::free(block.as_ptr()) });
                limit_addresses(1 << 40);
                assert!(error.map_or(pool.kind() == "stream", |error| error.kind() == ErrorKind::OutOfMemory) && is_freed, "{pool:?}");
                free(&pool, [written(&pool, size)]);
            }
        }
    }
}
