//! Stream order, case by case, on `sim`.

use crate::support::*;
use std::sync::Arc;
use umpool::sim::Sim;
use umpool::{Keep, Limit, Stream};

#[test]
fn an_attached_stream_reuses_its_block_with_no_driver_call() {
    let (pool, a) = (on_sim(stream_pool()), sim_stream(1));
    unsafe {
        pool.attach(a, None).unwrap();
        for size in [100, 5 * MIB] {
            let block = pool.alloc_async(size, 0, a).unwrap();
            sim(&pool).launch(a, block, size);
            let calls = sim(&pool).usage().calls;
            pool.free_async(block, a).unwrap();
            assert_eq!((pool.alloc_async(size, 0, a).unwrap(), sim(&pool).usage().calls), (block, calls));
            pool.free_async(block, a).unwrap();
        }
    }
}

#[test]
fn one_wait_covers_every_earlier_free_and_waiting_can_be_turned_off() {
    for waits in [true, false] {
        let (pool, a, b) = (on_sim(stream_pool().cross_stream_wait(waits)), sim_stream(1), sim_stream(2));
        unsafe {
            pool.attach(a, None).and(pool.attach(b, None)).unwrap();
            let teeth = comb(&pool, 8, 4 * MIB, a);
            sim(&pool).launch(a, teeth[0], 1);
            let held = pool.stats().held_bytes;
            (0..8).for_each(|_| _ = pool.alloc_async(4 * MIB, 0, b).unwrap());
            assert_eq!((sim(&pool).usage().waits, pool.stats().held_bytes == held), (waits as u64, waits));
            sim(&pool).finish_all();
        }
    }
}

#[test]
fn streams_that_alternate_stop_waiting_for_each_other() {
    let pool = on_sim(stream_pool());
    let streams = [1, 2, 3].map(sim_stream);
    streams.iter().for_each(|&stream| unsafe { pool.attach(stream, None) }.unwrap());
    for &stream in streams.iter().cycle().take(30_000) {
        unsafe { pool.free_async(pool.alloc_async(MIB, 0, stream).unwrap(), stream) }.unwrap();
    }
    assert!(sim(&pool).usage().waits < 200 && pool.stats().held_bytes <= 8 * MIB, "{:?}", pool.stats());
}

#[test]
fn a_recorded_use_delays_reuse() {
    for (params, attach) in every_kind().flat_map(|params| [(params.clone(), true), (params, false)]) {
        let (pool, a, b) = (on_sim(params), sim_stream(1), sim_stream(2));
        unsafe {
            let block = pool.alloc_async(MIB, 0, a).unwrap();
            // An attached stream covers work that is queued after the call too.
            if attach {
                pool.attach(b, None).and(pool.record_use(block, b)).unwrap();
            }
            sim(&pool).launch(b, block, MIB);
            if !attach {
                pool.record_use(block, b).unwrap();
            }
            pool.free_async(block, a).unwrap();
            assert!(pool.free(block).is_err() && pool.block_at(block.addr().get()).is_none());
            assert_eq!((pool.stats().live_bytes, pool.stats().pending_bytes), (0, MIB));
            assert_ne!(pool.alloc_async(MIB, 0, a).unwrap(), block);
            sim(&pool).finish(b);
            assert_eq!(pool.stats().pending_bytes, 0);
        }
    }
}

#[test]
fn a_plain_alloc_at_the_limit_waits_for_the_work_on_a_freed_block() {
    for params in every_kind() {
        let (pool, a) = (on_sim(params.limit(Limit::Bytes(16 * MIB))), sim_stream(1));
        let block = unsafe { pool.alloc_async(12 * MIB, 0, a) }.unwrap();
        let work = sim(&pool).launch(a, block, 12 * MIB);
        unsafe { pool.free_async(block, a) }.unwrap();
        pool.alloc(12 * MIB, 0).unwrap();
        assert!(sim(&pool).is_ordered(work, None));
    }
}

#[test]
fn a_thousand_dead_streams_leave_nothing_behind() {
    for params in every_kind() {
        let pool = on_sim(params);
        for round in 0..1000 {
            let owned = pool.provider().streams().unwrap().create().unwrap();
            unsafe {
                let (stream, attach) = (owned.stream(), round % 2 == 0);
                attach.then(|| pool.attach(stream, None).unwrap());
                for size in [100, MIB] {
                    let block = pool.alloc_async(size, 0, stream).unwrap();
                    sim(&pool).launch(stream, block, size);
                    pool.free_async(block, stream).unwrap();
                }
                attach.then(|| pool.detach(stream).unwrap());
            }
            (round % 10 == 9).then(|| sim(&pool).finish_all());
        }
        assert!(
            pool.stats().peak_held_bytes < 32 * MIB && sim(&pool).usage().events < 300,
            "{pool:?}: {:?}",
            pool.stats()
        );
    }
}

#[test]
fn the_pool_keeps_an_attached_stream_alive_and_calls_nest() {
    let (pool, owner) = (on_sim(stream_pool()), Arc::new(()) as Keep);
    (0..2).for_each(|_| unsafe { pool.attach(Stream::DEFAULT, Some(owner.clone())) }.unwrap());
    for count in [2, 1] {
        pool.detach(Stream::DEFAULT).unwrap();
        assert_eq!(Arc::strong_count(&owner), count);
    }
    assert!(pool.detach(Stream::DEFAULT).is_err());
}

#[test]
fn a_held_block_is_not_reused_until_its_token_is_gone() {
    for params in every_kind() {
        let pool = on_os(params);
        let block = pool.alloc(4096, 0).unwrap();
        let token = pool.hold(block).unwrap();
        unsafe { pool.free(block) }.unwrap();
        pool.trim(0).unwrap();
        assert_eq!((pool.stats().live_bytes, pool.stats().pending_bytes), (0, 4096));
        drop(token);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    }
}

#[test]
fn the_default_streams_of_two_contexts_are_two_streams() {
    let cases = [(Stream::DEFAULT, false), (Stream::DEFAULT, true), (Stream::PER_THREAD, false)];
    for (params, (stream, attach)) in every_kind().flat_map(|params| cases.map(|case| (params.clone(), case))) {
        let pool = on_sim(params);
        attach.then(|| unsafe { pool.attach(stream, None) }.unwrap());
        for context in [0, 1, 0, 1, 0] {
            Sim::set_context(context);
            let block = unsafe { pool.alloc_async(MIB, 0, stream) }.unwrap();
            sim(&pool).reuse(block, MIB, Some(stream));
            sim(&pool).launch(stream, block, MIB);
            unsafe { pool.free_async(block, stream) }.unwrap();
        }
        assert_eq!(sim(&pool).violations(), [""; 0]);
    }
}

#[test]
fn a_block_that_its_stream_takes_again_still_waits_for_its_first_owner() {
    for params in every_kind() {
        let (pool, stream) = (on_sim(params.reuse_on_stream(true)), sim_stream(1));
        let first = unsafe { pool.alloc_async(MIB, 0, stream) }.unwrap();
        sim(&pool).launch(stream, first, MIB);
        unsafe { pool.free_async(first, stream) }.unwrap();
        assert_eq!(unsafe { pool.alloc_async(MIB, 0, stream) }.unwrap(), first);
        unsafe { pool.free(first) }.unwrap();
        sim(&pool).reuse(pool.alloc(MIB, 0).unwrap(), MIB, None);
        assert_eq!(sim(&pool).violations(), [""; 0]);
    }
}
