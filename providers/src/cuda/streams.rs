//! CUDA streams, events and graph capture.

use super::Cuda;
use super::api::{CAPTURE_IMPLICIT, Handle, NOT_READY, created, cu};
use super::context::{Context, Entered};
use crate::{Error, Event, Keep, OwnedStream, Result, Stream, Streams, lock};
use std::{ptr::null_mut, sync::Arc};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_NO_TIMING: u32 = 2;
const USER_OBJECT_NO_SYNC: u32 = 1;
const MAX_SPARE_EVENTS: usize = 256;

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

struct CudaEvent {
    context: Arc<Context>,
    handle: usize,
    /// False for an event on a stream of another context, which cannot be recorded here again.
    reusable: bool,
}

/// Turns "not ready" into `false`.
fn readiness(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.native_code() == Some(NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

impl Event for CudaEvent {
    fn is_done(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: this value owns the event.
        readiness(unsafe { cu!(self.context.api, cuEventQuery(self.handle as Handle)) })
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: this value owns the event.
        unsafe { cu!(self.context.api, cuEventSynchronize(self.handle as Handle)) }
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: this value owns the event, and the caller vouches for the stream.
        unsafe { cu!(self.context.api, cuStreamWaitEvent(stream.as_raw(), self.handle as Handle, 0)) }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let mut spare = lock(&self.context.spare_events);
        if self.reusable && spare.len() < MAX_SPARE_EVENTS {
            spare.push(self.handle);
        } else {
            // SAFETY: this value owns the event. Waits already queued on it are not affected.
            let _ = unsafe { cu!(self.context.api, cuEventDestroy(self.handle as Handle)) };
        }
    }
}

impl Cuda {
    /// The capture's id and graph.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn capture_info(&self, stream: Stream) -> Result<(u64, Handle)> {
        let (mut status, mut id, mut graph, api) = (0, 0, null_mut(), self.context.api);
        // SAFETY: the outputs are writable or null, and the caller vouches for the stream.
        unsafe {
            cu!(api, cuStreamGetCaptureInfo(stream.as_raw(), &mut status, &mut id, &mut graph, null_mut(), null_mut()))
        }?;
        Ok((id, graph))
    }

    /// The default streams' handles mean nothing without a current context; other streams know their own.
    fn enter_for(&self, stream: Stream) -> Result<Option<Entered>> {
        (stream.as_raw() <= Stream::PER_THREAD.as_raw()).then(|| self.context.enter()).transpose()
    }
}

// SAFETY: the driver's events and stream ids have the meaning that the trait asks for.
unsafe impl Streams for Cuda {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        Ok(Arc::new(CudaStream::new(&self.context)?))
    }

    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        let (mut id, _entered) = (0, self.context.enter()?);
        // SAFETY: `id` is writable, and the caller vouches for the stream.
        unsafe { cu!(self.context.api, cuStreamGetId(stream.as_raw(), &mut id)) }?;
        Ok(id)
    }

    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let (api, _entered) = (self.context.api, self.context.enter()?);
        // SAFETY: the outputs are writable, and the caller vouches for the stream and so for its context.
        unsafe {
            let home = created("cuStreamGetCtx", |out| cu!(api, cuStreamGetCtx(stream.as_raw(), out)))?.as_ptr().cast();
            let reusable = home == self.context.handle();
            let _visiting = (!reusable).then(|| Entered::new(api, home)).transpose()?;
            let spare = if reusable { lock(&self.context.spare_events).pop() } else { None };
            let handle = match spare {
                Some(handle) => handle,
                None => created("cuEventCreate", |out| cu!(api, cuEventCreate(out, EVENT_NO_TIMING)))?.addr().get(),
            };
            let event = CudaEvent { context: self.context.clone(), handle, reusable };
            cu!(api, cuEventRecord(handle as Handle, stream.as_raw()))?;
            Ok(Box::new(event))
        }
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller vouches for the stream.
        readiness(unsafe { cu!(self.context.api, cuStreamQuery(stream.as_raw())) })
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        let (mut status, _entered) = (0, self.enter_for(stream)?);
        // SAFETY: `status` is writable, and the caller vouches for the stream.
        unsafe {
            cu!(self.context.api, cuStreamIsCapturing(stream.as_raw(), &mut status)).map_err(|error| {
                match error.native_code() {
                    Some(CAPTURE_IMPLICIT) => {
                        error.context("the legacy stream is unusable while a blocking stream captures")
                    }
                    _ => error,
                }
            })?;
            (status != 0).then(|| Ok(self.capture_info(stream)?.0)).transpose()
        }
    }

    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        unsafe extern "C" fn release(keep: Handle) {
            // SAFETY: the driver passes the box from below, once.
            drop(unsafe { Box::from_raw(keep.cast::<Keep>()) });
        }
        let (api, _entered) = (self.context.api, self.context.enter()?);
        // SAFETY: the caller vouches for the stream. The user object owns the box once it exists, and the graph takes
        // a reference of its own before ours is dropped.
        unsafe {
            let graph = self.capture_info(stream)?.1;
            if graph.is_null() {
                return Err(Error::null("cuStreamGetCaptureInfo").context("the capture has failed"));
            }
            let keep = Box::into_raw(Box::new(keep)).cast();
            let create = |out| cu!(api, cuUserObjectCreate(out, keep, release, 1, USER_OBJECT_NO_SYNC));
            let object = created("cuUserObjectCreate", create).inspect_err(|_| release(keep))?.as_ptr().cast();
            let retained = cu!(api, cuGraphRetainUserObject(graph, object, 1, 0));
            retained.and(cu!(api, cuUserObjectRelease(object, 1)))
        }
    }

    fn synchronize_all(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: a context is current.
        unsafe { cu!(self.context.api, cuCtxSynchronize()) }
    }
}
