//! Matches the frees of a file to its allocations.

use crate::sites::{Origin, Sites};
use crate::trace::{Event, Failure, Trace};
use std::collections::{HashMap, HashSet};

pub(super) const MAX_EVENTS: usize = 30_000_000;
pub(super) const MAX_DEVICES: usize = 256;
pub(super) const FAILED: &str = "failed allocations skipped";
/// At least this many of the latest failures are kept.
const KEPT_FAILURES: usize = 4096;
const MAX_STREAMS: usize = 4096;
const MAX_BLOCK: u64 = 1 << 47;

/// One line or entry of a file.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub time_us: Option<u64>,
    /// As in `Origin`. The weight is at least the size.
    pub stack: Option<u32>,
    pub label: Option<u32>,
    pub weight: usize,
    /// As in `Failure`.
    pub held_bytes: Option<usize>,
    pub limit_bytes: Option<usize>,
    pub free_bytes: Option<usize>,
}

#[derive(Default)]
pub(super) struct Builder {
    trace: Trace,
    /// The index of the event that allocated each live address.
    live: HashMap<u64, u32>,
    /// The same for empty blocks at the null address, of which there may be many.
    live_at_null: Vec<u32>,
    spare_slots: Vec<u32>,
    streams: HashMap<u64, u16>,
    live_bytes: usize,
    first_time_us: Option<u64>,
}

/// Why a file cannot be a trace.
pub(super) type Refusal = &'static str;

impl Builder {
    pub(super) fn skip(&mut self, what: &'static str) {
        *self.trace.skipped.entry(what).or_default() += 1;
    }

    pub(super) fn sites(&mut self) -> &mut Sites {
        &mut self.trace.sites
    }

    pub(super) fn note_device_size(&mut self, bytes: Option<u64>) {
        self.trace.device_bytes =
            bytes.filter(|&bytes| bytes > 0).map(|bytes| bytes as usize).or(self.trace.device_bytes);
    }

    /// What the recorded allocator holds from now on.
    pub(super) fn note_held(&mut self, bytes: usize) {
        self.trace.recorded_held.push((self.trace.events.len(), bytes));
    }

    /// A replay skips it, and says so in these words.
    pub(super) fn fail(&mut self, record: Record, what: &'static str) {
        self.skip(what);
        let failures = &mut self.trace.failures;
        failures.drain(..if failures.len() == 2 * KEPT_FAILURES { KEPT_FAILURES } else { 0 });
        failures.extend((record.size > 0).then(|| Failure {
            requested_bytes: record.size as usize,
            live_bytes: self.live_bytes,
            held_bytes: record.held_bytes,
            limit_bytes: record.limit_bytes,
            free_bytes: record.free_bytes,
            event: self.trace.events.len(),
            stream: self.streams.get(&record.stream).copied().unwrap_or(0),
            stack: record.stack,
            ..Failure::default()
        }));
    }

    fn push(&mut self, record: Record, size: usize, slot: u32, is_alloc: bool) -> Result<(), Refusal> {
        let (known, trace) = (self.streams.len(), &mut self.trace);
        let stream = *self.streams.entry(record.stream).or_insert(known as u16);
        if self.streams.len() > MAX_STREAMS {
            return Err("a trace may have at most 4096 streams");
        } else if trace.events.len() == MAX_EVENTS {
            return Err("a trace may have at most 30 million events");
        }
        if let Some(time) = record.time_us.filter(|_| trace.times.len() == trace.events.len()) {
            let since_first = time.saturating_sub(*self.first_time_us.get_or_insert(time));
            trace.times.push(since_first.max(trace.times.last().copied().unwrap_or(0)));
        }
        trace.events.push(Event { size, slot, stream, is_alloc });
        Ok(())
    }

    pub(super) fn alloc(&mut self, record: Record) -> Result<(), Refusal> {
        if record.address == 0 && record.size > 0 {
            self.fail(record, FAILED);
            return Ok(());
        } else if record.size > MAX_BLOCK {
            return Err("a block may be at most 128 TiB");
        }
        if self.live.contains_key(&record.address) {
            self.skip("missing frees assumed, where an address was allocated twice");
            self.free(record)?;
        }
        let (slot, index) = (self.spare_slots.pop().unwrap_or(self.trace.slots as u32), self.trace.events.len());
        self.push(record, record.size as usize, slot, true)?;
        match record.address {
            0 => self.live_at_null.push(index as u32),
            address => drop(self.live.insert(address, index as u32)),
        }
        self.trace.slots = self.trace.slots.max(slot as usize + 1);
        self.trace.allocations += 1;
        let weight = record.weight.min(MAX_BLOCK as usize).max(record.size as usize);
        self.trace.sites.add_origin(Origin { event: index as u32, stack: record.stack, label: record.label, weight });
        self.live_bytes = self.live_bytes.checked_add(record.size as usize).ok_or("the live bytes pass 16 EiB")?;
        if self.live_bytes > self.trace.peak_live_bytes {
            (self.trace.peak_live_bytes, self.trace.peak_event) = (self.live_bytes, index);
        }
        Ok(())
    }

    pub(super) fn free(&mut self, record: Record) -> Result<(), Refusal> {
        let Some(index) =
            (if record.address == 0 { self.live_at_null.pop() } else { self.live.remove(&record.address) })
        else {
            self.skip("frees of unknown blocks skipped");
            return Ok(());
        };
        let Event { size, slot, .. } = self.trace.events[index as usize];
        self.live_bytes -= size;
        self.spare_slots.push(slot);
        self.push(record, size, slot, false)
    }

    /// Finds what came after each failure.
    fn follow_failures(&mut self) {
        let Trace { events, failures, .. } = &mut self.trace;
        let mut unserved: HashSet<_> = failures.iter().map(|failure| failure.requested_bytes).collect();
        let (mut end, mut allocations) = (events.len(), 0);
        for failure in failures.iter_mut().rev() {
            for event in events[failure.event..end].iter().filter(|event| event.is_alloc) {
                unserved.remove(&event.size);
                allocations += 1;
            }
            (failure.was_served_later, failure.later_allocations) =
                (!unserved.contains(&failure.requested_bytes), allocations);
            end = failure.event;
        }
    }

    /// `None` if nothing was asked for.
    pub(super) fn finish(mut self) -> Option<Trace> {
        if self.trace.times.len() != self.trace.events.len() {
            self.trace.times = Vec::new();
        }
        self.follow_failures();
        let has_requests = self.trace.allocations > 0 || !self.trace.failures.is_empty();
        has_requests.then(|| Trace { streams: self.streams.len().max(1), ..self.trace })
    }
}
