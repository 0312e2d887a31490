//! In-order command queues as streams, and markers as events.

use super::Svm;
use super::handles::{EVENT, Owned, QUEUE, cl};
use super::queues::{create_queue, resolve, wait};
use crate::{Error, Event, OwnedStream, Result, Stream, Streams, lock};
use opencl3::types::cl_device_id;
use opencl3::{command_queue as queue, event};
use std::ptr::null;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const MAX_KNOWN_QUEUES: usize = 64;

struct Queue(Owned);

impl OwnedStream for Queue {
    fn stream(&self) -> Stream {
        Stream::from_raw(self.0.raw())
    }
}

struct Marker {
    event: Owned,
    default_queue: Arc<Owned>,
}

impl Event for Marker {
    fn is_done(&self) -> Result<bool> {
        let status =
            || event::get_event_info(self.event.raw(), event::CL_EVENT_COMMAND_EXECUTION_STATUS).map(i32::from);
        // A negative status is a command that was aborted, and so is over too.
        Ok(cl("clGetEventInfo", status)? <= event::CL_COMPLETE)
    }

    fn synchronize(&self) -> Result<()> {
        wait(&self.event)
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the queue, and the list is one live event.
        let barrier = || unsafe {
            queue::enqueue_barrier_with_wait_list(resolve(stream, &self.default_queue), 1, &self.event.raw())
        };
        Owned::new("clEnqueueBarrierWithWaitList", EVENT, barrier).map(drop)
    }
}

// SAFETY: a marker completes after all earlier commands, and an id is tied to a queue that is kept alive.
unsafe impl Streams for Svm {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        Ok(Arc::new(Queue(create_queue(&self.context, self.device as cl_device_id)?)))
    }

    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (handle, mut known) = (resolve(stream, &self.queue), lock(&self.known_queues));
        if let Some((id, _)) = known.get(&(handle as usize)) {
            return Ok(*id);
        }
        let properties = || queue::get_command_queue_info(handle, queue::CL_QUEUE_PROPERTIES).map(u64::from);
        if cl("clGetCommandQueueInfo", properties)? & queue::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(Error::argument("an out-of-order command queue is not a stream"));
        }
        // A forgotten queue gets a new id next time, which costs one wait and is safe.
        if known.len() == MAX_KNOWN_QUEUES {
            known.clear();
        }
        // SAFETY: the caller vouches for the queue.
        let retain = || unsafe { queue::retain_command_queue(handle) }.map(|()| handle);
        let entry = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Owned::new("clRetainCommandQueue", QUEUE, retain)?);
        Ok(known.entry(handle as usize).or_insert(entry).0)
    }

    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let handle = resolve(stream, &self.queue);
        // SAFETY: the caller vouches for the queue.
        let marker = || unsafe { queue::enqueue_marker_with_wait_list(handle, 0, null()) };
        let event = Owned::new("clEnqueueMarkerWithWaitList", EVENT, marker)?;
        // Until its queue is flushed, a marker may never complete, and no other queue may wait for it.
        cl("clFlush", || queue::flush(handle))?;
        Ok(Box::new(Marker { event, default_queue: self.queue.clone() }))
    }
}
