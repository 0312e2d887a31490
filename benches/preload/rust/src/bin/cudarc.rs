//! Requests of changing sizes on two streams. Each makes three buffers, runs two kernels, and reads a sum back.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use std::time::Instant;

const KERNELS: &str = r#"
extern "C" __global__ void fill(unsigned *to, unsigned count, unsigned seed) {
  unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) to[at] = (at + seed) * 2654435761u;
}
extern "C" __global__ void fold(const unsigned *from, unsigned *to, unsigned *sum, unsigned count) {
  unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count && (to[at] += from[count - 1 - at]) % 4096 == 0) atomicAdd(sum, at);
}"#;

fn main() -> anyhow::Result<()> {
    let context = CudaContext::new(0)?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(KERNELS)?)?;
    let (fill, fold) = (module.load_function("fill")?, module.load_function("fold")?);
    let (streams, start, mut total) = ([context.new_stream()?, context.new_stream()?], Instant::now(), 0u64);
    for request in 0..4000u32 {
        let (stream, count) = (&streams[request as usize % 2], 1000 + request.wrapping_mul(2654435761) % (1 << 24));
        let zeros = |count: u32| stream.alloc_zeros::<u32>(count as usize);
        let (mut from, mut to, mut sum, shape) =
            (zeros(count)?, zeros(count)?, zeros(1)?, LaunchConfig::for_num_elems(count));
        // SAFETY: the arguments are those that the kernels declare, and the buffers have `count` items.
        unsafe {
            stream.launch_builder(&fill).arg(&mut from).arg(&count).arg(&request).launch(shape)?;
            stream.launch_builder(&fold).arg(&from).arg(&mut to).arg(&mut sum).arg(&count).launch(shape)?;
        }
        drop((from, to));
        let sum = stream.clone_dtoh(&sum)?;
        stream.synchronize()?;
        total += u64::from(sum[0]);
    }
    println!("result {total}\nseconds {}", start.elapsed().as_secs_f64());
    Ok(())
}
