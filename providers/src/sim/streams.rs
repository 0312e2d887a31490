//! Simulated streams, events and graphs.
//!
//! Any handle names a stream, which exists from its first use.

use super::timeline::{Clock, Graph, Name, Work};
use super::{Sim, State};
use crate::{Clearing, Event, Keep, OwnedStream, Result, Stream, Streams, lock, sys};
use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::{ptr::NonNull, time::Duration};

thread_local!(static CONTEXT: Cell<usize> = const { Cell::new(0) });

/// The stream that a handle means on the calling thread.
fn name(stream: Stream) -> Name {
    match stream {
        Stream::PER_THREAD => (Stream::legacy_of(CONTEXT.get()), sys::thread_id()),
        Stream::DEFAULT => (Stream::legacy_of(CONTEXT.get()), 0),
        _ => (stream, 0),
    }
}

impl State {
    /// The stream, for a call that is illegal during capture.
    fn eager(&mut self, call: &'static str, stream: Stream) -> Result<Name> {
        self.enter(call)?;
        match self.timeline.capture(name(stream)) {
            Some(_) => Err(self.violation(format!("{call} on a capturing stream"))),
            None => Ok(name(stream)),
        }
    }
}

impl Sim {
    /// Gives the calling thread another context, with default streams of its own, on every `sim`. It starts in 0.
    pub fn set_context(context: u32) {
        CONTEXT.set(context as usize);
    }

    /// Queues work that uses `len` bytes at `ptr` and stays pending until it is finished.
    pub fn launch(&self, stream: Stream, ptr: NonNull<u8>, len: usize) -> Work {
        let (mut state, at) = (lock(&self.state), ptr.addr().get());
        let physical = state.physical(at, len).unwrap_or_default();
        state.timeline.launch(name(stream), at..at.saturating_add(len), physical, Vec::new())
    }

    /// Queues the end of a launch of `graph`. What the graph keeps alive stays until that is finished.
    pub fn launch_graph(&self, stream: Stream, graph: &Graph) -> Work {
        lock(&self.state).timeline.launch(name(stream), 0..0, Vec::new(), graph.kept.clone())
    }

    /// Notes that `len` bytes at `ptr` have a new owner, who uses them on `stream` or, with none, anywhere. It is a
    /// violation if they are unmapped, or if pending work uses them, under any address, and does not come before that.
    pub fn reuse(&self, ptr: NonNull<u8>, len: usize, stream: Option<Stream>) {
        let mut state = lock(&self.state);
        let problem = match state.physical(ptr.addr().get(), len) {
            None => "are not all mapped",
            Some(physical) if state.timeline.uses_bytes(&physical, stream.map(name)) => "are reused under pending work",
            Some(_) => return,
        };
        state.violation(format!("{len} bytes at {ptr:p} {problem}"));
    }

    /// Completes the work queued on `stream`, and all that it waits for.
    pub fn finish(&self, stream: Stream) {
        let timeline = &mut lock(&self.state).timeline;
        let clock = timeline.clock(name(stream));
        timeline.finish(&clock);
    }

    /// Completes all work, also that of destroyed streams.
    pub fn finish_all(&self) {
        lock(&self.state).timeline.finish_all();
    }

    /// Whether `work` is complete or, given a stream, comes before whatever that stream runs next.
    pub fn is_ordered(&self, work: Work, before: Option<Stream>) -> bool {
        lock(&self.state).timeline.is_ordered(work, before.map(name))
    }

    /// Starts one graph capture over `streams`.
    pub fn begin_capture(&self, streams: &[Stream]) {
        lock(&self.state).timeline.begin_capture(streams.iter().copied().map(name));
    }

    /// Ends the capture that `stream` is part of. There is no graph if a wait for the whole device has spoilt it.
    pub fn end_capture(&self, stream: Stream) -> Option<Graph> {
        lock(&self.state).timeline.end_capture(name(stream)).map(|kept| Graph { kept })
    }

    pub(super) fn event(&self, state: &mut State, clock: Clock) -> Box<dyn Event> {
        state.usage.events += 1;
        Box::new(SimEvent(self.state.clone(), clock))
    }
}

struct SimStream(Arc<Mutex<State>>, Stream);

impl OwnedStream for SimStream {
    fn stream(&self) -> Stream {
        self.1
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        lock(&self.0).timeline.destroy((self.1, 0));
    }
}

struct SimEvent(Arc<Mutex<State>>, Clock);

impl Event for SimEvent {
    fn is_done(&self) -> Result<bool> {
        let mut state = lock(&self.0);
        state.enter("simEventQuery")?;
        Ok(state.timeline.is_done(&self.1))
    }

    fn synchronize(&self) -> Result<()> {
        let mut state = lock(&self.0);
        state.enter("simEventSynchronize")?;
        state.usage.host_waits += 1;
        state.timeline.finish(&self.1);
        Ok(())
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        let mut state = lock(&self.0);
        let stream = state.eager("simStreamWait", stream)?;
        state.timeline.wait(stream, &self.1);
        state.usage.waits += 1;
        Ok(())
    }

    unsafe fn record_again(&mut self, stream: Stream) -> Result<bool> {
        let mut state = lock(&self.0);
        self.1 = state.eager("simEventRecord", stream).map(|stream| state.timeline.clock(stream))?;
        Ok(true)
    }
}

impl Drop for SimEvent {
    fn drop(&mut self) {
        lock(&self.0).usage.events -= 1;
    }
}

// SAFETY: an event is a copy of its stream's clock, and ids only grow.
unsafe impl Streams for Sim {
    fn create(&self) -> Result<Arc<dyn OwnedStream>> {
        let timeline = &mut self.enter("simStreamCreate")?.timeline;
        // The lowest free handle, so that a destroyed stream's is reused at once, as in CUDA.
        let mut handles = (1usize..).map(|n| Stream::from_raw((n << 8) as *mut _));
        let stream = handles.find(|&stream| timeline.create((stream, 0))).unwrap_or(Stream::DEFAULT);
        Ok(Arc::new(SimStream(self.state.clone(), stream)))
    }

    fn resolve(&self, legacy: Stream) -> Result<Stream> {
        Ok(name(legacy).0)
    }

    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        let mut state = lock(&self.state);
        state.eager("simStreamGetId", stream).map(|stream| state.timeline.id(stream))
    }

    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let mut state = lock(&self.state);
        let clock = state.eager("simEventRecord", stream).map(|stream| state.timeline.clock(stream))?;
        Ok(self.event(&mut state, clock))
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let mut state = lock(&self.state);
        state.eager("simStreamQuery", stream).map(|stream| state.timeline.clock(stream).is_empty())
    }

    fn event_delay(&self) -> Duration {
        Duration::ZERO
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.enter("simStreamIsCapturing")?.timeline.capture(name(stream)))
    }

    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        let mut state = self.enter("simGraphRetain")?;
        state
            .timeline
            .keep(name(stream), keep)
            .ok_or_else(|| state.violation("simGraphRetain outside a capture".into()))
    }

    fn synchronize_all(&self) -> Result<()> {
        let mut state = self.enter("simSynchronize")?;
        if state.timeline.has_captures() {
            return Err(state.violation("simSynchronize during a capture".into()));
        }
        state.usage.host_waits += 1;
        state.timeline.finish_all();
        Ok(())
    }

    fn clearing(&self) -> Option<&dyn Clearing> {
        Some(self)
    }
}
