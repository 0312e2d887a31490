//! Copies between contexts, of which cudarc shows a buffer too little.
//!
//! It shows the source its own stream, and then copies on the target's. The only sign of that is the calling thread's
//! context. If the target's stream is a default one, the copy lands on the default stream of the source's context.

use super::{bound, handle, kept};
use crate::{Error, Provider, Result, Stream};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys::CUresult};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

thread_local! {
    /// The source's context, from when this thread's copy shows itself to the source until it does to the target.
    static SOURCE: Cell<Weak<CudaContext>> = const { Cell::new(Weak::new()) };
}

#[derive(Default)]
pub(super) struct Visits {
    /// Whether another context may have read the buffer since its last write.
    are_pending: AtomicBool,
    /// Where the latest copy into the buffer went astray.
    detour: Option<Arc<CudaStream>>,
}

impl Visits {
    /// Notes a read that claims to be on a stream of the buffer's own context.
    pub(super) fn note_read(&self, home: &Arc<CudaContext>, provider: &dyn Provider) -> Result<(), DriverError> {
        let is_visit = result::ctx::get_current()?.is_some_and(|current| current != home.cu_ctx());
        let Some(streams) = provider.streams().filter(|_| is_visit) else { return Ok(()) };
        self.are_pending.store(true, Relaxed);
        let _ = SOURCE.try_with(|source| source.set(Arc::downgrade(home)));
        // SAFETY: the current context's default stream is alive. Naming it makes clearing cover that context.
        unsafe { streams.identify(Stream::DEFAULT) }.map(drop).map_err(kept(CUresult::CUDA_ERROR_INVALID_CONTEXT))
    }

    /// Orders `home` after all work that other contexts have queued, if one of them may be reading.
    pub(super) fn order_before(&self, home: &CudaStream, provider: &dyn Provider) -> Result<()> {
        let clearing = provider.streams().and_then(|streams| streams.clearing());
        let Some(clearing) = clearing.filter(|_| self.are_pending.load(Relaxed)) else { return Ok(()) };
        match clearing.record()? {
            // SAFETY: the stream is alive, and the record would have failed if it were capturing.
            Some(event) => unsafe { event.order_before(bound(home)?) }?,
            None if clearing.synchronize()? => {}
            None => return Err(Error::unsupported("another context's copy cannot be waited for during a capture")),
        }
        self.are_pending.store(false, Relaxed);
        Ok(())
    }

    /// Notes a write that claims to be on `stream`.
    pub(super) fn note_write(&mut self, stream: &CudaStream) {
        let source = SOURCE.try_with(Cell::take).ok().and_then(|source| source.upgrade());
        self.detour = source.filter(|_| handle(stream).is_legacy()).map(|source| source.default_stream());
    }

    /// The stream on which that write will really be, if it is another.
    pub(super) fn detour(&self) -> Option<&CudaStream> {
        self.detour.as_deref()
    }
}
