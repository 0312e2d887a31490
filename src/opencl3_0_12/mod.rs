//! Pooled SVM for the kernels of opencl3 0.12.
//!
//! A buffer remembers the queues that have used it. Reads on different queues overlap, and a write comes after all
//! earlier uses. A queue gets the memory of a buffer that it used last again at once, and only the host waits for it.
//!
//! ```no_run
//! # use umpool::opencl3_0_12::{SvmBuffer, context};
//! # use std::sync::Arc;
//! # fn run(cl: Arc<opencl3::context::Context>, queue: Arc<opencl3::command_queue::CommandQueue>) -> umpool::Result<()> {
//! let pool = context(&cl)?.device_pool(0)?;
//! let (from, mut to) = (SvmBuffer::from_slice(&pool, &[1u32, 2, 3])?, SvmBuffer::zeroed(&pool, 4)?);
//! to.slice_mut(2..)?.copy_from(&queue, &from.slice(1..)?)?;
//! assert_eq!(to.map()?[..], [0, 0, 2, 3]);
//! # Ok(()) }
//! ```

mod block;
mod buffer;
mod slices;

use crate::{Context, DriverContext, ProviderKind, Result};
pub use buffer::SvmBuffer;
pub use slices::{SvmSlice, SvmSliceMut};
use std::sync::Arc;

/// Ready pools in the caller's context, which they keep alive. Each call makes new pools, so keep the result.
pub fn context(context: &Arc<opencl3::context::Context>) -> Result<Context> {
    driver_context(context).map(Context::from_driver)
}

/// The caller's context, kept alive, for [`Config::with_context`](crate::Config::with_context).
pub fn driver_context(context: &Arc<opencl3::context::Context>) -> Result<DriverContext> {
    // SAFETY: the handle is valid while its owner lives.
    unsafe { DriverContext::from_raw(ProviderKind::OpenCl, context.get(), Some(context.clone())) }
}
