//! Pools that give all their memory back, and carry on later.

use crate::support::*;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{Buffer, ErrorKind, Limit, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Scope, Stream};

type Blocks = Vec<(NonNull<u8>, usize)>;

/// Small blocks, large ones, a stitched one and a reserved one, with holes between them. Each has a byte of its own.
fn of_every_sort(pool: &Arc<dyn Pool>) -> Blocks {
    let mut blocks = Vec::from_iter(comb(pool, 3, 6 * MIB, Stream::DEFAULT).into_iter().map(|block| (block, 6 * MIB)));
    blocks.extend([15 * MIB, 100, 100, 5000, 300 * KIB].map(|size| (pool.alloc(size, 0).unwrap(), size)));
    blocks.push((pool.alloc_reserved(3 * MIB, GIB).unwrap(), 3 * MIB));
    assert!(figure(pool, "stitched_blocks") > 0 || pool.provider().streams().is_some());
    for (&(block, size), byte) in blocks.iter().zip(1..) {
        unsafe { pool.provider().fill(block, byte, size) }.unwrap();
    }
    blocks
}

fn free_all(pool: &Arc<dyn Pool>, blocks: &[(NonNull<u8>, usize)]) {
    blocks.iter().for_each(|&(block, _)| unsafe { pool.free(block) }.unwrap());
    assert_eq!(pool.trim(0).map(|()| pool.stats().held_bytes).unwrap(), 0);
}

#[test]
fn contents_and_addresses_come_back() {
    let folder = tempfile::tempdir().unwrap();
    let file = ProviderParams::new(ProviderKind::File).path(folder.path().to_str().unwrap().into());
    for provider in [ProviderParams::new(ProviderKind::Os), ProviderParams::new(ProviderKind::Os).shared(true), file] {
        let pool = stream_pool().build(provider.build().unwrap()).unwrap();
        let (blocks, live) = (of_every_sort(&pool), pool.live_blocks());
        for _ in 0..3 {
            unsafe { pool.sleep(true).and(pool.sleep(false)) }.unwrap();
            assert_eq!((pool.stats().held_bytes, figure(&pool, "asleep"), pool.live_blocks()), (0, 1, live.clone()));
            assert!(figure(&pool, "sleeping_bytes") >= pool.stats().live_bytes);
            pool.wake().and(pool.wake()).unwrap();
            blocks.iter().zip(1..).for_each(|(&(block, size), byte)| assert_filled(&pool, block, size, byte));
            assert_eq!(["asleep", "sleeping_bytes", "saved_bytes"].map(|name| figure(&pool, name)), [0; 3]);
        }
        free_all(&pool, &blocks);
    }
}

#[test]
fn only_live_bytes_are_copied_and_none_when_discarding() {
    let pool = on_sim(stream_pool());
    let (blocks, copied) = (of_every_sort(&pool), |work: &dyn Fn()| {
        sim(&pool).copies_during(work).iter().map(|copy| copy[2]).sum::<usize>()
    });
    assert_eq!(copied(&|| unsafe { pool.sleep(true) }.unwrap()), pool.stats().live_bytes);
    unsafe { pool.free(blocks[0].0) }.unwrap();
    assert_eq!(copied(&|| pool.wake().unwrap()), pool.stats().live_bytes);
    assert_eq!(copied(&|| unsafe { pool.sleep(false) }.and_then(|()| pool.wake()).unwrap()), 0);
    assert!(blocks[1..].iter().all(|&(block, size)| sim(&pool).physical(block, size).is_some()));
}

