//! Helpers that several tests share.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod sweep;
pub mod wrapped;

use std::process::{Command, Output};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::sim::Sim;
use umpool::{ErrorKind, Pool, PoolKind, PoolParams, Provider, ProviderKind, ProviderParams, Result, Stream};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub fn provider(kind: ProviderKind) -> Arc<dyn Provider> {
    ProviderParams::new(kind).build().unwrap()
}

pub fn on_sim(params: PoolParams) -> Arc<dyn Pool> {
    params.build(provider(ProviderKind::Sim)).unwrap()
}

pub fn on_os(params: PoolParams) -> Arc<dyn Pool> {
    params.build(provider(ProviderKind::Os)).unwrap()
}

pub fn every_kind() -> impl Iterator<Item = PoolParams> {
    PoolKind::ALL.iter().map(|&kind| PoolParams::new(kind))
}

pub fn stream_pool() -> PoolParams {
    PoolParams::new(PoolKind::Stream)
}

pub fn sim(pool: &Arc<dyn Pool>) -> &Sim {
    Sim::of(&**pool.provider()).unwrap()
}

/// On `sim`, any handle is a stream.
pub fn sim_stream(number: usize) -> Stream {
    Stream::from_raw((0x10_0000 + number * 0x100) as *mut _)
}

pub fn at(address: usize) -> NonNull<u8> {
    NonNull::new(std::ptr::with_exposed_provenance_mut(address)).unwrap()
}

pub fn offset(ptr: NonNull<u8>, bytes: usize) -> NonNull<u8> {
    ptr.map_addr(|address| address.saturating_add(bytes))
}

#[track_caller]
pub fn kind_of<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[track_caller]
pub fn figure(pool: &Arc<dyn Pool>, name: &str) -> usize {
    pool.stats().get(name).unwrap() as usize
}

/// A size below `1 << bits`, with each magnitude as likely as the next.
pub fn any_size(rng: &mut fastrand::Rng, bits: u32) -> usize {
    let magnitude = rng.u32(0..=bits);
    rng.usize(..1 << magnitude)
}

#[track_caller]
pub fn assert_filled(pool: &Arc<dyn Pool>, block: NonNull<u8>, len: usize, byte: u8) {
    if pool.provider().info().access != umpool::Access::None {
        let mut bytes = vec![!byte; len];
        unsafe { pool.provider().read(&mut bytes, block) }.unwrap();
        assert!(bytes == vec![byte; len], "{len} bytes at {block:p} are not all {byte}");
    }
}

/// Leaves `count` holes of `size`, kept apart by live blocks of the same size, which it returns.
pub fn comb(pool: &Arc<dyn Pool>, count: usize, size: usize, stream: Stream) -> Vec<NonNull<u8>> {
    let blocks: Vec<_> = (0..2 * count).map(|_| unsafe { pool.alloc_async(size, 0, stream) }.unwrap()).collect();
    blocks.iter().step_by(2).for_each(|&block| unsafe { pool.free_async(block, stream) }.unwrap());
    blocks.into_iter().skip(1).step_by(2).collect()
}

/// The OpenCL device to test: `UMPOOL_TEST_OPENCL_DEVICE`, or 0.
pub fn opencl_device() -> u32 {
    std::env::var("UMPOOL_TEST_OPENCL_DEVICE").map_or(0, |index| index.parse().unwrap())
}

/// Whether something that another thread or process does comes about. The deadline only ends a failing test.
pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    (0..6000).any(|_| {
        holds() || {
            std::thread::sleep(std::time::Duration::from_millis(10));
            false
        }
    })
}

/// Runs one test again, in a process of its own.
pub fn alone(test: &str) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--include-ignored"]).env("UMPOOL_TEST_CHILD", "1").output().unwrap()
}

#[track_caller]
pub fn assert_passes(output: &Output) {
    assert!(output.status.success() && output.stdout.starts_with(b"\nrunning 1 test"), "{output:?}");
}

/// Whether this is a process of the test's own. If not, the test has now passed in one.
#[track_caller]
pub fn is_alone(test: &str) -> bool {
    let is_child = std::env::var_os("UMPOOL_TEST_CHILD").is_some();
    (!is_child).then(|| assert_passes(&alone(test)));
    is_child
}
