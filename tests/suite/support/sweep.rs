//! One round of every kind of call, for tests that fail each driver call in turn.

use std::sync::Arc;
use umpool::{
    Client, ErrorKind, OwnerStreamReuse, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Result, Stream,
};
use umpool_providers::faults::with_fault;

const MIB: usize = 1 << 20;

/// Repeats a call that fails, which must have kept the injected code and changed nothing.
#[track_caller]
pub fn again<T>(code: i32, mut call: impl FnMut() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert!(error.native_code() == Some(code) || error.kind() == ErrorKind::OutOfMemory, "{error}");
        call().unwrap()
    })
}

/// Grows, stitches, waits across streams, holds a block back, trims, and leaves one block for the teardown.
/// Gives the number of live blocks.
pub fn exercise(
    pool: &Arc<dyn Pool>,
    [a, b]: [Stream; 2],
    code: i32,
    launch: impl Fn(Stream, std::ptr::NonNull<u8>),
) -> usize {
    let alloc = |size, stream| again(code, || unsafe { pool.alloc_async(size, 0, stream) });
    let free = |block, stream| {
        launch(stream, block);
        again(code, || unsafe { pool.free_async(block, stream) })
    };
    again(code, || unsafe { pool.attach(a, None) });
    let blocks = [4 * MIB, 4 * MIB, 4 * MIB, 100].map(|size| alloc(size, a));
    [0, 2].into_iter().for_each(|index| free(blocks[index], a));
    let stitched = alloc(9 * MIB, b);
    again(code, || unsafe { pool.record_use(stitched, a) });
    free(stitched, b);
    free(blocks[3], b);
    // On `sim`, enough waits on pending work to part the streams into groups.
    [a, b].into_iter().cycle().take(8).for_each(|stream| free(alloc(16 * MIB, stream), stream));
    // OpenCL has no owner-stream contract. Two streams of a client pass memory on, as far as the pool allows.
    if pool.provider().streams().unwrap().clearing().is_some() {
        let client = Client::new();
        for stream in [a, b, a] {
            let block = again(code, || unsafe { pool.alloc_owned(40 * MIB, 0, stream, client) });
            launch(b, block);
            again(code, || unsafe { pool.record_use(block, a) });
            again(code, || unsafe { pool.free_owned(block) });
        }
    }
    let aligned = again(code, || pool.alloc(1000, 2 * MIB));
    again(code, || unsafe { pool.free(aligned) });
    again(code, || pool.trim(0));
    again(code, || pool.detach(a));
    free(alloc(7 * MIB, b), b);
    pool.stats().live_blocks
}

/// Fails each driver call in turn, from opening the provider to closing it, and counts what was made and released.
pub fn sweep(provider: ProviderParams, params: &PoolParams, code: i32, pairs: &[(&[&str], &str)]) {
    for fail in 0.. {
        let calls = with_fault(fail, code, || {
            let device = again(code, || provider.build());
            let owned = [(); 2].map(|()| again(code, || device.streams().unwrap().create()));
            let pool = params.build(device).unwrap();
            assert_eq!(exercise(&pool, owned.each_ref().map(|owned| owned.stream()), code, |_, _| ()), 1);
        });
        let count = |names: &[&str]| calls.iter().filter(|(name, made)| names.contains(name) && *made).count();
        for (makers, releaser) in pairs {
            // A handle's release is tried once, so the one that was made to fail is lost. Memory is never lost.
            let excused = calls.get(fail).is_some_and(|(name, _)| name == releaser)
                && !releaser.contains("Mem")
                && !releaser.contains("SVM");
            assert_eq!(
                count(makers),
                count(&[releaser]) + excused as usize,
                "{releaser} after failing {:?}",
                calls.get(fail)
            );
        }
        if calls.len() <= fail {
            break;
        }
    }
}

pub fn sweep_cuda() {
    let pairs: [(&[&str], &str); 6] = [
        (&["cuDevicePrimaryCtxRetain"], "cuDevicePrimaryCtxRelease"),
        (&["cuStreamCreate"], "cuStreamDestroy"),
        (&["cuEventCreate"], "cuEventDestroy"),
        (&["cuMemCreate"], "cuMemRelease"),
        (&["cuMemAddressReserve"], "cuMemAddressFree"),
        (&["cuMemAlloc"], "cuMemFree"),
    ];
    let waiting = PoolParams::new(PoolKind::Stream).owner_stream_reuse(OwnerStreamReuse::Wait);
    for params in [waiting, PoolParams::new(PoolKind::Jemalloc)] {
        sweep(ProviderParams::new(ProviderKind::Cuda), &params, 1, &pairs);
    }
}
