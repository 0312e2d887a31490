//! Graph capture on `sim`, which notes every call that would be illegal during one.

use crate::support::*;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use umpool::sim::{Graph, Sim};
use umpool::{ErrorKind, Limit, Pool, ProviderKind, Scope, Stream};

/// Captures `work` on a stream, announcing it if there is a scope.
pub fn capture(pool: &Arc<dyn Pool>, stream: Stream, scope: Option<&Scope>, work: impl FnOnce()) -> Graph {
    scope.inspect(|scope| unsafe { pool.begin_capture(stream, scope) }.unwrap());
    sim(pool).begin_capture(&[stream]);
    work();
    let graph = sim(pool).end_capture(stream).unwrap();
    scope.inspect(|_| pool.end_capture(stream).unwrap());
    assert_eq!(sim(pool).violations(), [""; 0]);
    graph
}

fn temporary(pool: &Arc<dyn Pool>, size: usize, stream: Stream) -> NonNull<u8> {
    unsafe { pool.alloc_async(size, 0, stream).inspect(|&block| pool.free_async(block, stream).unwrap()) }.unwrap()
}

#[test]
fn captured_blocks_go_to_nobody_until_the_graph_is_gone() {
    for (params, size) in every_kind().flat_map(|params| [(params.clone(), 100), (params, 3 * MIB)]) {
        let (pool, a, mut used) = (on_sim(params), sim_stream(1), None);
        let graph = capture(&pool, a, None, || used = Some(temporary(&pool, size, a)));
        let physical = sim(&pool).physical(used.unwrap(), size);
        pool.trim(0).unwrap();
        let others: Vec<_> = (0..200).map(|_| unsafe { pool.alloc_async(size, 0, a) }.unwrap()).collect();
        assert!(physical.is_some() && others.iter().all(|&other| sim(&pool).physical(other, size) != physical));
        others.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
        drop(graph);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0, "{pool:?}");
    }
}

#[test]
fn graphs_in_one_scope_share_its_memory_and_live_blocks_outlast_it() {
    let (pool, a, scope) = (on_sim(stream_pool()), sim_stream(1), Scope::new());
    unsafe { pool.attach(a, None) }.unwrap();
    let (mut used, mut outputs) = (Vec::new(), Vec::new());
    let first = capture(&pool, a, Some(&scope), || used.extend([(); 2].map(|()| temporary(&pool, 8 * MIB, a))));
    let second = capture(&pool, a, Some(&scope), || {
        used.push(temporary(&pool, 8 * MIB, a));
        outputs.extend([100, MIB].map(|size| unsafe { pool.alloc_async(size, 0, a) }.unwrap()));
    });
    assert!(used.iter().all(|&block| block == used[0]));
    for holder in [Box::new(first) as Box<dyn Send>, Box::new(scope), Box::new(second)] {
        assert!(figure(&pool, "scope_free_bytes") > 6 * MIB);
        drop(holder);
    }
    assert_eq!(figure(&pool, "scope_free_bytes"), 0);
    outputs.into_iter().for_each(|block| unsafe { pool.free_async(block, a) }.unwrap());
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
}

#[test]
fn a_stream_that_frees_and_then_captures_pulls_no_other_stream_in() {
    for (attach, announce) in [(false, false), (true, false), (true, true)] {
        let (pool, a, b) = (on_sim(stream_pool()), sim_stream(1), sim_stream(2));
        attach.then(|| unsafe { pool.attach(a, None) }.unwrap());
        let block = unsafe { pool.alloc_async(4 * MIB, 0, a) }.unwrap();
        let work = sim(&pool).launch(a, block, 4 * MIB);
        unsafe { pool.free_async(block, a) }.unwrap();
        capture(&pool, a, announce.then(Scope::new).as_ref(), || {
            let next = temporary(&pool, 4 * MIB, b);
            assert!(next != block || sim(&pool).is_ordered(work, Some(b)));
        });
    }
}

#[test]
fn a_block_from_before_the_capture_and_freed_in_it_waits_for_the_graph_and_earlier_work() {
    for (params, attach) in every_kind().flat_map(|params| [(params.clone(), true), (params, false)]) {
        let (pool, a) = (on_sim(params), sim_stream(1));
        attach.then(|| unsafe { pool.attach(a, None) }.unwrap());
        let block = unsafe { pool.alloc_async(MIB, 0, a) }.unwrap();
        sim(&pool).launch(a, block, MIB);
        let graph =
            capture(&pool, a, attach.then(Scope::new).as_ref(), || unsafe { pool.free_async(block, a) }.unwrap());
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().pending_bytes, MIB);
        drop(graph);
        assert_eq!(pool.stats().pending_bytes, MIB);
        pool.trim(0).unwrap();
        assert_eq!((pool.stats().held_bytes, sim(&pool).violations()), (0, vec![]));
    }
}

