//! One pass of a trace through a pool.

use crate::trace::{Event, Failure, Trace};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};
use umpool_pools::Pool;
use umpool_providers::{Error, Result, Stream};

/// Sees each block of a pass while it is live.
pub(crate) trait Observer {
    fn allocated(&mut self, _index: usize, _event: &Event, _block: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    fn freeing(&mut self, _index: usize, _event: &Event, _block: NonNull<u8>) -> Result<()> {
        Ok(())
    }
}

impl Observer for () {}

/// A pool, with an attached stream for each of a trace's.
pub(crate) struct Runner<'a> {
    trace: &'a Trace,
    pool: &'a dyn Pool,
    streams: Vec<Stream>,
    blocks: Vec<Option<(NonNull<u8>, &'a Event)>>,
}

impl<'a> Runner<'a> {
    /// The streams stay attached for the rest of the pool's life.
    pub(crate) fn new(trace: &'a Trace, pool: &'a dyn Pool) -> Result<Self> {
        let stream = |_| {
            let Some(streams) = pool.provider().streams() else { return Ok(Stream::DEFAULT) };
            let owner = streams.create()?;
            let stream = owner.stream();
            // SAFETY: the pool keeps the stream alive, and nothing captures on it.
            unsafe { pool.attach(stream, Some(Arc::new(owner))) }.map(|()| stream)
        };
        let streams = (0..trace.streams).map(stream).collect::<Result<_>>()?;
        Ok(Self { trace, pool, streams, blocks: vec![None; trace.slots] })
    }

    fn free(&mut self, index: usize, event: &Event, observer: &mut impl Observer) -> Result<()> {
        let Some((block, _)) = self.blocks[event.slot as usize] else { return Ok(()) };
        observer.freeing(index, event, block)?;
        self.blocks[event.slot as usize] = None;
        // SAFETY: the block is ours, no work is queued on it, and the stream is attached.
        unsafe { self.pool.free_async(block, self.streams[event.stream as usize]) }
    }

    #[inline]
    fn step(&mut self, index: usize, event: &'a Event, observer: &mut impl Observer) -> Result<()> {
        if !event.is_alloc {
            return self.free(index, event, observer);
        }
        // SAFETY: the stream is attached.
        let block = unsafe { self.pool.alloc_async(event.size, 0, self.streams[event.stream as usize]) }?;
        self.blocks[event.slot as usize] = Some((block, event));
        observer.allocated(index, event, block)
    }

    fn free_the_rest(&mut self, observer: &mut impl Observer) -> Result<()> {
        let rest: Vec<_> = self.blocks.iter().flatten().map(|&(_, event)| event).collect();
        rest.into_iter().try_for_each(|event| self.free(self.trace.events.len(), event, observer))
    }

    fn run(&mut self, count: usize, observer: &mut impl Observer, advance: &dyn Fn(usize)) -> Result<Duration> {
        const STRIDE: usize = 4096;
        let (events, mut time) = (&self.trace.events, Duration::ZERO);
        for (start, stride) in (0..).step_by(STRIDE).zip(events[..count].chunks(STRIDE)) {
            let began = Instant::now();
            for (index, event) in (start..).zip(stride) {
                let at = |error: Error| error.context(format_args!("event {} of {}", index + 1, events.len()));
                self.step(index, event, observer).map_err(at)?;
            }
            time += began.elapsed();
            advance(stride.len());
        }
        Ok(time)
    }

    /// Runs every event, then frees what the trace leaves live. Gives the time of the events.
    pub(crate) fn pass(&mut self, observer: &mut impl Observer, advance: &dyn Fn(usize)) -> Result<Duration> {
        let time = self.run(self.trace.events.len(), observer, advance)?;
        self.free_the_rest(observer).map(|()| time)
    }

    /// Runs the events before a failure, and then makes its request. The inner result is that of the request.
    pub(crate) fn retry(mut self, failure: &Failure, advance: &dyn Fn(usize)) -> Result<Result<()>> {
        self.run(failure.event, &mut (), advance)?;
        let (pool, stream) = (self.pool, self.streams[failure.stream as usize]);
        // SAFETY: the stream is attached, and no work is queued on the block.
        Ok(unsafe {
            pool.alloc_async(failure.requested_bytes, 0, stream).and_then(|block| pool.free_async(block, stream))
        })
    }
}

impl Drop for Runner<'_> {
    fn drop(&mut self) {
        let _ = self.free_the_rest(&mut ());
    }
}