#[test]
fn frees_work_and_allocations_fail_and_freed_pages_stay_away() {
    let (pool, stream) = (on_sim(stream_pool()), sim_stream(1));
    unsafe { pool.attach(stream, None) }.unwrap();
    let [large, small] = [GIB, 100].map(|size| unsafe { pool.alloc_async(size, 0, stream) }.unwrap());
    let blocks = of_every_sort(&pool);
    let work = sim(&pool).launch(stream, large, GIB);
    unsafe { pool.sleep(true) }.unwrap();
    assert!(sim(&pool).is_ordered(work, None) && sim(&pool).usage().used_bytes == 0);
    let error = pool.alloc(100, 0).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Asleep, "the pool is asleep; wake it first"));
    unsafe {
        assert_eq!(kind_of(pool.alloc_async(100, 0, stream)), ErrorKind::Asleep);
        assert_eq!(kind_of(pool.alloc_owned(100, 0, stream, umpool::Client::new())), ErrorKind::Asleep);
        assert_eq!(kind_of(pool.realloc(large, 2 * GIB, 0)), ErrorKind::Asleep);
        assert_eq!(kind_of(pool.hold(large)), ErrorKind::Asleep);
        pool.free_async(large, stream).and(pool.free_async(small, stream)).unwrap();
        assert_eq!(kind_of(pool.free(large)), ErrorKind::InvalidPointer);
    }
    pool.reset_peaks();
    pool.wake().unwrap();
    assert!(pool.stats().peak_held_bytes < 100 * MIB);
    unsafe { pool.sleep(true) }.unwrap();
    free_all(&pool, &blocks);
    pool.wake().unwrap();
    assert_eq!((pool.stats().held_bytes, sim(&pool).violations()), (0, vec![]));
}

#[test]
fn a_buffer_refuses_to_touch_sleeping_memory() {
    let pool = on_os(stream_pool());
    let mut buffer = Buffer::from_slice(&pool, &[1u8, 2]).unwrap();
    unsafe { pool.sleep(true) }.unwrap();
    let calls = [buffer.to_vec().map(drop), buffer.write(0, &[0]), buffer.map().map(drop), buffer.resize(3)];
    assert_eq!(calls.map(kind_of), [ErrorKind::Asleep; 4]);
    assert_eq!(pool.wake().and_then(|()| buffer.to_vec()).unwrap(), [1, 2]);
}

#[test]
fn it_refuses_in_a_capture_and_while_a_block_is_shared_and_without_pages() {
    let (pool, stream) = (on_sim(stream_pool()), sim_stream(1));
    let refusal = |pool: &Arc<dyn Pool>| unsafe { pool.sleep(true) }.unwrap_err().to_string();
    unsafe { pool.begin_capture(stream, &Scope::new()) }.unwrap();
    sim(&pool).begin_capture(&[stream]);
    assert!(refusal(&pool).contains("capture") && sim(&pool).end_capture(stream).is_some());
    pool.end_capture(stream).unwrap();
    let lent = umpool::nest(&pool, MIB).unwrap();
    assert!(refusal(&pool).contains("nested"));
    drop(lent);
    unsafe { pool.sleep(true) }.unwrap();

    let pool = stream_pool().build(ProviderParams::new(ProviderKind::Os).shared(true).build().unwrap()).unwrap();
    let buffer = Buffer::from_slice(&pool, &[7u8]).unwrap();
    let opened = buffer.export().and_then(|handle| handle.open()).unwrap();
    assert!(refusal(&pool).contains("exported"));
    drop(buffer);
    assert!(refusal(&pool).contains("exported"));
    drop(opened);
    assert!(eventually(|| unsafe { pool.sleep(true) }.is_ok()));
    for params in [stream_pool().pages(false), PoolParams::new(PoolKind::Jemalloc)] {
        assert_eq!(kind_of(unsafe { on_sim(params).sleep(true) }), ErrorKind::Unsupported);
    }
}

#[test]
fn a_wake_takes_what_others_have_cached_and_otherwise_keeps_sleeping() {
    let device = ProviderParams::new(ProviderKind::Sim).size(GIB).build().unwrap();
    let [pool, other] = [(); 2].map(|()| stream_pool().build(device.clone()).unwrap());
    let block = pool.alloc(600 * MIB, 0).unwrap();
    unsafe { pool.sleep(true) }.unwrap();
    let intruder = other.alloc(600 * MIB, 0).unwrap();
    assert_eq!(pool.wake().unwrap_err().out_of_memory().unwrap().requested_bytes, 600 * MIB);
    assert_eq!((pool.stats().held_bytes, figure(&pool, "asleep")), (0, 1));
    unsafe { other.free(intruder) }.unwrap();
    assert_eq!(sim(&pool).copies_during(|| pool.wake().unwrap())[0][0], block.addr().get());
}

