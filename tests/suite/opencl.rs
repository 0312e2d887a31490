//! Real OpenCL kernels on pooled blocks.

use crate::support::*;
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::{context::Context, event::Event, program::Program};
use std::sync::Arc;
use umpool::{Buffer, DriverContext, MemoryKind, Pool, PoolParams, ProviderKind, ProviderParams, Stream};
use umpool::{Client, Contract, ErrorKind};

pub struct Rig {
    pub context: Arc<Context>,
    pub queue: Arc<CommandQueue>,
    pub add: Kernel,
}

impl Rig {
    pub fn new() -> Self {
        // The provider makes the first calls, since it makes them one thread at a time.
        umpool::Device::list(ProviderKind::OpenCl).unwrap();
        let context =
            Context::from_device(&Device::new(get_all_devices(CL_DEVICE_TYPE_ALL).unwrap()[opencl_device() as usize]))
                .unwrap();
        let source = "kernel void add(global uint *data, uint value) { data[get_global_id(0)] += value; }";
        let add = Kernel::create(&Program::create_and_build_from_source(&context, source, "").unwrap(), "add").unwrap();
        Self { queue: Arc::new(CommandQueue::create_default(&context, 0).unwrap()), context: Arc::new(context), add }
    }

    pub fn pool(&self, params: PoolParams, memory: MemoryKind) -> Arc<dyn Pool> {
        let context =
            unsafe { DriverContext::from_raw(ProviderKind::OpenCl, self.context.get(), Some(self.context.clone())) };
        params
            .build(ProviderParams::new(ProviderKind::OpenCl).memory(memory).context(context.unwrap()).build().unwrap())
            .unwrap()
    }

    pub fn add(&self, data: *mut u32, len: usize, value: u32, after: &[opencl3::types::cl_event]) {
        let mut launch = ExecuteKernel::new(&self.add);
        unsafe {
            launch
                .set_arg_svm(data)
                .set_arg(&value)
                .set_global_work_size(len)
                .set_event_wait_list(after)
                .enqueue_nd_range(&self.queue)
        }
        .unwrap();
    }
}

fn kernels_work_on_pooled_blocks(memory: MemoryKind) {
    let rig = Rig::new();
    for pool in every_kind().map(|params| rig.pool(params, memory)) {
        let mut buffers = [100, 100, 300_000].map(|len| Buffer::<u32>::zeroed(&pool, len).unwrap());
        for (buffer, value) in buffers.iter_mut().zip(1..) {
            assert!(buffer.map().unwrap().iter().all(|&word| word == 0));
            buffer.map().unwrap().fill(40);
            rig.add(buffer.as_ptr().as_ptr(), buffer.len(), value, &[]);
        }
        rig.queue.finish().unwrap();
        for (buffer, value) in buffers.iter_mut().zip(41..) {
            std::mem::forget(buffer.map().unwrap());
            assert_eq!(buffer.to_vec().unwrap(), vec![value; buffer.len()]);
        }
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn kernels_work_on_coarse_blocks() {
    kernels_work_on_pooled_blocks(MemoryKind::Coarse);
    assert_eq!(
        umpool::Config::parse(umpool::Config::preset("opencl").unwrap()).unwrap().open().unwrap().iter().count(),
        2
    );
}

#[test]
#[ignore = "needs OpenCL with fine-grain SVM"]
fn kernels_work_on_fine_blocks() {
    kernels_work_on_pooled_blocks(MemoryKind::Fine);
}

#[test]
#[ignore = "needs OpenCL"]
fn a_block_freed_on_a_queue_waits_for_its_kernel() {
    let rig = Rig::new();
    let stream = Stream::from_raw(rig.queue.get());
    for pool in every_kind().map(|params| rig.pool(params, MemoryKind::Coarse)) {
        let _keeps_the_chunk = pool.alloc(4096, 0).unwrap();
        let gate = Event::new(opencl3::event::create_user_event(rig.context.get()).unwrap());
        let block = unsafe { pool.alloc_async(4096, 0, stream) }.unwrap();
        rig.add(block.as_ptr().cast(), 1024, 1, &[gate.get()]);
        unsafe { pool.free_async(block, stream) }.unwrap();
        let pending = pool.stats().pending_bytes;
        opencl3::event::set_user_event_status(gate.get(), opencl3::event::CL_COMPLETE).unwrap();
        pool.trim(0).unwrap();
        assert_eq!((pending, pool.stats().pending_bytes), (4096, 0));
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn an_out_of_order_queue_has_no_stream_id() {
    let rig = Rig::new();
    let (pool, queue) = (
        rig.pool(stream_pool(), MemoryKind::Coarse),
        CommandQueue::create_default(&rig.context, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE).unwrap(),
    );
    assert!(unsafe { pool.provider().streams().unwrap().identify(Stream::from_raw(queue.get())) }.is_err());
}

#[test]
#[ignore = "needs OpenCL"]
fn opencl_refuses_the_owner_stream_contract() {
    let device = ProviderParams::new(ProviderKind::OpenCl).device(opencl_device()).build().unwrap();
    for params in every_kind() {
        let pool = params.build(device.clone()).unwrap();
        let block = pool.alloc(100, 0).unwrap();
        assert_eq!(
            kind_of(unsafe { pool.alloc_owned(100, 0, Stream::DEFAULT, Client::new()) }),
            ErrorKind::Unsupported
        );
        assert_eq!(kind_of(unsafe { pool.free_owned(block) }), ErrorKind::Unsupported);
        assert_eq!(kind_of(params.contract(Contract::OwnerStream).build(device.clone())), ErrorKind::Unsupported);
        unsafe { pool.free(block) }.unwrap();
    }
}
