//! CUDA events, in the provider's context or another.

use super::api::{Handle, NOT_READY, created, cu};
use super::context::Context;
use super::guards::Entered;
use super::known::Known;
use crate::{Event, Result, Stream, lock};
use std::sync::Arc;

const EVENT_NO_TIMING: u32 = 2;
const MAX_SPARE_EVENTS: usize = 256;

pub(super) struct CudaEvent {
    context: Arc<Context>,
    /// The context that it belongs to, if that is not the provider's. It may be destroyed first.
    foreign: Option<Arc<Known>>,
    handle: usize,
}

/// Turns "not ready" into `false`.
pub(super) fn readiness(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.native_code() == Some(NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

impl CudaEvent {
    /// An event of `home`, which is alive, for work of that context.
    pub(super) fn new(context: &Arc<Context>, home: Arc<Known>) -> Result<Self> {
        let (api, foreign) = (context.api, Some(home).filter(|home| home.handle() != context.handle()));
        let spare = if foreign.is_none() { lock(&context.spare_events).pop() } else { None };
        let handle = match spare {
            Some(handle) => handle,
            None => {
                let _entered = Entered::new(api, foreign.as_ref().map_or(context.handle(), |home| home.handle()))?;
                // SAFETY: `out` is writable.
                created("cuEventCreate", |out| unsafe { cu!(api, cuEventCreate(out, EVENT_NO_TIMING)) })?.addr().get()
            }
        };
        Ok(Self { context: context.clone(), foreign, handle })
    }

    pub(super) fn handle(&self) -> Handle {
        self.handle as Handle
    }

    /// Makes a call on the event. If its context is gone, so is its work, and there is nothing to do.
    fn call(&self, call: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        let entered = self.foreign.as_ref().map_or_else(|| self.context.enter().map(Some), |home| home.enter())?;
        entered.map_or(Ok(()), |_entered| call(self.handle()))
    }
}

impl Event for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        // SAFETY: this value owns the event.
        readiness(self.call(|event| unsafe { cu!(self.context.api, cuEventQuery(event)) }))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: this value owns the event.
        self.call(|event| unsafe { cu!(self.context.api, cuEventSynchronize(event)) })
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        if self.foreign.as_ref().map_or(Ok(true), |home| home.is_alive())? {
            let (stream, _entered) = self.context.enter_for(stream)?;
            // SAFETY: this value owns the event, and the caller vouches for the stream.
            unsafe { cu!(self.context.api, cuStreamWaitEvent(stream, self.handle(), 0)) }?;
        }
        Ok(())
    }

    unsafe fn record_again(&mut self, stream: Stream) -> Result<bool> {
        let (stream, _entered) = self.context.enter_if_default(stream)?;
        // SAFETY: this value owns the event, and the caller vouches for the stream and so for their context.
        unsafe { cu!(self.context.api, cuEventRecord(self.handle(), stream)) }.map(|()| true)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // Nobody can be told of a failure here, so the question gets a second chance.
        let is_alive = |home: &Arc<Known>| home.is_alive().or_else(|_| home.is_alive()).unwrap_or(false);
        let mut spare = lock(&self.context.spare_events);
        if self.foreign.is_none() && spare.len() < MAX_SPARE_EVENTS {
            spare.push(self.handle);
        } else if self.foreign.as_ref().is_none_or(is_alive) {
            // SAFETY: this value owns the event. Waits already queued on it are not affected.
            let _ = unsafe { cu!(self.context.api, cuEventDestroy(self.handle())) };
        }
    }
}
