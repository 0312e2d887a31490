//! The order of simulated work. Each stream keeps a vector clock of the work that its next work comes after.

use crate::{Keep, Stream};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// A captured graph. Dropping it stands for destroying the graph and all its executables.
pub struct Graph {
    pub(super) kept: Vec<Keep>,
}

/// Stream id to the number of that stream's launches.
pub(super) type Clock = BTreeMap<u64, u64>;
/// A handle that means the same on every thread, and the thread if it is a per-thread stream.
pub(super) type Name = (Stream, u32);

/// One launch on a simulated stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    stream: u64,
    number: u64,
}

#[derive(Default)]
struct Queue {
    id: u64,
    launches: u64,
    after: Clock,
    capture: Option<u64>,
}

struct Pending {
    work: Work,
    addresses: Range<usize>,
    physical: Vec<Range<u64>>,
    _kept: Vec<Keep>,
}

#[derive(Default)]
struct Capture {
    kept: Vec<Keep>,
    is_spoilt: bool,
}

#[derive(Default)]
pub(super) struct Timeline {
    queues: HashMap<Name, Queue>,
    last_id: u64,
    done: Clock,
    pending: Vec<Pending>,
    captures: HashMap<u64, Capture>,
}

fn merge(into: &mut Clock, from: &Clock) {
    for (&stream, &number) in from {
        into.entry(stream).and_modify(|known| *known = number.max(*known)).or_insert(number);
    }
}

fn covers(clock: &Clock, work: Work) -> bool {
    clock.get(&work.stream).is_some_and(|&number| number >= work.number)
}

fn overlap<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Timeline {
    fn queue(&mut self, stream: Name) -> &mut Queue {
        self.queues.entry(stream).or_insert_with(|| {
            self.last_id += 1;
            Queue { id: self.last_id, ..Queue::default() }
        })
    }

    /// Gives `false` if the name is taken.
    pub(super) fn create(&mut self, stream: Name) -> bool {
        let is_new = !self.queues.contains_key(&stream);
        self.queue(stream);
        is_new
    }

    pub(super) fn destroy(&mut self, stream: Name) {
        self.queues.remove(&stream);
    }

    pub(super) fn id(&mut self, stream: Name) -> u64 {
        self.queue(stream).id
    }

    /// The pending work that the stream's next work comes after.
    pub(super) fn clock(&mut self, stream: Name) -> Clock {
        let mut after = std::mem::take(&mut self.queue(stream).after);
        after.retain(|&stream, &mut number| !covers(&self.done, Work { stream, number }));
        self.queue(stream).after.clone_from(&after);
        after
    }

    pub(super) fn clock_of_all(&self) -> Clock {
        self.pending.iter().map(|pending| (pending.work.stream, pending.work.number)).collect()
    }

    pub(super) fn launch(
        &mut self,
        stream: Name,
        addresses: Range<usize>,
        physical: Vec<Range<u64>>,
        kept: Vec<Keep>,
    ) -> Work {
        let queue = self.queue(stream);
        queue.launches += 1;
        queue.after.insert(queue.id, queue.launches);
        let work = Work { stream: queue.id, number: queue.launches };
        self.pending.push(Pending { work, addresses, physical, _kept: kept });
        work
    }

    pub(super) fn wait(&mut self, stream: Name, clock: &Clock) {
        merge(&mut self.queue(stream).after, clock);
    }

    pub(super) fn is_done(&self, clock: &Clock) -> bool {
        clock.iter().all(|(&stream, &number)| covers(&self.done, Work { stream, number }))
    }

    pub(super) fn is_ordered(&self, work: Work, before: Option<Name>) -> bool {
        let queue = before.and_then(|stream| self.queues.get(&stream));
        covers(&self.done, work) || queue.is_some_and(|queue| covers(&queue.after, work))
    }

    pub(super) fn finish(&mut self, clock: &Clock) {
        merge(&mut self.done, clock);
        self.pending.retain(|pending| !covers(&self.done, pending.work));
    }

    pub(super) fn finish_all(&mut self) {
        self.finish(&self.clock_of_all());
    }

    pub(super) fn uses_addresses(&self, range: &Range<usize>) -> bool {
        self.pending.iter().any(|pending| overlap(&pending.addresses, range))
    }

    /// Whether pending work uses any of these physical bytes, apart from what comes before the stream's next work.
    pub(super) fn uses_bytes(&self, physical: &[Range<u64>], before: Option<Name>) -> bool {
        let touches = |pending: &&Pending| pending.physical.iter().any(|a| physical.iter().any(|b| overlap(a, b)));
        self.pending.iter().filter(touches).any(|pending| !self.is_ordered(pending.work, before))
    }

    pub(super) fn begin_capture(&mut self, streams: impl Iterator<Item = Name>) {
        self.last_id += 1;
        let id = self.last_id;
        self.captures.insert(id, Capture::default());
        streams.for_each(|stream| self.queue(stream).capture = Some(id));
    }

    pub(super) fn capture(&mut self, stream: Name) -> Option<u64> {
        self.queue(stream).capture
    }

    /// Gives the graph that `stream` is capturing something to keep alive; `None` if there is none.
    pub(super) fn keep(&mut self, stream: Name, keep: Keep) -> Option<()> {
        self.capture(stream).map(|id| self.captures.entry(id).or_default().kept.push(keep))
    }

    pub(super) fn has_captures(&self) -> bool {
        !self.captures.is_empty()
    }

    pub(super) fn spoil_captures(&mut self) {
        self.captures.values_mut().for_each(|capture| capture.is_spoilt = true);
    }

    /// What the new graph keeps alive, if there is one.
    pub(super) fn end_capture(&mut self, stream: Name) -> Option<Vec<Keep>> {
        let id = self.capture(stream)?;
        self.queues.values_mut().for_each(|queue| _ = queue.capture.take_if(|capture| *capture == id));
        self.captures.remove(&id).filter(|capture| !capture.is_spoilt).map(|capture| capture.kept)
    }
}
