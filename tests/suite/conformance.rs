//! What every pool does on every provider.

use crate::support::*;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{
    Buffer, ErrorKind, Limit, MemoryKind, Pool, PoolKind, PoolParams, Provider, ProviderKind, ProviderParams,
};

fn sizes_and_alignments(pool: &Arc<dyn Pool>) {
    let mut blocks = Vec::new();
    for size in [0, 0, 1, 17, 255, 4097, 40_000, 300_001, 3 * MIB + 1] {
        for align in [0, 1, 64, 1024, 64 * KIB, 2 * MIB] {
            let (block, byte) = (pool.alloc(size, align).unwrap(), blocks.len() as u8);
            assert_eq!(block.addr().get() % align.max(pool.provider().info().alignment), 0);
            let usable = pool.usable_size(block).unwrap();
            assert!(usable >= size.max(1));
            unsafe { pool.provider().fill(block, byte, usable) }.unwrap();
            blocks.push((block, usable, byte));
        }
    }
    assert_eq!(pool.stats().live_bytes, blocks.iter().map(|block| block.1).sum::<usize>());
    assert_eq!((pool.stats().live_blocks, pool.live_blocks().len()), (blocks.len(), blocks.len()));
    for (block, usable, byte) in blocks {
        assert_filled(pool, block, usable, byte);
        for inside in [0, usable / 2, usable - 1] {
            let found = pool.block_at(block.addr().get() + inside).unwrap();
            assert_eq!((found.address, found.size), (block.addr().get(), usable));
        }
        unsafe { pool.free(block) }.unwrap();
        assert_eq!(pool.block_at(block.addr().get()), None);
    }
}

fn bad_requests(pool: &Arc<dyn Pool>) {
    let before = pool.stats();
    for size in [usize::MAX, usize::MAX - 15, usize::MAX - 4096, isize::MAX as usize, 1 << 48] {
        for align in [0, 64, 2 * MIB, 1 << 63] {
            assert_eq!(kind_of(pool.alloc(size, align)), ErrorKind::OutOfMemory);
        }
    }
    assert_eq!(kind_of(pool.alloc(1, 1 << 63)), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(pool.alloc_zeroed(usize::MAX / 2 + 2, 2, 0)), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(pool.alloc(64, 24)), ErrorKind::InvalidArgument);
    assert_eq!(pool.stats(), before);
}

fn bad_frees(pool: &Arc<dyn Pool>) {
    let other = on_os(PoolParams::new(PoolKind::Jemalloc));
    let (foreign, mut on_stack) = (Buffer::<u8>::zeroed(&other, 64).unwrap(), 0u8);
    for size in [64, 5000, 100_000, 3 * MIB] {
        let [below, freed, above] = [(); 3].map(|()| pool.alloc_zeroed(1, size, 0).unwrap());
        unsafe { pool.free(freed) }.unwrap();
        let wild = [1, 4096, usize::MAX].map(|address| NonNull::new(address as *mut u8).unwrap());
        let near = [freed, offset(below, 1), offset(below, size / 2), NonNull::from(&mut on_stack), foreign.as_ptr()];
        for bad in near.into_iter().chain(wild) {
            assert_eq!(kind_of(unsafe { pool.free(bad) }), ErrorKind::InvalidPointer);
            assert_eq!(kind_of(unsafe { pool.free_async(bad, umpool::Stream::DEFAULT) }), ErrorKind::InvalidPointer);
            assert_eq!(kind_of(unsafe { pool.realloc(bad, 1, 0) }), ErrorKind::InvalidPointer);
        }
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().live_blocks, 2);
        for neighbour in [below, above] {
            assert_filled(pool, neighbour, size, 0);
            unsafe { pool.free(neighbour) }.unwrap();
        }
    }
}

