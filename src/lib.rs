//! Memory pools for CUDA, OpenCL and host memory.
//!
//! A [`Provider`] takes large pieces of memory from a driver or the OS, and a [`Pool`] hands them out in blocks. Get a
//! pool from a [`Config`], from a [`Platform`] or [`Context`], or from [`ProviderParams`] and [`PoolParams`].
//! A [`Buffer`] owns a block safely.
//!
//! ```
//! use umpool::{Buffer, Config};
//!
//! let pools = Config::parse("providers.ram.kind = 'os'\npools.main.limit = '1GiB'")?.open()?;
//! let pool = pools.get("main")?;
//! let mut buffer = Buffer::<f32>::zeroed(pool, 1024)?;
//! buffer.write(0, &[1.0, 2.0])?;
//! assert_eq!(buffer.to_vec()?[..3], [1.0, 2.0, 0.0]);
//! assert_eq!(pool.stats().live_bytes, 4096);
//! # Ok::<(), umpool::Error>(())
//! ```

mod allocator;
mod buffer;
mod config;
#[cfg(feature = "cuda")]
pub mod cudarc_0_19;
mod global;
mod ipc;
#[cfg(feature = "opencl")]
pub mod opencl3_0_12;
mod platform;
mod pool_set;
#[cfg(any(feature = "cuda", feature = "opencl"))]
mod span;

pub use allocator::PoolAllocator;
pub use buffer::{Buffer, Mapped};
pub use config::{Config, Settings, register_pool_kind, register_provider_kind};
pub use global::GlobalPool;
pub use ipc::{IpcBlock, IpcHandle};
pub use platform::{Context, Platform};
pub use pool_set::PoolSet;
pub use umpool_pools::{
    Block, BucketStats, Budget, Limit, OutOfMemoryHandler, Pool, PoolKind, PoolParams, Scope, SharedLimit,
};
pub use umpool_pools::{
    Client, Contract, Label, OwnerStreamReuse, PointerProperties, Recorder, Stats, free, lookup, nest, register,
};
pub use umpool_providers::{Access, Advice, Bytes, Device, DriverContext, Error, ErrorKind, Event, HugePages, Keep};
pub use umpool_providers::{
    Clearing, Location, MemoryKind, NumaBy, NumaPolicy, OutOfMemory, OwnedStream, Page, Pages, Provider,
};
pub use umpool_providers::{
    ProviderInfo, ProviderKind, ProviderParams, Region, Result, Stream, Streams, Value, parse_size, sim,
};
#[cfg(feature = "trace")]
pub use umpool_trace as trace;

#[doc(hidden)]
pub use {
    config::Recipe,
    global::heap,
    umpool_pools::{FOREIGN_STACK, Recording, concrete, inside},
};
