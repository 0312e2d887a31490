//! Orders the streams that use one buffer.
//!
//! cudarc shows a buffer each stream only for the length of a call, so an event is recorded when that call ends.

use super::handle;
use crate::Stream;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, SyncOnDrop};
use std::sync::{Arc, Mutex};
use umpool_providers::lock;

/// The end of the latest use on one stream.
struct Use {
    stream: Stream,
    event: Arc<CudaEvent>,
    wrote: bool,
}

/// Entries are removed only through `&mut self`.
#[derive(Default)]
pub(super) struct Uses(Mutex<Vec<Use>>);

impl Uses {
    /// Makes `stream` wait for every earlier write or, if it `writes`, for every earlier use.
    pub(super) fn order_before(&self, stream: &CudaStream, writes: bool) -> Result<(), DriverError> {
        // An equal handle may be that of a destroyed stream, whose event is about to be recorded over.
        let conflicts = |used: &&Use| writes || used.wrote || used.stream == handle(stream);
        lock(&self.0).iter().filter(conflicts).try_for_each(|used| stream.wait(&used.event))
    }

    /// The guard that ends a use on `stream`. Where cudarc would record no event, it waits for the stream instead.
    pub(super) fn end<'a>(&'a self, home: &Arc<CudaContext>, stream: &'a CudaStream, writes: bool) -> SyncOnDrop<'a> {
        let is_tracked = Arc::ptr_eq(home, stream.context())
            && home.is_managing_stream_synchronization()
            && handle(stream) != Stream::PER_THREAD;
        let mut uses = lock(&self.0);
        let index = uses.iter().position(|used| used.stream == handle(stream)).unwrap_or(uses.len());
        if is_tracked && index == uses.len() {
            uses.extend(home.new_event(None).map(|event| Use {
                stream: handle(stream),
                event: event.into(),
                wrote: false,
            }));
        }
        let Some(used) = uses.get_mut(index).filter(|_| is_tracked) else { return SyncOnDrop::sync_stream(stream) };
        used.wrote |= writes;
        // SAFETY: the event is on the heap, and its entry stays while `self` is borrowed.
        SyncOnDrop::Record(Some((unsafe { &*Arc::as_ptr(&used.event) }, stream)))
    }

    /// Forgets every use, once `settle` has dealt with its event.
    pub(super) fn drain(&mut self, settle: impl Fn(&CudaEvent) -> Result<(), DriverError>) -> Result<(), DriverError> {
        let mut uses = lock(&self.0);
        uses.iter().try_for_each(|used| settle(&used.event))?;
        uses.clear();
        Ok(())
    }

    /// Blocks until every write is complete.
    pub(super) fn finish_writes(&self) -> Result<(), DriverError> {
        let events: Vec<_> = lock(&self.0).iter().filter(|used| used.wrote).map(|used| used.event.clone()).collect();
        events.iter().try_for_each(|event| event.synchronize())
    }
}
