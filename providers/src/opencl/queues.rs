//! Making a command queue, giving it commands, and waiting for one.

use super::handles::{EVENT, Owned, QUEUE, cl};
use crate::{DriverContext, Result, Stream};
use opencl3::types::{cl_bool, cl_command_queue, cl_device_id};
use opencl3::{command_queue as queue, event};
use std::ptr::{NonNull, null};

pub(super) fn create_queue(context: &DriverContext, device: cl_device_id) -> Result<Owned> {
    // SAFETY: the context is alive and the device is one of its own.
    Owned::new("clCreateCommandQueueWithProperties", QUEUE, || unsafe {
        queue::create_command_queue_with_properties(context.as_raw(), device, null())
    })
}

pub(super) fn resolve(stream: Stream, default_queue: &Owned) -> cl_command_queue {
    if stream == Stream::DEFAULT { default_queue.raw() } else { stream.as_raw() }
}

/// Gives the command's event, unless there is nothing to do.
///
/// # Safety
/// The queue is alive, and the bytes are SVM that it may write.
pub(super) unsafe fn fill(on: cl_command_queue, ptr: NonNull<u8>, byte: u8, len: usize) -> Result<Option<Owned>> {
    // SAFETY: the caller's promise. The driver copies the pattern at once.
    let enqueue =
        || unsafe { queue::enqueue_svm_mem_fill(on, ptr.as_ptr().cast(), (&raw const byte).cast(), 1, len, 0, null()) };
    (len > 0).then(|| Owned::new("clEnqueueSVMMemFill", EVENT, enqueue)).transpose()
}

/// # Safety
/// As for `fill`, for two sides that do not overlap and that last until the copy is done.
pub(super) unsafe fn copy(
    on: cl_command_queue,
    blocks: cl_bool,
    to: NonNull<u8>,
    from: NonNull<u8>,
    len: usize,
) -> Result<Option<Owned>> {
    // SAFETY: the caller's promise.
    let enqueue =
        || unsafe { queue::enqueue_svm_mem_cpy(on, blocks, to.as_ptr().cast(), from.as_ptr().cast(), len, 0, null()) };
    (len > 0).then(|| Owned::new("clEnqueueSVMMemcpy", EVENT, enqueue)).transpose()
}

pub(super) fn wait(event: &Owned) -> Result<()> {
    cl("clWaitForEvents", || event::wait_for_events(&[event.raw()]))
}
