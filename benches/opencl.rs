//! An image pipeline on OpenCL, with pooled buffers and with raw SVM. The argument is the device's index.
//!
//! Each frame has a new size. It is drawn, blurred twice, and its edges are found and summed, with a buffer for each stage.

use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::{ExecuteKernel, Kernel};
use opencl3::{command_queue::CommandQueue, context::Context, memory, program::Program};
use std::{sync::Arc, time::Instant};
use umpool::Pool;
use umpool::opencl3_0_12::{SvmBuffer, context};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const FRAMES: usize = 200;
const SOURCE: &str = "
#define STAGE(name) kernel void name(global uint *to, global const uint *from, uint width)
#define I get_global_id(0)
#define AT(offset) from[clamp((long)I + (offset), 0L, (long)get_global_size(0) - 1)]
STAGE(draw) { to[I] = (uint)(I % width * (I / width) + width) * 2654435761u >> 24; }
STAGE(across) { to[I] = (AT(-1) + 2 * AT(0) + AT(1)) / 4; }
STAGE(down) { to[I] = (AT(-(long)width) + 2 * AT(0) + AT(width)) / 4; }
STAGE(edges) { to[I] = abs_diff(AT(1), AT(-1)) + abs_diff(AT(width), AT(-(long)width)); }
STAGE(sum) { if (from[I] > 200) atomic_add(to, from[I]); }";

struct Pipeline {
    context: Arc<Context>,
    queue: Arc<CommandQueue>,
    stages: Vec<Kernel>,
    sum: Kernel,
}

impl Pipeline {
    fn launch(&self, kernel: &Kernel, to: *mut u32, from: *const u32, width: usize) -> Result<()> {
        let (mut launch, count) = (ExecuteKernel::new(kernel), width * 512);
        // SAFETY: the arguments are those that each stage declares, and the buffers have a value for each work item.
        unsafe {
            launch
                .set_arg_svm(to)
                .set_arg_svm(from)
                .set_arg(&(width as u32))
                .set_global_work_size(count)
                .enqueue_nd_range(&self.queue)
        }?;
        Ok(())
    }

    fn pooled(&self, pool: &Arc<dyn Pool>, sum: *mut u32, width: usize) -> Result<()> {
        let mut last: Option<SvmBuffer<u32>> = None;
        for stage in &self.stages {
            // SAFETY: the stage writes every value.
            let mut next = unsafe { SvmBuffer::uninit(pool, &self.queue, width * 512) }?;
            let from = last.as_ref().map_or(Ok(sum.cast_const()), |last| last.on_read(&self.queue))?;
            self.launch(stage, next.on(&self.queue)?, from, width)?;
            last = Some(next);
        }
        last.iter().try_for_each(|last| self.launch(&self.sum, sum, last.on_read(&self.queue)?, width))
    }

    /// `clSVMFree` does not wait, so a frame's buffers are freed together, once its work is done.
    fn raw(&self, sum: *mut u32, width: usize) -> Result<()> {
        let mut buffers = vec![sum];
        for stage in &self.stages {
            // SAFETY: the context is alive.
            let next = unsafe { memory::svm_alloc(self.context.get(), memory::CL_MEM_READ_WRITE, width * 512 * 4, 0) };
            buffers.push(next.map_err(opencl3::error_codes::ClError)?.cast());
            self.launch(stage, buffers[buffers.len() - 1], buffers[buffers.len() - 2], width)?;
        }
        self.launch(&self.sum, sum, buffers[buffers.len() - 1], width)?;
        self.queue.finish()?;
        // SAFETY: these are ours, and their work is done.
        let freed =
            buffers[1..].iter().try_for_each(|buffer| unsafe { memory::svm_free(self.context.get(), buffer.cast()) });
        Ok(freed.map_err(opencl3::error_codes::ClError)?)
    }
}

fn main() -> Result<()> {
    let index = std::env::args().skip(1).find_map(|argument| argument.parse().ok()).unwrap_or(0usize);
    let device = Device::new(*get_all_devices(CL_DEVICE_TYPE_ALL)?.get(index).ok_or("there is no such device")?);
    let cl = Arc::new(Context::from_device(&device)?);
    let program = Program::create_and_build_from_source(&cl, SOURCE, "")?;
    let pipeline = Pipeline {
        stages: ["draw", "across", "down", "edges"]
            .iter()
            .map(|name| Kernel::create(&program, name))
            .collect::<opencl3::Result<_>>()?,
        sum: Kernel::create(&program, "sum")?,
        queue: Arc::new(CommandQueue::create_default(&cl, 0)?),
        context: cl.clone(),
    };
    let (pool, results) = (context(&cl)?.device_pool(0)?, context(&cl)?.device_pool(0)?);
    let widths = || (0..FRAMES).map(|frame| 512 + frame * 389 % 1537);
    let (mut times, mut sums) = ([Vec::new(), Vec::new()], Vec::new());
    for is_pooled in [false, true].repeat(6) {
        let (mut result, began) = (SvmBuffer::from_slice(&results, &[0u32])?, Instant::now());
        let sum = result.on(&pipeline.queue)?;
        widths().try_for_each(
            |width| if is_pooled { pipeline.pooled(&pool, sum, width) } else { pipeline.raw(sum, width) },
        )?;
        sums.push(result.map()?[0]);
        times[usize::from(is_pooled)].push(began.elapsed().as_secs_f64() * 1e3 / FRAMES as f64);
    }
    if sums.iter().any(|&sum| sum != sums[0] || sum == 0) {
        return Err(format!("the results differ: {sums:?}").into());
    }
    let [raw, pooled] = times.map(|mut times| {
        times[1..].sort_by(f64::total_cmp);
        format!("{:.3} ({:.3} to {:.3})", times[3], times[1], times[5])
    });
    let (raw_mib, held_mib) = ((widths().max().unwrap_or(0) * 512 * 16) >> 20, pool.stats().peak_held_bytes >> 20);
    println!("{}: raw {raw} ms a frame in {raw_mib} MiB, pooled {pooled} ms in {held_mib} MiB", device.name()?);
    Ok(())
}
