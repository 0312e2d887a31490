//! Slow kernels and data checks on a real device.

mod capture;
mod contexts;
mod interop;
mod memory;
mod moving;
mod order;
mod owners;

use crate::support::provider;
use std::sync::Arc;
use umpool::{Pool, PoolParams, ProviderKind};

/// Long enough that the host always gets ahead of the kernel.
const SLOW_MS: u32 = 60;

fn on_gpu(params: PoolParams) -> Arc<dyn Pool> {
    params.build(provider(ProviderKind::Cuda)).unwrap()
}
