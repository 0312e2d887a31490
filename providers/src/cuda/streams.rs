//! CUDA streams and graph capture.

use super::Cuda;
use super::api::{CAPTURE_IMPLICIT, Handle, INVALID_HANDLE, STREAM_NON_BLOCKING, created, cu};
use super::context::Context;
use super::events::{CudaEvent, readiness};
use super::known::{Known, id_of};
use crate::{Clearing, Error, Event, Keep, OwnedStream, Result, Stream, Streams};
use std::{ptr::null_mut, sync::Arc};

const USER_OBJECT_NO_SYNC: u32 = 1;
/// Sets a legacy stream's id, which is its context's, apart from those that the driver counts up.
const LEGACY_ID: u64 = 1 << 63;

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

impl Cuda {
    /// The capture's id and graph.
    ///
    /// # Safety
    /// The stream is alive, and its handle has its meaning in the current context.
    unsafe fn capture_info(&self, stream: Handle) -> Result<(u64, Handle)> {
        let (mut status, mut id, mut graph, api) = (0, 0, null_mut(), self.context.api);
        // SAFETY: the outputs are writable or null, and the caller vouches for the stream.
        unsafe { cu!(api, cuStreamGetCaptureInfo(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut())) }?;
        Ok((id, graph))
    }

    /// The stream's context, which from now on counts as one that can reach the memory.
    ///
    /// # Safety
    /// The stream is alive.
    pub(super) unsafe fn meet(&self, stream: Stream) -> Result<Arc<Known>> {
        let api = self.context.api;
        // SAFETY: `out` is writable, and the caller vouches for the stream and so for its context.
        unsafe {
            let ask = || created("cuStreamGetCtx", |out| cu!(api, cuStreamGetCtx(stream.as_raw(), out)));
            let home = self.context.of_default(stream)?.map_or_else(|| ask().map(|home| home.as_ptr().cast()), Ok)?;
            if home == self.context.handle() {
                return Ok(self.context.known.clone());
            }
            Known::of(api, home).inspect(|known| self.peers.note_user(known.device))
        }
    }
}

// SAFETY: the driver's events and stream ids have the meaning that the trait asks for.
unsafe impl Streams for Cuda {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        Ok(Arc::new(CudaStream::new(&self.context)?))
    }

    fn resolve(&self, _legacy: Stream) -> Result<Stream> {
        self.context.current().map(|context| Stream::legacy_of(context as usize))
    }

    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        let (api, mut id, (handle, _entered)) = (self.context.api, 0, self.context.enter_for(stream)?);
        // SAFETY: `id` is writable, and the caller vouches for the stream.
        unsafe {
            self.meet(stream)?;
            // Asking for the legacy stream's own id would spoil a capture on a blocking stream.
            if Stream::from_raw(handle).is_legacy() {
                return id_of(api, self.context.current()?).map(|id| id | LEGACY_ID);
            }
            cu!(api, cuStreamGetId(handle, &mut id)).map(|()| id)
        }
    }

    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let (handle, _entered) = self.context.enter_for(stream)?;
        // SAFETY: the caller vouches for the stream, and the event is of its context.
        unsafe {
            let event = CudaEvent::new(&self.context, self.meet(stream)?)?;
            cu!(self.context.api, cuEventRecord(event.handle(), handle))?;
            Ok(Box::new(event))
        }
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let (handle, _entered) = self.context.enter_for(stream)?;
        // SAFETY: the caller vouches for the stream.
        unsafe { self.meet(stream).and_then(|_| readiness(cu!(self.context.api, cuStreamQuery(handle)))) }
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        let entered = self.context.of_default(stream)?.map(|_| self.context.enter_for(stream)).transpose()?;
        let (mut status, handle) = (0, entered.as_ref().map_or(stream.as_raw(), |entered| entered.0));
        let explain = |error: Error| match error.native_code() {
            Some(CAPTURE_IMPLICIT) => error.context("the legacy stream is unusable while a blocking stream captures"),
            Some(INVALID_HANDLE) if stream == Stream::PER_THREAD => {
                error.context("the current context has no per-thread stream, as it is a green one")
            }
            _ => error,
        };
        // SAFETY: `status` is writable, and the caller vouches for the stream.
        unsafe {
            cu!(self.context.api, cuStreamIsCapturing(handle, &mut status)).map_err(explain)?;
            (status != 0).then(|| Ok(self.capture_info(handle)?.0)).transpose()
        }
    }

    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        unsafe extern "C" fn release(keep: Handle) {
            // SAFETY: the driver passes the box from below, once.
            drop(unsafe { Box::from_raw(keep.cast::<Keep>()) });
        }
        let (api, (handle, _entered)) = (self.context.api, self.context.enter_for(stream)?);
        // SAFETY: the caller vouches for the stream. The user object owns the box once it exists, and the graph takes
        // a reference of its own before ours is dropped.
        unsafe {
            self.meet(stream)?;
            let graph = self.capture_info(handle)?.1;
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

    fn clearing(&self) -> Option<&dyn Clearing> {
        Some(self)
    }

    fn capture_warning(&self) -> Option<String> {
        super::nccl::capture_warning()
    }
}
