//! CUDA streams and graph capture.

use super::Cuda;
use super::api::{CAPTURE_IMPLICIT, Handle, INVALID_HANDLE, created, cu};
use super::events::{CudaEvent, readiness};
use super::known::{Known, id_of};
use super::owned::CudaStream;
use crate::{Clearing, Error, Event, Keep, OwnedStream, Result, Stream, Streams};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{ptr::null_mut, sync::Arc};

const USER_OBJECT_NO_SYNC: u32 = 1;
/// Sets a legacy stream's id, which is its context's, apart from those that the driver counts up.
const LEGACY_ID: u64 = 1 << 63;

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
        let (api, mut id, (handle, _entered)) = (self.context.api, 0, self.context.enter_if_default(stream)?);
        // SAFETY: `id` is writable, and the caller vouches for the stream.
        unsafe {
            // Asking for the legacy stream's own id would spoil a capture on a blocking stream.
            if Stream::from_raw(handle).is_legacy() {
                id = id_of(api, self.context.current()?)? | LEGACY_ID;
            } else {
                cu!(api, cuStreamGetId(handle, &mut id))?;
            }
            let met = &self.met[id as usize % self.met.len()];
            if met.load(Acquire) != id {
                let _entered = self.context.enter_for(stream)?;
                self.meet(stream).map(|_| met.store(id, Release))?;
            }
        }
        Ok(id)
    }

    unsafe fn identify_if_eager(&self, stream: Stream) -> Option<u64> {
        let (api, handle, mut status, mut id) = (self.context.api, stream.as_raw(), 0, 0);
        // SAFETY: the outputs are writable, the caller vouches for the stream, and only a legacy one needs a context
        // entered. The question about the per-thread one just fails on a thread that has none.
        let is_known = unsafe {
            if stream.is_default() && stream != Stream::PER_THREAD {
                return matches!(self.capture(stream), Ok(None)).then(|| self.identify(stream).ok())?;
            }
            cu!(api, cuStreamIsCapturing(handle, &mut status)).is_ok()
                && status == 0
                && cu!(api, cuStreamGetId(handle, &mut id)).is_ok()
        };
        (is_known && self.met[id as usize % self.met.len()].load(Acquire) == id).then_some(id)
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
        let (mut status, (handle, _entered)) = (0, self.context.enter_if_default(stream)?);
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
