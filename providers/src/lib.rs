//! Providers take large pieces of one kind of memory from a driver or the OS.
//!
//! This is the lowest layer of umpool. Depend on the `umpool` crate, which re-exports it.
//!
//! Plain types and traits are at the bottom, then `params`, then each backend, and `build` on top of them all.

mod build;
mod bytes;
#[doc(hidden)]
pub mod checker;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
#[doc(hidden)]
pub mod faults;
mod fixed;
#[doc(hidden)]
pub mod fork;
mod gate;
mod import;
#[cfg(feature = "opencl")]
mod opencl;
mod os;
mod pages;
mod params;
mod provider;
#[doc(hidden)]
pub mod ranges;
mod region;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod sharing;
pub mod sim;
mod size;
#[doc(hidden)]
pub mod stack;
mod streams;
#[doc(hidden)]
pub mod sys;

pub use bytes::Bytes;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use cuda::current_cuda_context;
pub use device::{Device, DriverContext, ProviderKind};
pub use error::{Error, ErrorKind, OutOfMemory, Result};
pub use pages::{Page, Pages};
pub use params::{HugePages, NumaBy, NumaPolicy, ProviderParams};
pub use provider::{Access, Advice, Location, MemoryKind, Provider, ProviderInfo};
pub use region::Region;
pub use settings::Value;
pub use size::parse_size;
pub use streams::{Clearing, Event, Keep, OwnedStream, Stream, Streams};
#[doc(hidden)]
pub use {
    build::import,
    import::Import,
    os::numa::{best_nodes, node_sizes},
    provider::{Direction, Transfer},
};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays valid if a holder panics.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
