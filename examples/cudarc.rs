//! Pinned memory to the device, a kernel on a second stream, and back.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use umpool::cudarc_0_19::{DeviceBuffer, PinnedBuffer, context};

const SOURCE: &str = r#"extern "C" __global__ void twice(float *data) { data[threadIdx.x] *= 2; }"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics without a driver, where this gives an error.
    umpool::Device::list(umpool::ProviderKind::Cuda)?;
    let gpu = CudaContext::new(0)?;
    let (pools, copies, work) = (context(&gpu)?, gpu.new_stream()?, gpu.new_stream()?);
    let twice = gpu.load_module(cudarc::nvrtc::compile_ptx(SOURCE)?)?.load_function("twice")?;

    let mut host = PinnedBuffer::from_slice(&pools.host_pool()?, &gpu, &[1f32, 2.0, 3.0])?;
    let mut device = DeviceBuffer::<f32>::zeroed(&pools.device_pool(0)?, &copies, 3)?;
    copies.memcpy_htod(&host, &mut device)?;
    let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (3, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the kernel touches one value for each thread.
    unsafe { work.launch_builder(&twice).arg(&device.on_mut(&work)).launch(shape) }?;
    copies.memcpy_dtoh(&device, &mut host)?;
    println!("{:?}", host.to_vec()?);
    Ok(())
}