#[test]
fn a_failed_wake_loses_no_byte() {
    let pool = on_os(stream_pool().limit(Limit::Bytes(GIB)));
    let blocks = of_every_sort(&pool);
    unsafe { pool.sleep(true) }.and(pool.set_limit(Some(4 * MIB))).unwrap();
    assert_eq!(kind_of(pool.wake()), ErrorKind::OutOfMemory);
    pool.set_limit(None).and_then(|()| pool.wake()).unwrap();
    blocks.iter().zip(1..).for_each(|(&(block, size), byte)| assert_filled(&pool, block, size, byte));
}

#[test]
fn any_one_call_of_a_sleep_or_wake_may_fail() {
    for (kind, keeps) in [(ErrorKind::Native, true), (ErrorKind::OutOfMemory, true), (ErrorKind::Native, false)] {
        for skip in 0.. {
            let pool = on_sim(stream_pool());
            let (blocks, sim) = (of_every_sort(&pool), sim(&pool));
            let (calls, is_mapped) = (sim.usage().calls, |&(block, size): &(_, _)| sim.physical(block, size).is_some());
            sim.fail_call(skip, kind);
            if unsafe { pool.sleep(keeps) }.is_err() {
                assert!(figure(&pool, "asleep") == 0 && blocks.iter().all(is_mapped));
                unsafe { pool.sleep(keeps) }.unwrap();
            }
            assert_eq!(sim.usage().used_bytes, 0);
            if pool.wake().is_err() {
                assert_eq!((figure(&pool, "asleep"), sim.usage().used_bytes), (1, 0));
                let restored: usize = sim.copies_during(|| pool.wake().unwrap()).iter().map(|copy| copy[2]).sum();
                assert_eq!(restored, pool.stats().live_bytes * keeps as usize);
            }
            assert!(blocks.iter().all(is_mapped) && sim.violations().is_empty());
            if sim.usage().calls - calls <= skip {
                break;
            }
        }
    }
}

#[test]
fn a_pool_that_is_dropped_asleep_leaves_nothing() {
    let device = provider(ProviderKind::Sim);
    let pool = stream_pool().build(device.clone()).unwrap();
    of_every_sort(&pool);
    unsafe { pool.sleep(true) }.unwrap();
    drop(pool);
    let sim = umpool::sim::Sim::of(&*device).unwrap();
    assert_eq!((sim.usage().reserved_bytes, sim.violations()), (0, vec![]));
}

#[test]
fn other_threads_may_allocate_and_free_throughout() {
    let (pool, is_over) = (on_sim(stream_pool()), std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        for (number, pool, is_over) in (1..4).map(|number| (number, &pool, &is_over)) {
            scope.spawn(move || {
                let (mut rng, mut blocks) = (fastrand::Rng::with_seed(number as u64), vec![]);
                while !is_over.load(std::sync::atomic::Ordering::Relaxed) {
                    match unsafe { pool.alloc_async(any_size(&mut rng, 26), 0, sim_stream(number)) } {
                        Ok(block) => blocks.push(block),
                        Err(error) => assert_eq!(error.kind(), ErrorKind::Asleep),
                    }
                    if blocks.len() > rng.usize(..20) {
                        unsafe { pool.free_async(blocks.swap_remove(rng.usize(..blocks.len())), sim_stream(number)) }
                            .unwrap();
                    }
                }
            });
        }
        let cycle = |_| {
            unsafe { pool.sleep(true) }.map(|()| pool.stats().held_bytes).and_then(|held| pool.wake().map(|()| held))
        };
        let held: umpool::Result<usize> = (0..300).map(|round| (std::thread::yield_now(), cycle(round)).1).sum();
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(held.unwrap(), 0);
    });
    assert!(pool.live_blocks().iter().all(|block| sim(&pool).physical(at(block.address), block.size).is_some()));
    assert_eq!(sim(&pool).violations(), [""; 0]);
}
