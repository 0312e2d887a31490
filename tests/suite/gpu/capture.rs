use super::*;
use crate::support::cuda::{Gpu, gpu};
use crate::support::*;
use umpool::{ErrorKind, Limit, Scope, Stream};

/// Takes a block, writes it, reads it after a delay, and frees it.
fn temporary(gpu: &Gpu, pool: &Arc<dyn Pool>, stream: Stream, size: usize, value: u32, delay_ms: u32) {
    let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
    gpu.fill(stream, block, size, value, 0);
    gpu.check(stream, block, size, value, delay_ms);
    unsafe { pool.free_async(block, stream) }.unwrap();
}

/// The driver lets go of a destroyed graph's objects on a thread of its own.
fn assert_empties(pool: &Arc<dyn Pool>) {
    let is_empty = |_| {
        std::thread::sleep(std::time::Duration::from_millis(5));
        pool.trim(0).map(|()| pool.stats().held_bytes == 0).unwrap()
    };
    assert!((0..2000).any(is_empty), "{pool:?}: {:?}", pool.stats());
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_rightly_after_heavy_allocation_elsewhere() {
    let gpu = gpu();
    for (params, announce) in every_kind().flat_map(|params| [(params.clone(), false), (params, true)]) {
        let (pool, [a, b], mut rng) = (on_gpu(params), [gpu.stream(), gpu.stream()], fastrand::Rng::with_seed(1));
        announce.then(|| unsafe { pool.attach(a, None).and(pool.begin_capture(a, &Scope::new())) }.unwrap());
        gpu.begin_capture(a);
        [4096, 3 * MIB, 20 * MIB].into_iter().for_each(|size| temporary(&gpu, &pool, a, size, 1, 5));
        let graph = gpu.end_capture(a);
        announce.then(|| pool.end_capture(a).unwrap());
        pool.trim(0).unwrap();
        let others: Vec<_> = (0..200)
            .map(|_| any_size(&mut rng, 25) + 4)
            .map(|size| (unsafe { pool.alloc_async(size, 0, b) }.unwrap(), size))
            .collect();
        graph.launch(a);
        others.iter().for_each(|&(block, size)| gpu.fill(b, block, size, 2, 0));
        assert!(!gpu.saw_wrong_data());
        graph.launch(b);
        for (block, size) in others {
            gpu.check(b, block, size, 2, 0);
            unsafe { pool.free_async(block, b) }.unwrap();
        }
        assert!(!gpu.saw_wrong_data());
        drop(graph);
        assert_empties(&pool);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_nearby_pulls_no_other_stream_in() {
    let gpu = gpu();
    for (params, attach) in every_kind().flat_map(|params| [(params.clone(), false), (params, true)]) {
        let (pool, [a, b]) = (on_gpu(params), [gpu.stream(), gpu.stream()]);
        attach.then(|| unsafe { pool.attach(a, None).and(pool.attach(b, None)) }.unwrap());
        let earlier = pool.alloc_zeroed(1, MIB, 0).unwrap();
        temporary(&gpu, &pool, a, 4 * MIB, 1, SLOW_MS);
        attach.then(|| unsafe { pool.begin_capture(a, &Scope::new()) }.unwrap());
        gpu.begin_capture(a);
        gpu.check(a, earlier, MIB, 0, 0);
        unsafe { pool.free_async(earlier, a) }.unwrap();
        [4 * MIB, MIB, MIB].into_iter().for_each(|size| temporary(&gpu, &pool, b, size, 2, 1));
        assert!(!gpu.is_capturing(b));
        let graph = gpu.end_capture(a);
        attach.then(|| pool.end_capture(a).unwrap());
        temporary(&gpu, &pool, a, MIB, 3, 0);
        graph.launch(a);
        assert!(!gpu.saw_wrong_data());
        drop(graph);
        assert_empties(&pool);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_limit_in_a_capture_is_a_clean_error_and_an_aborted_capture_leaves_nothing() {
    let gpu = gpu();
    for pool in every_kind().map(|params| on_gpu(params.limit(Limit::Bytes(32 * MIB)))) {
        let a = gpu.stream();
        unsafe { pool.free(pool.alloc(2 * MIB, 0).unwrap()) }.unwrap();
        gpu.begin_capture(a);
        let block = unsafe { pool.alloc_async(20 * MIB, 0, a) }.unwrap();
        gpu.fill(a, block, 20 * MIB, 1, 0);
        assert_eq!(kind_of(unsafe { pool.alloc_async(20 * MIB, 0, a) }), ErrorKind::OutOfMemory);
        gpu.check(a, block, 20 * MIB, 1, 0);
        unsafe { pool.free_async(block, a) }.unwrap();
        gpu.end_capture(a).launch(a);
        assert!(!gpu.saw_wrong_data());
        assert_empties(&pool);

        gpu.begin_capture(a);
        temporary(&gpu, &pool, a, MIB, 1, 0);
        // A wait is illegal during capture, and spoils it.
        assert!(unsafe { cudarc::driver::result::stream::synchronize(cuda::raw(a)) }.is_err());
        assert!(unsafe { cudarc::driver::result::stream::end_capture(cuda::raw(a)) }.is_err());
        assert_empties(&pool);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn chunks_that_a_block_has_outgrown_go_back_without_spoiling_a_capture() {
    let gpu = gpu();
    for params in [umpool::PoolParams::new(umpool::PoolKind::Jemalloc), stream_pool().pages(false)] {
        let (pool, a) = (on_gpu(params), gpu.stream());
        gpu.begin_capture(a);
        temporary(&gpu, &pool, a, 4096, 1, 0);
        (10..20).for_each(|step| unsafe { pool.free(pool.alloc(step * 10 * MIB, 0).unwrap()) }.unwrap());
        temporary(&gpu, &pool, a, 200 * MIB, 2, 0);
        gpu.end_capture(a).launch(a);
        assert!(!gpu.saw_wrong_data() && pool.stats().peak_held_bytes < 600 * MIB, "{:?}", pool.stats());
    }
}
