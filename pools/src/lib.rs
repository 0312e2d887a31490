//! Pools cut a provider's memory into blocks. They never read or write that memory.
//!
//! This is the middle layer of umpool. Depend on the `umpool` crate, which re-exports it.
//!
//! Plain types, `params` and `sync` are at the bottom, then `source` and `strategy`, then the shell and each kind, and
//! `build` on top of them all.

mod budget;
mod build;
mod checked;
mod contract;
mod disjoint;
mod epochs;
mod fit;
mod ids;
#[doc(hidden)]
pub mod inside;
mod jemalloc;
mod limit;
mod meta;
mod nest;
mod page_map;
mod params;
mod pool;
mod proxy;
mod record;
mod registry;
mod scope;
mod shared_limit;
mod shell;
mod siblings;
mod source;
mod stats;
mod strategy;
mod stream;
mod sync;
mod token;
mod vacant;

pub use budget::Budget;
pub use contract::{Client, Contract, OwnerStreamReuse};
pub use limit::Limit;
pub use nest::nest;
pub use params::{PoolKind, PoolParams};
pub use pool::{Block, OutOfMemoryHandler, Pool};
#[doc(hidden)]
pub use record::{FOREIGN_STACK, Recording};
pub use record::{Label, Recorder};
pub use registry::{PointerProperties, free, lookup, register};
pub use scope::Scope;
pub use shared_limit::SharedLimit;
pub use stats::{BucketStats, Stats};

/// The types behind `dyn Pool`, for bindings that inline a fast path. Not part of the stable interface.
#[doc(hidden)]
#[allow(missing_docs)]
pub mod concrete {
    pub type JemallocPool = crate::shell::Shell<crate::jemalloc::Jemalloc>;
    pub use crate::sync::{NoFork, lock_briefly};
    pub use crate::{checked::checked, jemalloc::Cache, sync::platform::thread, token::Token};
    pub type DisjointPool = crate::shell::Shell<crate::disjoint::Disjoint>;
    pub type StreamPool = crate::shell::Shell<crate::stream::StreamOrdered>;
}
