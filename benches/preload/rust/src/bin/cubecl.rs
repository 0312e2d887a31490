//! Chains of CubeCL kernels on arrays of changing sizes. CubeCL has a pool of its own above the driver.

use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::time::Instant;

#[cube(launch)]
fn mix(from: &Array<u32>, to: &mut Array<u32>) {
    if ABSOLUTE_POS < to.len() {
        to[ABSOLUTE_POS] = from[ABSOLUTE_POS * 7 % from.len()] * 31 + ABSOLUTE_POS;
    }
}

fn main() {
    let client = CudaRuntime::client(&CudaDevice::default());
    let step = |(from, from_count): (Handle, usize), count: usize| {
        let (to, blocks) = (client.empty(4 * count), CubeCount::Static(count.div_ceil(256) as u32, 1, 1));
        // SAFETY: each handle has that many items.
        let [input, output] = [(&from, from_count), (&to, count)]
            .map(|(handle, count)| unsafe { ArrayArg::from_raw_parts::<u32>(handle, count, 1) });
        mix::launch::<CudaRuntime>(&client, blocks, CubeDim::new_1d(256), input, output);
        (to, count)
    };
    let request = |number: usize| {
        let seed = (client.create(u32::as_bytes(&[number as u32; 256])), 256);
        let counts = (1..9).map(|stage| 1000 + (number * stage * 2654435761) % (1 << 24));
        let (last, _) = counts.chain([256]).fold(seed, step);
        u32::from_bytes(&client.read_one(last)).iter().map(|&item| u64::from(item)).sum::<u64>()
    };
    request(0);
    let start = Instant::now();
    println!("result {}", (0..1500).map(request).sum::<u64>());
    println!("seconds {}", start.elapsed().as_secs_f64());
}
