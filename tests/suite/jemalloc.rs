//! Thread caches, extents and decay.

use crate::support::*;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier, mpsc};
use umpool::{Limit, Pool, PoolKind, PoolParams};

fn jemalloc() -> PoolParams {
    PoolParams::new(PoolKind::Jemalloc)
}

fn churn(pool: &Arc<dyn Pool>) {
    for size in [64, 1000, 4096, 20_000] {
        let blocks: Vec<_> = (0..50).map(|_| pool.alloc(size, 0).unwrap()).collect();
        blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
    }
}

#[test]
fn a_trim_misses_nothing_of_threads_that_are_exiting() {
    let pool = on_os(jemalloc());
    for round in 0..4000 {
        // A scope ends before its threads give their caches back.
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    (1..40).for_each(|step| unsafe { pool.free(pool.alloc(step * step * 8, 0).unwrap()) }.unwrap())
                });
            }
        });
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0, "in round {round}");
    }
}

#[test]
fn the_limit_and_trim_reach_the_caches_of_idle_threads() {
    let (pool, barrier) = (on_os(jemalloc().arenas(4).limit(Limit::Bytes(16 * MIB))), Barrier::new(5));
    std::thread::scope(|scope| {
        (0..4).for_each(|_| {
            drop(scope.spawn(|| (0..2).for_each(|_| _ = (churn(&pool), barrier.wait(), barrier.wait()))))
        });
        barrier.wait();
        let (cached, whole) = (figure(&pool, "thread_cache_bytes"), pool.alloc(16 * MIB, 0));
        let freed = whole.and_then(|block| unsafe { pool.free(block) });
        barrier.wait();
        barrier.wait();
        let trimmed = pool.trim(0).map(|()| pool.stats().held_bytes);
        barrier.wait();
        assert!(cached > 0 && freed.is_ok() && trimmed.unwrap() == 0);
    });
}

#[test]
fn a_finished_thread_returns_its_cache_without_calling_the_provider() {
    let pool = on_sim(jemalloc());
    for _ in 0..1500 {
        let (shared, before) = (pool.clone(), pool.stats().held_bytes);
        let calls = std::thread::spawn(move || (churn(&shared), sim(&shared).usage().calls).1).join().unwrap();
        assert_eq!((figure(&pool, "thread_cache_bytes"), sim(&pool).usage().calls), (0, calls));
        assert!(before == 0 || pool.stats().held_bytes == before);
    }
}

#[test]
fn blocks_cross_threads_while_another_trims() {
    let (pool, stop) = (on_os(jemalloc()), AtomicBool::new(false));
    let (sender, receiver) = mpsc::sync_channel::<(std::num::NonZeroUsize, u64)>(1000);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                pool.trim(0).unwrap()
            }
        });
        for thread in 0..2 {
            let (sender, pool) = (sender.clone(), &pool);
            scope.spawn(move || {
                for serial in (thread..100_000).step_by(2) {
                    let block = pool.alloc(8 + serial as usize % 300, 0).unwrap();
                    unsafe { block.cast().write(serial) };
                    sender.send((block.expose_provenance(), serial)).unwrap();
                }
            });
        }
        drop(sender);
        let intact = receiver.iter().filter(|&(address, serial)| unsafe {
            let block = NonNull::<u8>::with_exposed_provenance(address);
            block.cast::<u64>().read() == serial && pool.free(block).is_ok()
        });
        let intact = intact.count();
        stop.store(true, Relaxed);
        assert_eq!(intact, 100_000);
    });
}

#[test]
fn freed_extents_merge() {
    let pool = on_sim(jemalloc());
    unsafe { pool.free(pool.alloc(32 * MIB, 0).unwrap()) }.unwrap();
    let blocks: Vec<_> = (0..32).map(|_| pool.alloc(MIB, 0).unwrap()).collect();
    blocks
        .iter()
        .step_by(2)
        .chain(blocks.iter().skip(1).step_by(2))
        .for_each(|&block| unsafe { pool.free(block) }.unwrap());
    assert_eq!((pool.alloc(32 * MIB, 0).unwrap(), pool.stats().provider_calls), (blocks[0], 1));
}

#[test]
fn idle_memory_decays_at_a_later_call() {
    for (decay_ms, held) in [(0, 0), (1, 0), (u32::MAX, 64 * MIB)] {
        let pool = on_sim(jemalloc().decay_ms(decay_ms).thread_cache(0).chunk_size(64 * KIB));
        let small = pool.alloc(1, 0).unwrap();
        unsafe { pool.free(pool.alloc(64 * MIB, 0).unwrap()) }.unwrap();
        std::thread::sleep(std::time::Duration::from_millis(50));
        unsafe { pool.free(small) }.unwrap();
        assert_eq!((pool.stats().held_bytes / MIB * MIB, figure(&pool, "thread_cache_bytes")), (held, 0));
    }
}

#[test]
fn trim_purges_the_holes_of_a_chunk_that_it_cannot_return() {
    let pool = on_os(jemalloc());
    let (_kept, freed) = (pool.alloc(1, 0).unwrap(), pool.alloc(MIB, 0).unwrap());
    unsafe { pool.provider().fill(freed, 1, MIB).and(pool.free(freed)) }.unwrap();
    pool.trim(0).unwrap();
    assert_eq!(pool.alloc(MIB, 0).unwrap(), freed);
    assert_filled(&pool, freed, MIB, 0);
}

#[test]
fn a_thread_does_not_reuse_another_arenas_blocks() {
    let pool = on_os(PoolParams::new(PoolKind::Jemalloc).arenas(2));
    let first = [0; 5000].map(|_| pool.alloc(64, 0).unwrap().addr().get());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for &address in &first[1..] {
                unsafe { pool.free(at(address)) }.unwrap();
                assert_eq!(kind_of(unsafe { pool.free(at(address)) }), umpool::ErrorKind::InvalidPointer);
                assert_ne!(pool.alloc(64, 0).unwrap().addr().get() >> 16, address >> 16);
            }
            assert_eq!(pool.stats().live_blocks, 5000);
        });
    });
}

#[test]
fn a_thread_that_seldom_runs_out_caches_little() {
    let pool = on_os(PoolParams::new(PoolKind::Jemalloc));
    for _ in 0..12 {
        [0; 2].map(|_| pool.alloc(1024, 0).unwrap()).into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
        std::thread::sleep(std::time::Duration::from_millis(15));
    }
    assert!(figure(&pool, "thread_cache_bytes") <= 1024);
}
