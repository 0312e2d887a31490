use super::*;
use crate::support::cuda::{gpu, private_context, raw};
use crate::support::*;
use cudarc::driver::{result, sys};
use umpool::{Advice, Buffer, Context, DriverContext, Location, MemoryKind, ProviderParams, Stream};

fn cuda(memory: MemoryKind) -> ProviderParams {
    ProviderParams::new(ProviderKind::Cuda).memory(memory)
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_write_to_pooled_blocks_of_each_memory() {
    let gpu = gpu();
    for memory in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Managed] {
        for pool in every_kind().map(|params| params.build(cuda(memory).build().unwrap()).unwrap()) {
            let mut buffers = [1, 100, 100, 20_000, 1_000_000].map(|len| Buffer::<u32>::zeroed(&pool, len).unwrap());
            buffers.iter().zip(1..).for_each(|(buffer, value)| {
                gpu.fill(Stream::DEFAULT, buffer.as_ptr().cast(), 4 * buffer.len(), value, 0)
            });
            assert!(!gpu.saw_wrong_data() && buffers[0].map().is_err());
            buffers
                .iter()
                .zip(1..)
                .for_each(|(buffer, value)| assert_eq!(buffer.to_vec().unwrap(), vec![value; buffer.len()]));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_flags_reach_the_driver() {
    let _turn = gpu();
    let flags_of = |params: ProviderParams| {
        let (pool, mut flags) = (stream_pool().build(params.build().unwrap()).unwrap(), 0);
        unsafe { sys::cuMemHostGetFlags(&mut flags, pool.alloc(64, 0).unwrap().as_ptr().cast()) }.result().unwrap();
        flags
    };
    assert_eq!(flags_of(cuda(MemoryKind::Host)), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
    let flags = flags_of(cuda(MemoryKind::Host).portable(false).write_combined(true));
    assert_eq!(
        flags & (sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_WRITECOMBINED),
        sys::CU_MEMHOSTALLOC_WRITECOMBINED
    );
}

#[test]
#[ignore = "needs a GPU"]
fn managed_memory_takes_prefetch_and_advice() {
    use sys::CUmem_range_attribute::{
        CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY,
    };
    let (gpu, pool) = (gpu(), stream_pool().build(cuda(MemoryKind::Managed).build().unwrap()).unwrap());
    let block = pool.alloc(2 * MIB, 0).unwrap();
    let attribute = |which| {
        let mut value = 77i32;
        gpu.context.synchronize().unwrap();
        unsafe { sys::cuMemRangeGetAttribute((&raw mut value).cast(), 4, which, block.addr().get() as u64, 2 * MIB) }
            .result()
            .unwrap();
        value
    };
    for (location, id) in [(Location::Device(0), 0), (Location::Host, -1)] {
        unsafe { pool.provider().prefetch(block, 2 * MIB, location, Stream::DEFAULT) }.unwrap();
        assert_eq!(attribute(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), id);
    }
    for on in [true, false] {
        unsafe { pool.provider().advise(block, 2 * MIB, Advice::ReadMostly, on) }.unwrap();
        assert_eq!(attribute(CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY), on as i32);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_thread_may_free_and_trim_and_keeps_its_own_context() {
    let _turn = gpu();
    let other = private_context();
    for (params, current) in every_kind().flat_map(|params| [(params.clone(), None), (params, Some(other.clone()))]) {
        let pool = on_gpu(params);
        let buffer = Buffer::<u8>::zeroed(&pool, 5 * MIB).unwrap();
        let elsewhere = move || {
            current.as_ref().inspect(|context| context.bind_to_thread().unwrap());
            drop(buffer);
            pool.trim(0).unwrap();
            assert_eq!(
                (pool.stats().held_bytes, result::ctx::get_current().unwrap()),
                (0, current.map(|context| context.cu_ctx()))
            );
        };
        std::thread::spawn(elsewhere).join().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pools_on_the_callers_context_keep_it_alive() {
    let (_turn, own) = (gpu(), private_context());
    let (handle, weak) = (own.cu_ctx(), Arc::downgrade(&own));
    let context =
        Context::from_driver(unsafe { DriverContext::from_raw(ProviderKind::Cuda, handle.cast(), Some(own)) }.unwrap());
    let pools = [context.device_pool(0), context.managed_pool(0), context.host_pool()].map(Result::unwrap);
    let buffers = pools.map(|pool| Buffer::from_slice(&pool, &[1u8, 2, 3]).unwrap());
    drop(context);
    assert!(
        buffers.iter().all(|buffer| buffer.pool().provider().info().context == handle as usize
            && buffer.to_vec().unwrap() == [1, 2, 3])
    );
    drop(buffers);
    assert_eq!(weak.strong_count(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_pinned_block_is_not_reused_under_a_copy() {
    let gpu = gpu();
    let (stream, target) = (gpu.stream(), Buffer::<u8>::zeroed(&on_gpu(stream_pool()), MIB).unwrap());
    for pool in every_kind().map(|params| params.build(cuda(MemoryKind::Host).build().unwrap()).unwrap()) {
        unsafe {
            pool.attach(stream, None).unwrap();
            let block = pool.alloc_async(MIB, 0, stream).unwrap();
            block.write_bytes(7, MIB);
            gpu.fill(stream, target.as_ptr(), MIB, 0, SLOW_MS);
            sys::cuMemcpyAsync(target.as_ptr().addr().get() as u64, block.addr().get() as u64, MIB, raw(stream))
                .result()
                .unwrap();
            pool.free_async(block, stream).unwrap();
            (0..3).for_each(|_| pool.alloc_async(MIB, 0, stream).unwrap().write_bytes(8, MIB));
        }
        gpu.check(stream, target.as_ptr(), MIB, 0x0707_0707, 0);
        assert!(!gpu.saw_wrong_data());
    }
}
