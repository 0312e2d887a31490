//! Matches the frees of a file to its allocations.

use super::{Event, Trace};
use std::collections::HashMap;

pub(super) const MAX_EVENTS: usize = 30_000_000;
const MAX_STREAMS: usize = 4096;
const MAX_BLOCK: u64 = 1 << 47;

/// One line or entry of a file.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub time_us: Option<u64>,
}

#[derive(Default)]
pub(super) struct Builder {
    pub trace: Trace,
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
        if record.size > MAX_BLOCK {
            return Err("a block may be at most 128 TiB");
        } else if record.address == 0 && record.size > 0 {
            self.skip("failed allocations skipped");
            return Ok(());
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

    pub(super) fn finish(mut self, name: String) -> Trace {
        if self.trace.times.len() != self.trace.events.len() {
            self.trace.times = Vec::new();
        }
        Trace { name, streams: self.streams.len(), ..self.trace }
    }
}
