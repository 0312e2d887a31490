//! Simulated streams. Each keeps a vector clock of the work that its next work comes after.
//!
//! Any handle names a stream, which exists from its first use.

use super::{Sim, State};
use crate::{Event, Keep, OwnedStream, Result, Stream, Streams, lock, sys};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::{ops::Range, ptr::NonNull, time::Duration};

/// Stream id to the number of that stream's launches.
type Clock = BTreeMap<u64, u64>;

/// One launch on a simulated stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    stream: u64,
    number: u64,
}

/// A captured graph. Dropping it stands for destroying the graph and all its executables.
pub struct Graph {
    _kept: Vec<Keep>,
}

#[derive(Default)]
struct Queue {
    id: u64,
    launches: u64,
    after: Clock,
    capture: Option<u64>,
}

#[derive(Default)]
pub(super) struct Timeline {
    queues: HashMap<(Stream, u32), Queue>,
    last_id: u64,
    done: Clock,
    pending: Vec<(Work, Range<usize>)>,
    captures: HashMap<u64, Vec<Keep>>,
}

fn merge(into: &mut Clock, from: &Clock) {
    for (&stream, &number) in from {
        into.entry(stream).and_modify(|known| *known = number.max(*known)).or_insert(number);
    }
}

fn covers(clock: &Clock, work: Work) -> bool {
    clock.get(&work.stream).is_some_and(|&number| number >= work.number)
}

impl Timeline {
    fn queue(&mut self, stream: Stream) -> &mut Queue {
        let thread = if stream == Stream::PER_THREAD { sys::thread_id() } else { 0 };
        self.queues.entry((stream, thread)).or_insert_with(|| {
            self.last_id += 1;
            Queue { id: self.last_id, ..Queue::default() }
        })
    }

    fn is_done(&self, clock: &Clock) -> bool {
        clock.iter().all(|(&stream, &number)| covers(&self.done, Work { stream, number }))
    }

    fn finish(&mut self, clock: &Clock) {
        merge(&mut self.done, clock);
        self.pending.retain(|(work, _)| !covers(&self.done, *work));
    }

    fn finish_all(&mut self) {
        for (work, _) in self.pending.drain(..) {
            self.done.insert(work.stream, work.number);
        }
    }
}

impl State {
    pub(super) fn require_unused(&mut self, range: Range<usize>) -> Result<()> {
        if self.timeline.pending.iter().any(|(_, used)| used.start < range.end && range.start < used.end) {
            return Err(self.violation(format!("{range:#x?} is released under pending work")));
        }
        Ok(())
    }

    /// The stream's queue, for a call that is illegal during capture.
    fn eager_queue(&mut self, call: &'static str, stream: Stream) -> Result<&mut Queue> {
        self.enter(call)?;
        if self.timeline.queue(stream).capture.is_some() {
            return Err(self.violation(format!("{call} on a capturing stream")));
        }
        Ok(self.timeline.queue(stream))
    }
}

impl Sim {
    /// Queues work that uses `len` bytes at `ptr` and stays pending until it is finished.
    pub fn launch(&self, stream: Stream, ptr: NonNull<u8>, len: usize) -> Work {
        let timeline = &mut lock(&self.state).timeline;
        let queue = timeline.queue(stream);
        queue.launches += 1;
        queue.after.insert(queue.id, queue.launches);
        let work = Work { stream: queue.id, number: queue.launches };
        timeline.pending.push((work, ptr.addr().get()..ptr.addr().get().saturating_add(len)));
        work
    }

    /// Completes the work queued on `stream`, and all that it waits for.
    pub fn finish(&self, stream: Stream) {
        let timeline = &mut lock(&self.state).timeline;
        let after = timeline.queue(stream).after.clone();
        timeline.finish(&after);
    }

    /// Completes all work, also that of destroyed streams.
    pub fn finish_all(&self) {
        lock(&self.state).timeline.finish_all();
    }

    /// Whether `work` is complete or, given a stream, comes before whatever that stream runs next.
    pub fn is_ordered(&self, work: Work, before: Option<Stream>) -> bool {
        let timeline = &mut lock(&self.state).timeline;
        covers(&timeline.done, work) || before.is_some_and(|stream| covers(&timeline.queue(stream).after, work))
    }

    /// Starts one graph capture over `streams`.
    pub fn begin_capture(&self, streams: &[Stream]) {
        let timeline = &mut lock(&self.state).timeline;
        timeline.last_id += 1;
        let id = timeline.last_id;
        timeline.captures.insert(id, Vec::new());
        for &stream in streams {
            timeline.queue(stream).capture = Some(id);
        }
    }

    /// Ends the capture that `stream` is part of.
    pub fn end_capture(&self, stream: Stream) -> Option<Graph> {
        let timeline = &mut lock(&self.state).timeline;
        let id = timeline.queue(stream).capture?;
        for queue in timeline.queues.values_mut() {
            queue.capture.take_if(|capture| *capture == id);
        }
        Some(Graph { _kept: timeline.captures.remove(&id)? })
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
        lock(&self.0).timeline.queues.remove(&(self.1, 0));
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
        state.timeline.finish(&self.1);
        Ok(())
    }

    unsafe fn order_before(&self, stream: Stream) -> Result<()> {
        let mut state = lock(&self.0);
        merge(&mut state.eager_queue("simStreamWait", stream)?.after, &self.1);
        state.usage.waits += 1;
        Ok(())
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
        let stream = handles.find(|&stream| !timeline.queues.contains_key(&(stream, 0))).unwrap_or(Stream::DEFAULT);
        timeline.queue(stream);
        Ok(Arc::new(SimStream(self.state.clone(), stream)))
    }

    unsafe fn identify(&self, stream: Stream) -> Result<u64> {
        Ok(lock(&self.state).eager_queue("simStreamGetId", stream)?.id)
    }

    unsafe fn record(&self, stream: Stream) -> Result<Box<dyn Event>> {
        let mut state = lock(&self.state);
        let clock = state.eager_queue("simEventRecord", stream)?.after.clone();
        state.usage.events += 1;
        Ok(Box::new(SimEvent(self.state.clone(), clock)))
    }

    unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        let mut state = lock(&self.state);
        let clock = state.eager_queue("simStreamQuery", stream)?.after.clone();
        Ok(state.timeline.is_done(&clock))
    }

    fn event_delay(&self) -> Duration {
        Duration::ZERO
    }

    unsafe fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.enter("simStreamIsCapturing")?.timeline.queue(stream).capture)
    }

    unsafe fn keep_with_graph(&self, stream: Stream, keep: Keep) -> Result<()> {
        let mut state = self.enter("simGraphRetain")?;
        let Some(id) = state.timeline.queue(stream).capture else {
            return Err(state.violation("simGraphRetain outside a capture".into()));
        };
        state.timeline.captures.entry(id).or_default().push(keep);
        Ok(())
    }

    fn synchronize_all(&self) -> Result<()> {
        let mut state = self.enter("simSynchronize")?;
        if !state.timeline.captures.is_empty() {
            return Err(state.violation("simSynchronize during a capture".into()));
        }
        state.timeline.finish_all();
        Ok(())
    }
}
