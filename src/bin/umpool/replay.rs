//! Runs a trace through a pool.

use crate::trace::{Event, Trace};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};
use umpool::{Pool, Result, Stream};

/// Sees each block of a pass while it is live.
pub trait Observer {
    fn allocated(&mut self, _index: usize, _event: &Event, _block: NonNull<u8>) -> Result<()> {
        Ok(())
    }

    fn freeing(&mut self, _index: usize, _event: &Event, _block: NonNull<u8>) -> Result<()> {
        Ok(())
    }
}

impl Observer for () {}

/// A pool, with an attached stream for each of a trace's.
pub struct Replay<'a> {
    trace: &'a Trace,
    pool: &'a dyn Pool,
    streams: Vec<Stream>,
    blocks: Vec<Option<(NonNull<u8>, &'a Event)>>,
}

impl<'a> Replay<'a> {
    /// The streams stay attached for the rest of the pool's life.
    pub fn new(trace: &'a Trace, pool: &'a dyn Pool) -> Result<Self> {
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

    /// Runs every event, then frees what the trace leaves live. Gives the time of the events.
    pub fn pass(&mut self, observer: &mut impl Observer, mut advance: impl FnMut(u64)) -> Result<Duration> {
        const STRIDE: usize = 4096;
        let (events, mut time) = (&self.trace.events, Duration::ZERO);
        for (start, stride) in (0..).step_by(STRIDE).zip(events.chunks(STRIDE)) {
            let began = Instant::now();
            for (index, event) in (start..).zip(stride) {
                let at = |error: umpool::Error| error.context(format_args!("event {} of {}", index + 1, events.len()));
                self.step(index, event, observer).map_err(at)?;
            }
            time += began.elapsed();
            advance(stride.len() as u64);
        }
        self.free_the_rest(observer).map(|()| time)
    }
}

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        let _ = self.free_the_rest(&mut ());
    }
}
