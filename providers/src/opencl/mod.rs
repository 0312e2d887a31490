//! OpenCL shared virtual memory.

mod context;
mod handles;
mod queues;
mod streams;

use crate::{
    Access, DriverContext, Error, ErrorKind, MemoryKind, Provider, ProviderInfo, ProviderParams, Result, Stream,
    Streams, lock,
};
pub(crate) use context::{create_context, devices};
use handles::{EVENT, Owned, cl};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING, cl_command_queue, cl_event};
use opencl3::{command_queue as queue, device::Device, memory};
use std::ptr::{NonNull, null};
use std::{collections::HashMap, sync::Arc, sync::Mutex};

/// Held around allocations, frees and commands. NVIDIA's driver can crash when threads overlap them, in any contexts.
static TURN: Mutex<()> = Mutex::new(());

pub(crate) struct Svm {
    info: ProviderInfo,
    flags: u64,
    largest_chunk: usize,
    device: usize,
    /// Carries fills, copies and maps, and stands for the default stream.
    queue: Arc<Owned>,
    /// Queues that have been given an id. Holding a reference keeps the driver from reusing their handles.
    known_queues: Mutex<HashMap<usize, (u64, Owned)>>,
    context: DriverContext,
}

impl Svm {
    pub(crate) fn new(params: &ProviderParams) -> Result<Self> {
        let (context, device) = context::open(params)?;
        let (kind, index) = (params.values.memory, params.values.device);
        if !context::svm_kinds(device).contains(&kind) {
            let text = format!("opencl device {index} has no {kind}-grain SVM; `umpool devices` lists what it has");
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        let fine = kind == MemoryKind::Fine;
        let info = ProviderInfo {
            device: Some(index),
            // The size of OpenCL's largest type: every driver accepts it, and some accept no more.
            alignment: 128,
            max_alignment: 128,
            capacity: Some(context::property(device, Device::global_mem_size)? as usize),
            context: context.as_raw() as usize,
            ..ProviderInfo::new("opencl", kind, if fine { Access::Direct } else { Access::Mapped })
        };
        Ok(Self {
            info,
            flags: memory::CL_MEM_READ_WRITE | if fine { memory::CL_MEM_SVM_FINE_GRAIN_BUFFER } else { 0 },
            largest_chunk: context::property(device, Device::max_mem_alloc_size)? as usize,
            device: device as usize,
            queue: Arc::new(queues::create_queue(&context, device)?),
            known_queues: Mutex::default(),
            context,
        })
    }

    /// Queues one command and waits for it.
    fn run(&self, name: &'static str, enqueue: impl FnOnce(cl_command_queue) -> Result<cl_event, i32>) -> Result<()> {
        let _turn = lock(&TURN);
        queues::wait(&Owned::new(name, EVENT, || enqueue(self.queue.raw()))?)
    }
}

// SAFETY: the driver gives distinct, aligned chunks, and its calls may be made from any thread.
unsafe impl Provider for Svm {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.info.check_request(size, align)?;
        if size > self.largest_chunk {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                "the size is above the device's CL_DEVICE_MAX_MEM_ALLOC_SIZE",
            ));
        }
        let _turn = lock(&TURN);
        // The call has no error code. Its arguments are known to be valid, so a failure means that memory ran out.
        // SAFETY: the context is alive.
        let allocate =
            || unsafe { memory::svm_alloc(self.context.as_raw(), self.flags, size, self.info.alignment as u32) };
        let chunk = cl("clSVMAlloc", || allocate().or(Err(opencl3::error_codes::CL_MEM_OBJECT_ALLOCATION_FAILURE)))?;
        NonNull::new(chunk.cast()).ok_or_else(|| Error::null("clSVMAlloc"))
    }

    unsafe fn free(&self, ptr: NonNull<u8>, _size: usize) -> Result<()> {
        let _turn = lock(&TURN);
        // SAFETY: the caller's promise.
        cl("clSVMFree", || unsafe { memory::svm_free(self.context.as_raw(), ptr.as_ptr().cast()) })
    }

    unsafe fn fill(&self, ptr: NonNull<u8>, byte: u8, len: usize) -> Result<()> {
        let _turn = lock(&TURN);
        // SAFETY: the caller vouches for the range.
        unsafe { queues::fill(self.queue.raw(), ptr, byte, len) }?.iter().try_for_each(queues::wait)
    }

    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        let _turn = lock(&TURN);
        // SAFETY: the caller vouches for both sides, and the call blocks.
        unsafe { queues::copy(self.queue.raw(), CL_BLOCKING, to, from, len) }?.iter().try_for_each(queues::wait)
    }

    unsafe fn fill_on(&self, ptr: NonNull<u8>, byte: u8, len: usize, stream: Stream) -> Result<()> {
        let _turn = lock(&TURN);
        // SAFETY: the caller's promise.
        unsafe { queues::fill(queues::resolve(stream, &self.queue), ptr, byte, len) }.map(drop)
    }

    unsafe fn copy_on(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize, stream: Stream) -> Result<()> {
        let _turn = lock(&TURN);
        // SAFETY: the caller's promise.
        unsafe { queues::copy(queues::resolve(stream, &self.queue), CL_NON_BLOCKING, to, from, len) }.map(drop)
    }

    unsafe fn map(&self, ptr: NonNull<u8>, len: usize) -> Result<()> {
        let flags = memory::CL_MAP_READ | memory::CL_MAP_WRITE;
        // SAFETY: the caller vouches for the range; every block has at least one byte.
        self.run("clEnqueueSVMMap", |queue| unsafe {
            queue::enqueue_svm_map(queue, CL_BLOCKING, flags, ptr.as_ptr().cast(), len.max(1), 0, null())
        })
    }

    unsafe fn unmap(&self, ptr: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.run("clEnqueueSVMUnmap", |queue| unsafe {
            queue::enqueue_svm_unmap(queue, ptr.as_ptr().cast(), 0, null())
        })
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}
