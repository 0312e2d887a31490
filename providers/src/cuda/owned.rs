//! A CUDA stream that the provider has made.

use super::api::{STREAM_NON_BLOCKING, created, cu};
use super::context::Context;
use crate::{OwnedStream, Result, Stream};
use std::sync::Arc;

pub(super) struct CudaStream(Arc<Context>, Stream);

impl CudaStream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: `out` is writable.
        let handle =
            created("cuStreamCreate", |out| unsafe { cu!(context.api, cuStreamCreate(out, STREAM_NON_BLOCKING)) })?;
        Ok(Self(context.clone(), Stream::from_raw(handle.as_ptr().cast())))
    }
}

impl OwnedStream for CudaStream {
    fn stream(&self) -> Stream {
        self.1
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream and holds its context alive.
        let _ = unsafe { cu!(self.0.api, cuStreamDestroy(self.1.as_raw())) };
    }
}
