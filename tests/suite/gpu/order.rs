use super::*;
use crate::support::cuda::{Gpu, gpu};
use crate::support::wrapped::without_waits;
use crate::support::*;
use umpool::{PoolParams, Stream};

const SIZE: usize = 8 * MIB;

/// Frees a block under a kernel that will still read it.
fn free_under_a_slow_check(gpu: &Gpu, pool: &Arc<dyn Pool>, stream: Stream, size: usize) -> usize {
    let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
    gpu.fill(stream, block, size, 1, 0);
    gpu.check(stream, block, size, 1, SLOW_MS);
    gpu.fill(stream, block, size, 1, 0);
    unsafe { pool.free_async(block, stream) }.unwrap();
    block.addr().get()
}

/// Takes a block, writes it at once, and reads it once the slow kernels are over.
fn take_and_overwrite(gpu: &Gpu, pool: &Arc<dyn Pool>, stream: Stream, size: usize) -> usize {
    let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
    gpu.fill(stream, block, size, 2, 0);
    gpu.check(stream, block, size, 2, 2 * SLOW_MS);
    unsafe { pool.free_async(block, stream) }.unwrap();
    block.addr().get()
}

/// A pool whose waits work, and one whose waits are removed, with whether data should go wrong.
fn with_and_without_waits(params: PoolParams) -> [(Arc<dyn Pool>, bool); 2] {
    let careless = params.build(without_waits(provider(ProviderKind::Cuda))).unwrap();
    [(on_gpu(params), false), (careless, true)]
}

#[test]
#[ignore = "needs a GPU"]
fn another_stream_waits_for_a_freed_block_and_the_test_can_tell() {
    let gpu = gpu();
    for attach in [false, true] {
        for (pool, goes_wrong) in with_and_without_waits(stream_pool()) {
            let [a, b] = [(); 2].map(|()| gpu.stream());
            attach.then(|| unsafe { pool.attach(a, None).and(pool.attach(b, None)) }.unwrap());
            assert_eq!(free_under_a_slow_check(&gpu, &pool, a, SIZE), take_and_overwrite(&gpu, &pool, b, SIZE));
            assert_eq!(gpu.saw_wrong_data(), goes_wrong);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn only_streams_with_work_are_parted_into_groups_and_their_data_survives() {
    let gpu = gpu();
    for (attach, has_work) in [(false, false), (false, true), (true, false), (true, true)] {
        let (pool, streams) = (on_gpu(stream_pool()), [(); 4].map(|()| gpu.stream()));
        if attach {
            streams.iter().for_each(|&stream| unsafe { pool.attach(stream, None) }.unwrap());
        }
        for (batch, &stream) in (0..40).zip(streams.iter().cycle()) {
            let size = SIZE * (1 + batch as usize % 3);
            let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
            if has_work {
                gpu.fill(stream, block, size, batch, 0);
                gpu.check(stream, block, size, batch, 20);
            }
            unsafe { pool.free_async(block, stream) }.unwrap();
            // An event that is still new says nothing about the work before it.
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert_eq!((gpu.saw_wrong_data(), figure(&pool, "stream_groups")), (false, 1 + has_work as usize));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_reused_handle_is_another_stream() {
    let gpu = gpu();
    for (params, size) in every_kind().flat_map(|params| [(params.clone(), 4096), (params, SIZE)]) {
        let (pool, a) = (on_gpu(params), gpu.stream());
        free_under_a_slow_check(&gpu, &pool, a, size);
        gpu.destroy(a);
        take_and_overwrite(&gpu, &pool, gpu.stream(), size);
        assert!(!gpu.saw_wrong_data());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_per_thread_stream_is_another_on_each_thread() {
    let gpu = &*gpu();
    for pool in every_kind().map(on_gpu) {
        unsafe { pool.attach(Stream::PER_THREAD, None) }.unwrap();
        free_under_a_slow_check(gpu, &pool, Stream::PER_THREAD, SIZE);
        let second =
            || (gpu.context.bind_to_thread().unwrap(), take_and_overwrite(gpu, &pool, Stream::PER_THREAD, SIZE));
        std::thread::scope(|scope| drop(scope.spawn(second)));
        assert!(!gpu.saw_wrong_data());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_use_on_a_second_stream_delays_reuse() {
    let gpu = gpu();
    for pool in every_kind().map(on_gpu) {
        let [a, b] = [(); 2].map(|()| gpu.stream());
        let block = pool.alloc_zeroed(1, SIZE, 0).unwrap();
        gpu.check(b, block, SIZE, 0, SLOW_MS);
        unsafe { pool.record_use(block, b).and(pool.free_async(block, a)) }.unwrap();
        take_and_overwrite(&gpu, &pool, a, SIZE);
        assert!(!gpu.saw_wrong_data());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn trim_waits_before_it_unmaps_and_dead_streams_leave_nothing() {
    let (gpu, pool) = (gpu(), on_gpu(stream_pool()));
    for _ in 0..1000 {
        let stream = gpu.stream();
        for size in [100, MIB] {
            let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
            gpu.fill(stream, block, size, 1, 0);
            unsafe { pool.free_async(block, stream) }.unwrap();
        }
        gpu.destroy(stream);
    }
    assert!(pool.stats().held_bytes <= 16 * MIB, "{:?}", pool.stats());
    free_under_a_slow_check(&gpu, &pool, gpu.stream(), SIZE);
    pool.trim(0).unwrap();
    assert!(pool.stats().held_bytes == 0 && !gpu.saw_wrong_data());
}

/// Uses the same pages in turn as four blocks on one stream and as one stitched block on another.
fn alternate_aliases(gpu: &Gpu, pool: &Arc<dyn Pool>, [a, b]: [Stream; 2], delay_ms: u32) {
    unsafe { pool.attach(a, None).and(pool.attach(b, None)) }.unwrap();
    comb(pool, 4, SIZE, a);
    let held = pool.stats().held_bytes;
    for round in 0..10 {
        for (stream, count, size) in [(a, 4, SIZE), (b, 1, 4 * SIZE)] {
            let blocks: Vec<_> = (0..count).map(|_| unsafe { pool.alloc_async(size, 0, stream) }.unwrap()).collect();
            blocks.iter().for_each(|&block| gpu.fill(stream, block, size, round * 10 + count, 0));
            blocks.iter().for_each(|&block| gpu.check(stream, block, size, round * 10 + count, delay_ms));
            blocks.iter().for_each(|&block| unsafe { pool.free_async(block, stream) }.unwrap());
        }
    }
    assert_eq!((pool.stats().held_bytes, figure(pool, "stitched_blocks")), (held, 10));
}

#[test]
#[ignore = "needs a GPU"]
fn aliases_stay_apart_across_streams_and_the_test_can_tell() {
    let gpu = gpu();
    // Streams in groups would stop passing the same pages to each other.
    for (pool, goes_wrong) in with_and_without_waits(stream_pool().overlap_streams(false)) {
        alternate_aliases(&gpu, &pool, [gpu.stream(), gpu.stream()], 2);
        assert_eq!(gpu.saw_wrong_data(), goes_wrong);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn aliases_stay_apart_under_programmatic_dependent_launch() {
    let mut gpu = gpu();
    gpu.overlaps_launches = true;
    for delay_ms in [0, 0, 0, 1] {
        let pool = on_gpu(stream_pool());
        alternate_aliases(&gpu, &pool, [gpu.stream(); 2], delay_ms);
        assert!(!gpu.saw_wrong_data());
    }
}
