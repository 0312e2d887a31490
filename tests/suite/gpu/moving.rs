//! Sleep, growth and overflow under real kernels.

use super::*;
use crate::support::cuda::gpu;
use crate::support::*;
use umpool::cudarc_0_19::DeviceBuffer;
use umpool::{Limit, Stream};

#[test]
#[ignore = "needs a CUDA device"]
fn blocks_views_and_graphs_work_after_a_sleep() {
    let (gpu, pool) = (gpu(), on_gpu(stream_pool()));
    let stream = gpu.stream();
    let alloc = |size| (unsafe { pool.alloc_async(size, 0, stream) }.unwrap(), size);
    let mut blocks = Vec::from_iter(comb(&pool, 3, 64 * MIB, stream).into_iter().map(|block| (block, 64 * MIB)));
    blocks.extend([180 * MIB, 4, 5000, 300 * KIB].map(alloc));
    // The graph reads bytes that are free in its scope, as it does where another graph has left its output.
    gpu.begin_capture(stream);
    let temporaries = [1000, 9 * MIB].map(alloc);
    for (block, size) in temporaries {
        gpu.check(stream, block, size, 77, 0);
        unsafe { pool.free_async(block, stream) }.unwrap();
    }
    let graph = gpu.end_capture(stream);
    temporaries.iter().for_each(|&(block, size)| gpu.fill(stream, block, size, 77, 0));
    // The copies are staged, then pinned, and then pass the end of what is pinned.
    for (keeps, more) in [(true, 512), (true, 0), (true, 2 * MIB), (false, 0)] {
        blocks.extend((more > 0).then(|| alloc(more)));
        blocks.iter().zip(1..).for_each(|(&(block, size), value)| gpu.fill(stream, block, size, value, SLOW_MS / 6));
        unsafe { pool.sleep(keeps) }.unwrap();
        assert_eq!((pool.stats().held_bytes, figure(&pool, "stitched_blocks")), (0, 1));
        let intruder = on_gpu(stream_pool());
        unsafe { intruder.provider().fill(intruder.alloc(GIB, 0).unwrap(), 9, GIB) }.unwrap();
        drop(intruder);
        pool.wake().unwrap();
        blocks.iter().zip(1..).for_each(|(&(block, size), value)| gpu.check(stream, block, size, value, 0));
        graph.launch(stream);
        assert_eq!(gpu.saw_wrong_data(), !keeps);
    }
}

#[test]
#[ignore = "needs a CUDA device, and most of its memory"]
fn a_block_grows_past_half_of_the_device_under_pending_work() {
    let gpu = gpu();
    let (stream, free) = (gpu.stream(), cudarc::driver::result::mem_get_info().unwrap().0.min(80 * GIB));
    let (pool, [old, new]) =
        (on_gpu(stream_pool().limit(Limit::Bytes(free))), [5, 7].map(|eighths| free / 8 * eighths / MIB * MIB + 512));
    let [block, neighbour] = [old, 3 * MIB].map(|size| unsafe { pool.alloc_async(size, 0, stream) }.unwrap());
    [(block, old, 1), (neighbour, 3 * MIB, 2)]
        .iter()
        .for_each(|&(block, size, value)| gpu.fill(stream, block, size, value, SLOW_MS));
    let grown = unsafe { pool.realloc_async(block, new, 0, stream) }.unwrap();
    gpu.fill(stream, offset(grown, old), new - old, 3, 0);
    for (block, size, value) in [(grown, old, 1), (offset(grown, old), new - old, 3), (neighbour, 3 * MIB, 2)] {
        gpu.check(stream, block, size, value, 0);
    }
    assert!(!gpu.saw_wrong_data() && grown != block);
}

#[test]
#[ignore = "needs a CUDA device"]
fn device_buffers_keep_their_values_and_gain_zeros() {
    let (gpu, pool) = (gpu(), on_gpu(stream_pool()));
    let stream = gpu.context.new_stream().unwrap();
    let buffers = [DeviceBuffer::<u32>::zeroed(&pool, &stream, 0), DeviceBuffer::reserved(&pool, &stream, GIB)];
    let (mut buffers, mut expected) = (buffers.map(Result::unwrap), vec![]);
    for (len, value) in [3, 5 * MIB + 1, 12 * MIB + 1, 30 * MIB, 100, 0, MIB].into_iter().zip(1..) {
        expected.resize(len, 0);
        for buffer in &mut buffers {
            buffer.resize(len).unwrap();
            assert!(stream.clone_dtoh(buffer).unwrap() == expected);
            stream.memcpy_htod(&vec![value; len], buffer).unwrap();
        }
        expected.fill(value);
    }
}

#[test]
#[ignore = "needs a CUDA device"]
fn kernels_work_on_host_pages_and_after_the_move_back() {
    let (gpu, pool) = (gpu(), on_gpu(stream_pool().limit(Limit::Bytes(256 * MIB)).overflow(GIB)));
    let filler = pool.alloc(200 * MIB, 0).unwrap();
    let blocks = [150 * MIB, 30 * MIB, 400].map(|size| (pool.alloc(size, 0).unwrap(), size));
    let is_right = || {
        blocks.iter().zip(1..).for_each(|(&(block, size), value)| gpu.check(Stream::DEFAULT, block, size, value, 0));
        !gpu.saw_wrong_data()
    };
    blocks.iter().zip(1..).for_each(|(&(block, size), value)| gpu.fill(Stream::DEFAULT, block, size, value, 0));
    assert!(figure(&pool, "overflow_bytes") >= 124 * MIB && is_right());
    unsafe { pool.sleep(true) }.and_then(|()| pool.wake()).unwrap();
    assert!(figure(&pool, "overflow_bytes") >= 124 * MIB && is_right());
    unsafe { pool.free(filler).and_then(|()| pool.move_back()) }.unwrap();
    assert!(figure(&pool, "overflow_bytes") == 0 && is_right());
}