fn zeroing_and_realloc(pool: &Arc<dyn Pool>) {
    let dirty = pool.alloc(1000, 0).unwrap();
    unsafe { pool.provider().fill(dirty, 0xff, 1000).and(pool.free(dirty)) }.unwrap();
    let mut block = pool.alloc_zeroed(10, 100, 0).unwrap();
    assert_filled(pool, block, 1000, 0);
    unsafe { pool.provider().fill(block, 9, 1000) }.unwrap();
    for (size, align) in [(1001, 0), (5 * MIB, 0), (70_000, 8192), (500, 0)] {
        block = unsafe { pool.realloc(block, size, align) }.unwrap();
        assert!(pool.usable_size(block).unwrap() >= size && block.addr().get().is_multiple_of(align.max(1)));
        assert_filled(pool, block, size.min(1000), 9);
    }
    assert_eq!(kind_of(unsafe { pool.realloc(block, usize::MAX, 0) }), ErrorKind::OutOfMemory);
    unsafe { pool.free(block) }.unwrap();
}

fn limits(pool: &Arc<dyn Pool>) {
    pool.reset_peaks();
    pool.set_limit(Some(32 * MIB)).unwrap();
    for size in [200 * KIB, MIB, 12 * MIB] {
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(size, 0).ok()).collect();
        assert!(blocks.len() * size >= 20 * MIB, "only {} blocks of {size} fit", blocks.len());
        let error = pool.alloc(size, 0).unwrap_err();
        let state = error.out_of_memory().unwrap();
        assert_eq!(
            (state.requested_bytes, state.limit_bytes, state.live_bytes),
            (size, Some(32 * MIB), pool.stats().live_bytes)
        );
        blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
    }
    assert!(pool.stats().peak_held_bytes <= 32 * MIB);
    pool.set_limit(None).unwrap();
}

/// Random calls, against a map of what is live.
fn shadow_model(pool: &Arc<dyn Pool>, seed: u64, steps: usize) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let owned = pool.provider().streams().map(|streams| streams.create().unwrap());
    let stream = owned.as_ref().map_or(umpool::Stream::DEFAULT, |owned| owned.stream());
    let mut live = BTreeMap::<NonNull<u8>, (usize, u8)>::new();
    let release = |block, (size, byte): (usize, u8), ordered: bool| {
        assert_filled(pool, block, size.min(256), byte);
        assert_filled(pool, offset(block, size - size.min(256)), size.min(256), byte);
        unsafe { if ordered { pool.free_async(block, stream) } else { pool.free(block) } }.unwrap();
    };
    for step in 0..steps {
        if rng.usize(..100) >= live.len() {
            let (size, align) = (any_size(&mut rng, 22), if rng.u8(..8) == 0 { 1 << rng.u32(..18) } else { 0 });
            let block =
                if rng.bool() { pool.alloc(size, align) } else { unsafe { pool.alloc_async(size, align, stream) } }
                    .unwrap();
            let end = offset(block, size.max(1));
            assert!(
                live.range(..end).next_back().is_none_or(|(&start, &(size, _))| offset(start, size.max(1)) <= block)
            );
            unsafe { pool.provider().fill(block, step as u8, size) }.unwrap();
            live.insert(block, (size, step as u8));
        } else if rng.u8(..50) == 0 {
            pool.trim(rng.usize(..8 * MIB)).unwrap();
        } else {
            let block = *live.keys().nth(rng.usize(..live.len())).unwrap();
            release(block, live.remove(&block).unwrap(), rng.bool());
        }
    }
    live.into_iter().for_each(|(block, stamp)| release(block, stamp, false));
}

