//! The owner-stream contract.

use super::*;
use crate::support::cuda::gpu;
use crate::support::*;
use umpool::{Client, OwnerStreamReuse, Scope};

const SIZE: usize = 8 * MIB;

#[test]
#[ignore = "needs a GPU"]
fn a_reader_that_the_pool_never_sees_keeps_its_data_and_the_test_can_tell() {
    let (gpu, client) = (gpu(), Client::new());
    let pools = every_kind().flat_map(|params| {
        OwnerStreamReuse::ALL.iter().map(move |&reuse| (params.clone().owner_stream_reuse(reuse), true))
    });
    for (params, is_owned) in pools.chain([(stream_pool(), false)]) {
        let (pool, [own, reader, third]) = (on_gpu(params), [(); 3].map(|()| gpu.stream()));
        let alloc = |stream| unsafe {
            if is_owned { pool.alloc_owned(SIZE, 0, stream, client) } else { pool.alloc_async(SIZE, 0, stream) }
        };
        let free =
            |block, stream| unsafe { if is_owned { pool.free_owned(block) } else { pool.free_async(block, stream) } };
        let block = alloc(own).unwrap();
        gpu.fill(own, block, SIZE, 1, 0);
        assert!(!gpu.saw_wrong_data());
        gpu.check(reader, block, SIZE, 1, 3 * SLOW_MS);
        free(block, own).unwrap();
        let next = alloc(third).unwrap();
        gpu.fill(third, next, SIZE, 2, 0);
        free(next, third).unwrap();
        is_owned.then(|| pool.trim(0).map(|()| assert_eq!(pool.stats().held_bytes, 0)).unwrap());
        assert_eq!(gpu.saw_wrong_data(), !is_owned, "{pool:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_pool_of_the_device_spoils_an_announced_capture() {
    let (gpu, client) = (gpu(), Client::new());
    for &reuse in OwnerStreamReuse::ALL {
        let (pool, told) = (on_gpu(stream_pool().owner_stream_reuse(reuse)), on_gpu(stream_pool()));
        let ([captured, a, b], block) = ([(); 3].map(|()| gpu.stream()), told.alloc(MIB, 0).unwrap());
        unsafe { told.begin_capture(captured, &Scope::new()) }.unwrap();
        gpu.begin_capture(captured);
        gpu.fill(captured, block, MIB, 3, 0);
        for (step, stream) in (1..6).zip([a, b].into_iter().cycle()) {
            unsafe { pool.free_owned(pool.alloc_owned(step * SIZE, 0, stream, client).unwrap()) }
                .and(pool.trim(0))
                .unwrap();
        }
        gpu.end_capture(captured).launch(captured);
        gpu.check(captured, block, MIB, 3, 0);
        told.end_capture(captured).and(pool.trim(0)).unwrap();
        assert!(pool.stats().held_bytes == 0 && !gpu.saw_wrong_data());
    }
}
