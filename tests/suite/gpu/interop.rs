//! The buffers of `umpool::cudarc_0_19`, in cudarc's own calls.

use crate::support::cuda::{Gpu, gpu, private_context};
use crate::support::*;
use cudarc::cublas::{CudaBlas, Gemv, GemvConfig, sys::cublasOperation_t};
use cudarc::driver::{CudaStream, LaunchConfig, PushKernelArg};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::cudarc_0_19::{DeviceBuffer, PinnedBuffer, context};
use umpool::{ErrorKind, Pool, Stream};

const LEN: usize = MIB;

/// A device pool, a pinned pool and two streams.
type Rig = (Arc<dyn Pool>, Arc<dyn Pool>, [Arc<CudaStream>; 2]);

fn rig(gpu: &Gpu) -> Rig {
    let pools = context(&gpu.context).unwrap();
    (pools.device_pool(0).unwrap(), pools.host_pool().unwrap(), [(); 2].map(|()| gpu.context.new_stream().unwrap()))
}

fn stall(gpu: &Gpu, stream: &CudaStream) {
    gpu.fill(Stream::from_raw(stream.cu_stream().cast()), NonNull::dangling(), 0, 0, 100);
}

#[test]
#[ignore = "needs a GPU"]
fn copies_kernels_and_cublas_take_a_device_buffer() {
    let gpu = gpu();
    let (pool, pinned, [home, other]) = rig(&gpu);
    let source = r#"extern "C" __global__ void twice(float *to, const float *from) { to[threadIdx.x] = 2 * from[threadIdx.x]; }"#;
    let module = gpu.context.load_module(cudarc::nvrtc::compile_ptx(source).unwrap()).unwrap();
    let twice = module.load_function("twice").unwrap();

    stall(&gpu, &home);
    let input = DeviceBuffer::from_slice(&pool, &home, &[1f32, 2.0, 3.0, 4.0]).unwrap();
    let [mut matrix, mut output] = [4, 2].map(|len| DeviceBuffer::<f32>::zeroed(&pool, &home, len).unwrap());
    let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (4, 1, 1), shared_mem_bytes: 0 };
    stall(&gpu, &other);
    unsafe { other.launch_builder(&twice).arg(&matrix.on_mut(&other)).arg(&input.on(&other)).launch(shape) }.unwrap();
    let trans = cublasOperation_t::CUBLAS_OP_N;
    let shape = GemvConfig { trans, m: 2, n: 2, alpha: 1f32, lda: 2, incx: 1, beta: 0.0, incy: 1 };
    unsafe { CudaBlas::new(home.clone()).unwrap().gemv(shape, &matrix, &input, &mut output) }.unwrap();

    let mut theirs = home.alloc_zeros::<f32>(2).unwrap();
    home.memcpy_dtod(&output, &mut theirs).unwrap();
    assert_eq!(home.clone_dtoh(&theirs).unwrap(), [14.0, 20.0]);
    assert_eq!(kind_of(DeviceBuffer::<u8>::zeroed(&pinned, &home, 1)), ErrorKind::InvalidArgument);
    assert_eq!(kind_of(DeviceBuffer::<u64>::zeroed(&pool, &home, usize::MAX / 4)), ErrorKind::OutOfMemory);
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_buffer_dropped_under_a_second_stream_is_not_overwritten() {
    let gpu = gpu();
    let (pool, _, [home, other]) = rig(&gpu);
    let mut copy = DeviceBuffer::<u32>::zeroed(&pool, &other, LEN).unwrap();
    let early = DeviceBuffer::from_slice(&pool, &home, &vec![7u32; LEN]).unwrap();
    stall(&gpu, &other);
    other.memcpy_dtod(&early, &mut copy).unwrap();
    drop(early);
    let _later = [(); 3].map(|()| DeviceBuffer::<u32>::zeroed(&pool, &home, LEN).unwrap());
    assert!(other.clone_dtoh(&copy).unwrap() == vec![7; LEN]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_between_contexts_is_ordered_with_both_buffers() {
    let (gpu, other) = (gpu(), Gpu::new(private_context()));
    for (is_default, drops) in [(false, false), (false, true), (true, false), (true, true)] {
        let [(from_pool, from), (to_pool, to)] = [&*gpu, &other].map(|Gpu { context: side, .. }| {
            let stream = if is_default { side.default_stream() } else { side.new_stream().unwrap() };
            (context(side).unwrap().device_pool(0).unwrap(), stream)
        });
        let mut source = DeviceBuffer::from_slice(&from_pool, &from, &vec![7u32; LEN]).unwrap();
        let mut target = DeviceBuffer::<u32>::zeroed(&to_pool, &to, LEN).unwrap();
        stall(&other, &to);
        to.memset_zeros(&mut target).unwrap();
        to.memcpy_dtod(&source, &mut target).unwrap();
        if drops {
            drop(source);
            drop(DeviceBuffer::<u32>::zeroed(&from_pool, &from, LEN).unwrap());
        } else {
            from.memset_zeros(&mut source).unwrap();
        }
        assert!(to.clone_dtoh(&target).unwrap() == vec![7; LEN], "{is_default} {drops}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pinned_buffer_waits_for_its_copies() {
    let gpu = gpu();
    let (pool, pinned, [stream, _]) = rig(&gpu);
    let mut device = DeviceBuffer::<u32>::zeroed(&pool, &stream, LEN).unwrap();
    let filled = |value: u32| PinnedBuffer::from_slice(&pinned, &gpu.context, &vec![value; LEN]).unwrap();
    for (value, drops) in [(1, true), (2, false)] {
        let (mut source, mut result) = (filled(value), filled(0));
        stall(&gpu, &stream);
        stream.memcpy_htod(&source, &mut device).unwrap();
        if drops {
            drop(source);
            drop(filled(9));
        } else {
            source.write(0, &[9]).unwrap();
        }
        stall(&gpu, &stream);
        stream.memcpy_dtoh(&device, &mut result).unwrap();
        assert!(result.to_vec().unwrap() == vec![value; LEN]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_buffer_has_parts_and_changes_its_size() {
    let gpu = gpu();
    let (own, (_, _, [home, other])) = (umpool::cudarc_0_19::driver_context(&gpu.context).unwrap(), rig(&gpu));
    let config = umpool::Config::parse("providers.gpu.kind = 'cuda'\n[pools.main]").unwrap();
    let pool = config.with_context(&own).unwrap().open_pool("main").unwrap();
    let source = r#"extern "C" __global__ void add(unsigned *to, const unsigned *from) { *to += *from; }"#;
    let add =
        gpu.context.load_module(cudarc::nvrtc::compile_ptx(source).unwrap()).unwrap().load_function("add").unwrap();
    let from = DeviceBuffer::from_slice(&pool, &home, &[1u32, 2, 3, 4]).unwrap();
    let mut to = DeviceBuffer::<u32>::zeroed(&pool, &home, 3).unwrap();
    stall(&gpu, &other);
    other.memcpy_dtod(&from.slice(2..).unwrap(), &mut to.slice_mut(1..).unwrap()).unwrap();
    let (mut last, second) = (to.slice_mut(2..).unwrap(), from.slice(1..=1).unwrap());
    unsafe {
        other
            .launch_builder(&add)
            .arg(&last.on_mut(&other))
            .arg(&second.on(&other))
            .launch(LaunchConfig { block_dim: (1, 1, 1), ..LaunchConfig::for_num_elems(1) })
    }
    .unwrap();
    for (len, values) in [(5, &[0, 3, 6, 0, 0][..]), (2, &[0, 3]), (0, &[]), (2, &[0, 0])] {
        to.resize(len).unwrap();
        assert_eq!(home.clone_dtoh(&to).unwrap(), values);
    }
    assert_eq!(kind_of(to.resize(usize::MAX / 8)), ErrorKind::OutOfMemory);
    assert_eq!(kind_of(from.slice(1..).unwrap().slice(..4)), ErrorKind::InvalidArgument);
    assert_eq!(home.clone_dtoh(&from.slice(1..).unwrap().slice(1..2).unwrap()).unwrap(), [3]);
}