#[test]
fn a_block_of_an_earlier_capture_is_reused_in_a_later_one_only_when_its_eager_work_is_done() {
    for (size, attach, is_done) in [100, 4 * MIB]
        .into_iter()
        .flat_map(|size| [(size, false, false), (size, true, false), (size, false, true), (size, true, true)])
    {
        let (pool, a, scope, mut output) = (on_sim(stream_pool()), sim_stream(1), Scope::new(), None);
        attach.then(|| unsafe { pool.attach(a, None) }.unwrap());
        let _first = capture(&pool, a, Some(&scope), || output = unsafe { pool.alloc_async(size, 0, a) }.ok());
        sim(&pool).launch(a, output.unwrap(), size);
        is_done.then(|| sim(&pool).finish(a));
        let _second = capture(&pool, a, Some(&scope), || {
            unsafe { pool.free_async(output.unwrap(), a) }.unwrap();
            assert_eq!(pool.stats().pending_bytes > 0, !is_done);
            assert!(size == 100 || (Some(temporary(&pool, size, a)) == output) == is_done);
        });
        sim(&pool).finish(a);
        assert_eq!(pool.stats().pending_bytes, 0);
    }
}

#[test]
fn blocks_that_were_freed_in_a_capture_come_back_when_the_pool_runs_short() {
    for (params, attach) in every_kind().flat_map(|params| [(params.clone(), true), (params, false)]) {
        let (pool, a) = (on_sim(params.limit(Limit::Bytes(32 * MIB))), sim_stream(1));
        attach.then(|| unsafe { pool.attach(a, None) }.unwrap());
        let block = unsafe { pool.alloc_async(20 * MIB, 0, a) }.unwrap();
        let work = sim(&pool).launch(a, block, 20 * MIB);
        drop(capture(&pool, a, attach.then(Scope::new).as_ref(), || unsafe { pool.free_async(block, a) }.unwrap()));
        temporary(&pool, 20 * MIB, a);
        assert!(sim(&pool).is_ordered(work, None));
    }
}

#[test]
fn no_record_lands_in_a_capture_that_starts_just_after_the_pool_has_asked() {
    let [a, b, c] = [1, 2, 3].map(sim_stream);
    // `a` is announced, and `b` is attached and joins it.
    for (params, late, attach) in
        every_kind().flat_map(|params| [(a, false), (a, true), (b, true)].map(|case| (params.clone(), case.0, case.1)))
    {
        for skip in 0.. {
            let (device, countdown) = (provider(ProviderKind::Sim), Arc::new(AtomicI32::new(-1)));
            let (sim, shared, left) = (Sim::of(&*device).unwrap(), device.clone(), countdown.clone());
            let start_late = move |call: &str, stream| {
                if (call, stream) == ("capture", Some(late)) && left.fetch_sub(1, Relaxed) == 0 {
                    Sim::of(&*shared).unwrap().begin_capture(&[a, late]);
                }
            };
            let pool = params.build(wrapped::hooked(device.clone(), start_late)).unwrap();
            unsafe {
                attach.then(|| pool.attach(late, None).unwrap());
                let blocks = [late, late, c].map(|stream| pool.alloc_async(MIB, 0, stream).unwrap());
                attach.then(|| pool.record_use(blocks[2], late).unwrap());
                blocks[..2 + attach as usize].iter().for_each(|&block| _ = sim.launch(late, block, MIB));
                pool.begin_capture(a, &Scope::new()).unwrap();
                countdown.store(skip, Relaxed);
                for (block, stream) in blocks.into_iter().zip([late, late, c]) {
                    pool.free_async(block, stream).unwrap();
                    temporary(&pool, MIB, c);
                    pool.trim(0).unwrap();
                }
            }
            let has_started = countdown.swap(-1, Relaxed) < 0;
            drop(sim.end_capture(a));
            pool.end_capture(a).and(pool.trim(0)).unwrap();
            assert_eq!((sim.violations(), pool.stats().held_bytes), (vec![], 0), "{pool:?}, question {skip}");
            if !has_started {
                break;
            }
        }
    }
}

#[test]
fn the_limit_in_a_capture_is_a_clean_error_and_an_abandoned_capture_leaves_nothing() {
    for params in every_kind() {
        let (pool, a) = (on_sim(params.limit(Limit::Bytes(32 * MIB))), sim_stream(1));
        drop(capture(&pool, a, None, || unsafe {
            let block = pool.alloc_async(20 * MIB, 0, a).unwrap();
            assert_eq!(kind_of(pool.alloc_async(20 * MIB, 0, a)), ErrorKind::OutOfMemory);
            pool.free_async(block, a).unwrap();
        }));
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    }
}