fn run(provider: Arc<dyn Provider>, params: PoolParams, steps: usize) {
    let pool = params.limit(Limit::None).build(provider).unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
    let threads = |pool: &Arc<dyn Pool>| {
        std::thread::scope(|scope| {
            (1..4).for_each(|seed| drop(scope.spawn(move || shadow_model(pool, seed, steps / 4))))
        })
    };
    let alone = |pool: &Arc<dyn Pool>| shadow_model(pool, 0, steps);
    type Part<'a> = &'a dyn Fn(&Arc<dyn Pool>);
    let parts: [Part<'_>; 7] =
        [&sizes_and_alignments, &bad_requests, &bad_frees, &zeroing_and_realloc, &limits, &alone, &threads];
    for part in parts {
        part(&pool);
        pool.trim(0).unwrap();
        let stats = pool.stats();
        assert_eq!((stats.live_bytes, stats.live_blocks, stats.pending_bytes, stats.held_bytes), (0, 0, 0, 0));
    }
    assert_eq!(umpool::sim::Sim::of(&**pool.provider()).map(|sim| sim.violations()).unwrap_or_default(), [""; 0]);
}

/// One test for each pool on a provider. `$turn` is held while it runs.
macro_rules! on {
    ($(#[$ignore:meta])? $name:ident, $provider:expr, $steps:expr, $turn:expr) => {
        mod $name {
            use super::*;
            on!(@ $(#[$ignore])? jemalloc, PoolParams::new(PoolKind::Jemalloc), $provider, $steps, $turn);
            on!(@ $(#[$ignore])? disjoint, PoolParams::new(PoolKind::Disjoint), $provider, $steps, $turn);
            on!(@ $(#[$ignore])? proxy, PoolParams::new(PoolKind::Proxy), $provider, $steps, $turn);
            on!(@ $(#[$ignore])? stream, stream_pool(), $provider, $steps, $turn);
            on!(@ $(#[$ignore])? stream_by_chunks, stream_pool().pages(false).cross_stream_wait(false), $provider, $steps, $turn);
        }
    };
    (@ $(#[$ignore:meta])? $name:ident, $params:expr, $provider:expr, $steps:expr, $turn:expr) => {
        #[test]
        $(#[$ignore])?
        fn $name() {
            let _turn = $turn;
            run($provider.build().unwrap(), $params, $steps);
        }
    };
}

fn memory(kind: ProviderKind, memory: MemoryKind) -> ProviderParams {
    ProviderParams::new(kind).memory(memory).device(if kind == ProviderKind::OpenCl { opencl_device() } else { 0 })
}

on!(os, ProviderParams::new(ProviderKind::Os), 4000, 0);
on!(shared, ProviderParams::new(ProviderKind::Os).shared(true), 1000, 0);
on!(file, ProviderParams::new(ProviderKind::File).path(env!("CARGO_TARGET_TMPDIR").into()), 300, 0);
on!(fixed, ProviderParams::new(ProviderKind::Fixed).size(GIB), 2000, 0);
on!(
    nested,
    ProviderParams::new(ProviderKind::Fixed).region(umpool::nest(&on_sim(stream_pool()), GIB).unwrap()),
    4000,
    0
);
on!(simulated, ProviderParams::new(ProviderKind::Sim), 20_000, 0);
on!(
    #[ignore = "needs OpenCL"]
    opencl_coarse,
    memory(ProviderKind::OpenCl, MemoryKind::Coarse),
    1000,
    0
);
on!(
    #[ignore = "needs OpenCL with fine-grain SVM"]
    opencl_fine,
    memory(ProviderKind::OpenCl, MemoryKind::Fine),
    1000,
    0
);
#[cfg(feature = "cuda")]
on!(
    #[ignore = "needs a GPU"]
    gpu_device,
    memory(ProviderKind::Cuda, MemoryKind::Device),
    2000,
    cuda::gpu()
);
#[cfg(feature = "cuda")]
on!(
    #[ignore = "needs a GPU"]
    gpu_host,
    memory(ProviderKind::Cuda, MemoryKind::Host),
    600,
    cuda::gpu()
);
#[cfg(feature = "cuda")]
on!(
    #[ignore = "needs a GPU"]
    gpu_managed,
    memory(ProviderKind::Cuda, MemoryKind::Managed),
    600,
    cuda::gpu()
);
