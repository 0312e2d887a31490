//! Graph capture on `sim`, which notes every call that would be illegal during one.

use crate::support::*;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::sim::Graph;
use umpool::{ErrorKind, Limit, Pool, Scope, Stream};

/// Captures `work` on a stream, announcing it if there is a scope.
fn capture(pool: &Arc<dyn Pool>, stream: Stream, scope: Option<&Scope>, work: impl FnOnce()) -> Graph {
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
