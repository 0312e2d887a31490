//! Second and green contexts on the device.

use super::*;
use crate::support::cuda::{Gpu, gpu, private_context};
use crate::support::*;
use cudarc::driver::{result, sys};
use std::ptr::null_mut;
use umpool::{Client, Stream};

const SIZE: usize = 8 * MIB;

/// Runs `work` in a green context of 16 multiprocessors, and then destroys that.
fn in_a_green_context(gpu: &Gpu, work: impl FnOnce()) {
    unsafe {
        let [mut all, mut part] = [std::mem::zeroed::<sys::CUdevResource>(); 2];
        let (mut description, mut green, mut context) = (null_mut(), null_mut(), null_mut());
        sys::cuDeviceGetDevResource(0, &mut all, sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM).result().unwrap();
        sys::cuDevSmResourceSplitByCount(&mut part, &mut 1, &all, null_mut(), 0, 16).result().unwrap();
        sys::cuDevResourceGenerateDesc(&mut description, &mut part, 1).result().unwrap();
        sys::cuGreenCtxCreate(&mut green, description, 0, 1).result().unwrap();
        sys::cuCtxFromGreenCtx(&mut context, green).result().and_then(|()| result::ctx::set_current(context)).unwrap();
        work();
        gpu.context.bind_to_thread().unwrap();
        sys::cuGreenCtxDestroy(green).result().unwrap();
    }
}

/// Frees a block on a default stream of the current context, under a kernel that will still read it.
fn free_under_a_slow_check(gpu: &Gpu, pool: &Arc<dyn Pool>, stream: Stream, client: Option<Client>) {
    unsafe {
        let block = client
            .map_or_else(|| pool.alloc_async(SIZE, 0, stream), |client| pool.alloc_owned(SIZE, 0, stream, client));
        let block = block.unwrap();
        gpu.fill(stream, block, SIZE, 1, 0);
        gpu.check(stream, block, SIZE, 1, SLOW_MS);
        client.map_or_else(|| pool.free_async(block, stream), |_| pool.free_owned(block)).unwrap();
    }
}

/// Writes to whatever the pool gives on the primary context's stream of that handle, and then trims.
fn overwrite_and_trim(gpu: &Gpu, pool: &Arc<dyn Pool>, stream: Stream, client: Option<Client>) {
    gpu.context.bind_to_thread().unwrap();
    unsafe {
        let block = client
            .map_or_else(|| pool.alloc_async(SIZE, 0, stream), |client| pool.alloc_owned(SIZE, 0, stream, client));
        let block = block.unwrap();
        gpu.fill(stream, block, SIZE, 2, 0);
        pool.free_async(block, stream).and_then(|()| pool.trim(0)).unwrap();
    }
    assert_eq!(pool.stats().held_bytes, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn the_default_streams_of_a_second_context_are_its_own_and_the_pool_outlives_it() {
    let (gpu, second) = (gpu(), Gpu::new(private_context()));
    let cases = [(Stream::DEFAULT, false), (Stream::DEFAULT, true), (Stream::PER_THREAD, false)];
    for ((stream, attach), client) in cases.into_iter().flat_map(|case| [(case, None), (case, Some(Client::new()))]) {
        let pool = on_gpu(stream_pool());
        gpu.context.bind_to_thread().unwrap();
        attach.then(|| unsafe { pool.attach(stream, None) }.unwrap());
        second.context.bind_to_thread().unwrap();
        free_under_a_slow_check(&second, &pool, stream, client);
        overwrite_and_trim(&gpu, &pool, stream, client);
        assert!(!second.saw_wrong_data());
    }
    let pool = on_gpu(stream_pool());
    second.context.bind_to_thread().unwrap();
    [None, Some(Client::new())]
        .into_iter()
        .for_each(|client| free_under_a_slow_check(&second, &pool, Stream::DEFAULT, client));
    drop(second);
    overwrite_and_trim(&gpu, &pool, Stream::DEFAULT, None);
}

#[test]
#[ignore = "needs a GPU"]
fn the_default_stream_of_a_green_context_is_its_own_and_the_pool_outlives_it() {
    let gpu = gpu();
    for (pool, client) in
        every_kind().flat_map(|params| [(on_gpu(params.clone()), None), (on_gpu(params), Some(Client::new()))])
    {
        unsafe { pool.attach(Stream::DEFAULT, None) }.unwrap();
        in_a_green_context(&gpu, || {
            let error = unsafe { pool.alloc_async(SIZE, 0, Stream::PER_THREAD) }.unwrap_err();
            assert!(error.to_string().starts_with("the current context has no per-thread stream"), "{error}");
            free_under_a_slow_check(&gpu, &pool, Stream::DEFAULT, client);
            overwrite_and_trim(&gpu, &pool, Stream::DEFAULT, client);
        });
        in_a_green_context(&gpu, || {
            free_under_a_slow_check(&gpu, &pool, Stream::DEFAULT, client);
            result::ctx::synchronize().unwrap();
        });
        overwrite_and_trim(&gpu, &pool, Stream::DEFAULT, client);
        assert!(!gpu.saw_wrong_data());
    }
}
