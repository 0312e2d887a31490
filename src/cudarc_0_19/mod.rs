//! Pooled buffers that cudarc 0.19 takes wherever it takes its own.
//!
//! Each buffer remembers the streams that have used it. A use on another stream waits for them, and so does the reuse
//! of its memory after a drop. Where cudarc records no events (its tracking is off, or the stream is the per-thread one
//! or another context's), such a use blocks the host instead. After a copy to another context, the next write or the drop
//! waits on the device for all work in that context. Such a copy on a default stream blocks the host.
//!
//! ```no_run
//! use umpool::cudarc_0_19::{DeviceBuffer, context};
//!
//! let gpu = cudarc::driver::CudaContext::new(0)?;
//! let (pool, stream) = (context(&gpu)?.device_pool(0)?, gpu.new_stream()?);
//! let mut buffer = DeviceBuffer::<f32>::zeroed(&pool, &stream, 3)?;
//! stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut buffer)?;
//! assert_eq!(stream.clone_dtoh(&buffer)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod device;
mod pinned;
mod uses;
mod views;
mod visits;

use crate::{Context, DriverContext, Error, ErrorKind, ProviderKind, Result, Stream};
use cudarc::driver::{CudaContext, CudaStream, DriverError, sys::CUresult};
pub use device::{DeviceBuffer, KernelArg};
pub use pinned::PinnedBuffer;
use std::sync::Arc;
pub use views::{DeviceView, DeviceViewMut};

/// Ready pools in the caller's context, which they keep alive. Each call makes new pools, so keep the result.
pub fn context(context: &Arc<CudaContext>) -> Result<Context> {
    driver_context(context).map(Context::from_driver)
}

/// The caller's context, kept alive, for [`Config::with_context`](crate::Config::with_context).
pub fn driver_context(context: &Arc<CudaContext>) -> Result<DriverContext> {
    // SAFETY: the handle is valid while its owner lives.
    unsafe { DriverContext::from_raw(ProviderKind::Cuda, context.cu_ctx().cast(), Some(context.clone())) }
}

fn handle(stream: &CudaStream) -> Stream {
    Stream::from_raw(stream.cu_stream().cast())
}

/// The stream's handle, with its context made current if the handle means nothing without that.
fn bound(stream: &CudaStream) -> Result<Stream> {
    if handle(stream).is_legacy() {
        let context = stream.context();
        despite_old_errors(context, || context.bind_to_thread()).map_err(|error| failed("cuCtxSetCurrent", error))?;
    }
    Ok(handle(stream))
}

/// cudarc can keep only a code, so the reason is logged.
fn kept(code: CUresult) -> impl FnOnce(Error) -> DriverError {
    move |error| {
        log::error!("a device buffer cannot be used there: {error}");
        DriverError(code)
    }
}

fn failed(call: &'static str, error: DriverError) -> Error {
    Error::native(ErrorKind::Native, call, error.0 as i32, "CUDA error").context(format_args!("{:?}", error.0))
}

/// cudarc fails the next call with any error that it has kept. This sets that error aside while `work` runs.
fn despite_old_errors(
    context: &CudaContext,
    work: impl FnOnce() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    let (kept, result) = (context.check_err(), work());
    context.record_err(kept);
    result
}
