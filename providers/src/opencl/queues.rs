//! Making a command queue, and waiting for one of its commands.

use super::handles::{Owned, QUEUE, cl};
use crate::{DriverContext, Result};
use opencl3::types::cl_device_id;
use opencl3::{command_queue as queue, event};
use std::ptr::null;

pub(super) fn create_queue(context: &DriverContext, device: cl_device_id) -> Result<Owned> {
    // SAFETY: the context is alive and the device is one of its own.
    Owned::new("clCreateCommandQueueWithProperties", QUEUE, || unsafe {
        queue::create_command_queue_with_properties(context.as_raw(), device, null())
    })
}

pub(super) fn wait(event: &Owned) -> Result<()> {
    cl("clWaitForEvents", || event::wait_for_events(&[event.raw()]))
}
