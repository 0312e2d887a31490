//! An OpenCL kernel on pooled shared virtual memory.

use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::{command_queue::CommandQueue, context::Context, program::Program};
use std::sync::Arc;
use umpool::opencl3_0_12::{SvmBuffer, context};

const SOURCE: &str = "kernel void twice(global float *data) { data[get_global_id(0)] *= 2; }";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = *get_all_devices(CL_DEVICE_TYPE_ALL)?.first().ok_or("there is no OpenCL device")?;
    let cl = Arc::new(Context::from_device(&Device::new(device))?);
    let queue = Arc::new(CommandQueue::create_default(&cl, 0)?);
    let twice = Kernel::create(&Program::create_and_build_from_source(&cl, SOURCE, "")?, "twice")?;

    let mut buffer = SvmBuffer::from_slice(&context(&cl)?.device_pool(0)?, &[1f32, 2.0, 3.0])?;
    // SAFETY: the kernel touches one value for each work item.
    unsafe {
        ExecuteKernel::new(&twice).set_arg_svm(buffer.on(&queue)?).set_global_work_size(3).enqueue_nd_range(&queue)
    }?;
    println!("{:?}", &buffer.map()?[..]);
    Ok(())
}
