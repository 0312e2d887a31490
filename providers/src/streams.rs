//! The optional ability to order work: streams, events and graph capture.

use crate::{Error, Result};
use std::time::Duration;
use std::{any::Any, ffi::c_void, sync::Arc};

/// Something kept alive on another's behalf, such as the owner of a raw handle.
pub type Keep = Arc<dyn Any + Send + Sync>;

/// A raw `CUstream`, an in-order `cl_command_queue`, or a stream of `sim`.
///
/// It owns nothing, so every call that uses one is `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Stream(usize);

impl Stream {
    /// CUDA's legacy default stream, of the calling thread's context or else the provider's; for OpenCL, the provider's own queue.
    pub const DEFAULT: Self = Self(0);
    /// CUDA's per-thread default stream: one handle, and another stream on each thread and in each context.
    pub const PER_THREAD: Self = Self(2);

    /// Wraps a driver's handle.
    #[inline]
    pub fn from_raw(handle: *mut c_void) -> Self {
        Self(handle as usize)
    }

    /// Whether it is one of CUDA's two handles for the legacy default stream.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_legacy(self) -> bool {
        self.0 < Self::PER_THREAD.0
    }

    /// A handle for the legacy stream of one context. No driver's handle has the top bit set.
    pub(crate) fn legacy_of(context: usize) -> Self {
        Self(context | !(usize::MAX >> 1))
    }

    /// Whether its meaning depends on a context.
    #[cfg(feature = "cuda")]
    #[inline]
    pub(crate) fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0 || self.context().is_some()
    }

    /// The context, for a result of `legacy_of`.
    #[cfg(feature = "cuda")]
    pub(crate) fn context(self) -> Option<usize> {
        (self.0 > usize::MAX >> 1).then_some(self.0 & (usize::MAX >> 1))
    }

    /// The driver's handle.
    #[inline]
    pub fn as_raw(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

/// A point in a stream's work. It stays usable after the stream is destroyed.
pub trait Event: Send + Sync {
    /// Whether the work before this point is complete.
    fn is_done(&self) -> Result<bool>;

    /// Blocks the calling thread until that work is complete.
    fn synchronize(&self) -> Result<()>;

    /// Makes later work on `stream` wait for that work, without blocking the host.
    ///
    /// # Safety
    /// The stream is alive, of the same driver, and not capturing.
    unsafe fn order_before(&self, stream: Stream) -> Result<()>;

    /// Moves this point to the end of the work now queued, which is cheaper than a new event. Waits that are already
    /// queued keep their meaning. `false`, or an error, leaves the event as it was.
    ///
    /// # Safety
    /// The stream is the one that this event was recorded on, and is alive and not capturing.
    unsafe fn record_again(&mut self, _stream: Stream) -> Result<bool> {
        Ok(false)
    }
}

/// A stream that is destroyed when dropped.
pub trait OwnedStream: Any + Send + Sync {
    /// Its handle, valid while `self` lives.
    fn stream(&self) -> Stream;
}

/// Identifies streams and records events on them.
///
/// # Safety
///
/// An event is done only when all work queued before it is complete, and two streams never share an id.
pub unsafe trait Streams: Send + Sync {
    /// Creates a stream that does not wait for the default one.
    fn create(&self) -> Result<Arc<dyn OwnedStream>>;

    /// A handle for the stream that one of CUDA's legacy handles, 0 or 1, means on the calling thread right now.
    /// It means the same on any thread, but only to this provider's streams and events.
    fn resolve(&self, legacy: Stream) -> Result<Stream> {
        Ok(legacy)
    }

    /// A number that no other stream has had, even one with the same handle.
    ///
    /// # Safety
    /// The stream is alive and not capturing.
    unsafe fn identify(&self, stream: Stream) -> Result<u64>;

    /// The stream's id, unless it is capturing or the question fails. It may also give up where that is quicker.
    ///
    /// # Safety
    /// The stream is alive.
    #[doc(hidden)]
    unsafe fn identify_if_eager(&self, stream: Stream) -> Option<u64> {
        // SAFETY: the caller's promise, and the second question comes only if the stream is not capturing.
        unsafe { matches!(self.capture(stream), Ok(None)).then(|| self.identify(stream).ok())? }
    }

    /// Marks the end of the work now queued on `stream`.
    ///
    /// # Safety
    /// The stream is alive and not capturing.
    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>>;

    /// Whether all work on `stream` is known to be complete. `false` is always a safe answer.
    ///
    /// # Safety
    /// The stream is alive and not capturing.
    unsafe fn is_idle(&self, _stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// A generous bound on how long an event takes to be done when no work is queued before it.
    fn event_delay(&self) -> Duration {
        Duration::from_micros(500)
    }

    /// The id of the graph capture that `stream` is part of, if any.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn capture(&self, _stream: Stream) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Holds `keep` until the graph being captured, its executables and their launches are all gone.
    /// It may be dropped on a driver thread, where no driver call is allowed.
    ///
    /// # Safety
    /// The stream is alive and capturing.
    unsafe fn keep_with_graph(&self, _stream: Stream, _keep: Keep) -> Result<()> {
        Err(Error::unsupported("this provider has no graphs"))
    }

    /// Blocks until every stream is idle. It breaks any capture in progress.
    fn synchronize_all(&self) -> Result<()> {
        Err(Error::unsupported("this provider cannot wait for all of its streams"))
    }

    /// Waits that cover every stream and spare announced captures, if the provider has them.
    fn clearing(&self) -> Option<&dyn Clearing> {
        None
    }

    /// Something to log when a capture uses a pool's pages.
    #[doc(hidden)]
    fn capture_warning(&self) -> Option<String> {
        None
    }
}

/// Waits for the work on every stream that can reach a provider's memory. The owner-stream contract needs this.
///
/// Such a wait spoils a graph capture that is under way, and then fails. So it keeps clear of those that it is told of.
///
/// # Safety
///
/// `synchronize` gives `true`, and an event is done, only when all work that was queued before the call is complete.
pub unsafe trait Clearing: Send + Sync {
    /// Blocks until that work is complete. Gives `false`, at once, if a capture is in the way.
    fn synchronize(&self) -> Result<bool>;

    /// Marks the end of that work. Gives `None` if a capture is in the way, or if the driver has no such events.
    fn record(&self) -> Result<Option<Box<dyn Event>>>;

    /// Puts a capture on `stream` in the way of both calls until the result is dropped, for every provider whose
    /// memory the stream can reach. It waits for those calls that have begun.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn expect_capture(&self, stream: Stream) -> Result<Keep>;
}
