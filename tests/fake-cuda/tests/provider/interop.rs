//! cudarc's own calls, on buffers of several contexts.

use crate::fake::*;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DeviceSlice};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::cudarc_0_19::{DeviceBuffer, context};
use umpool::{Pool, Stream};

struct Side {
    pool: Arc<dyn Pool>,
    stream: Arc<CudaStream>,
}

impl Side {
    fn new(gpu: Arc<CudaContext>, is_default: bool) -> Self {
        let stream = if is_default { gpu.default_stream() } else { gpu.new_stream().unwrap() };
        Self { pool: context(&gpu).unwrap().device_pool(0).unwrap(), stream }
    }

    fn buffer(&self) -> DeviceBuffer<u8> {
        unsafe { DeviceBuffer::uninit(&self.pool, &self.stream, 2 * MIB) }.unwrap()
    }
}

/// Whether all pending work on the buffer comes before its home stream's next.
fn is_settled(buffer: &DeviceBuffer<u8>) -> bool {
    let home = buffer.stream();
    home.context().bind_to_thread().unwrap();
    let block = NonNull::new(buffer.device_ptr(home).0 as _).unwrap();
    is_ordered(block, buffer.len(), Stream::from_raw(home.cu_stream().cast()))
}

#[test]
fn the_source_of_a_copy_to_another_context_is_neither_reused_nor_written_under_it() {
    for (devices, group) in [(1, 1), (2, 1), (2, 2), (16, 16)] {
        on_fake(devices, group, || {
            for is_default in [false, true] {
                let other = match devices {
                    1 => unsafe { CudaContext::from_raw_context(0, 0, second(0) as _) },
                    _ => CudaContext::new(1),
                };
                let [from, to] = [CudaContext::new(0), other].map(|gpu| Side::new(gpu.unwrap(), is_default));
                let (mut source, mut target) = (from.buffer(), to.buffer());
                to.stream.memcpy_dtod(&source, &mut target).unwrap();
                assert!(is_settled(&target));
                from.stream.memset_zeros(&mut source).unwrap();
                assert!(is_settled(&source));
                to.stream.memcpy_dtod(&source, &mut target).unwrap();
                drop(source);
                assert!(is_settled(&from.buffer()) && logged().is_empty());
            }
        });
    }
}

#[test]
fn a_copy_into_another_devices_buffer_gets_access_or_says_why_not() {
    for (group, is_peer) in [(16, true), (1, false)] {
        on_fake(16, group, || {
            let [from, to] = [0, 1].map(|device| Side::new(CudaContext::new(device).unwrap(), false));
            let (source, mut target) = (from.buffer(), to.buffer());
            assert_eq!(from.stream.memcpy_dtod(&source, &mut target).is_ok(), is_peer);
            assert_eq!(logged().concat().contains("device 0 cannot have access to the memory of device 1"), !is_peer);
            assert!(is_settled(&target));
        });
    }
}
