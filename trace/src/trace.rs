//! Traces, whatever their format: allocations and frees in order, and the requests that failed.

use crate::sites::Sites;
use std::collections::BTreeMap;

const LARGEST: usize = 15;
/// A program that allocates this often after a failure has got over it. A few blocks may come as it ends.
const GOES_ON: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Event {
    pub size: usize,
    /// Numbers the block among those that are live. It is used again after the free.
    pub slot: u32,
    pub stream: u16,
    pub is_alloc: bool,
}

/// A request that the recorded program's allocator refused. What the trace does not say is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// The size that was asked for.
    pub requested_bytes: usize,
    /// What the program had at that time.
    pub live_bytes: usize,
    /// What its allocator held.
    pub held_bytes: Option<usize>,
    /// The most that its allocator was allowed to hold.
    pub limit_bytes: Option<usize>,
    /// What the device had free.
    pub free_bytes: Option<usize>,
    /// Whether a request of this size succeeded afterwards.
    pub was_served_later: bool,
    /// How many events came before it.
    pub(crate) event: usize,
    pub(crate) later_allocations: usize,
    pub(crate) stream: u16,
    pub(crate) stack: Option<u32>,
}

impl Failure {
    pub(crate) fn needed_bytes(&self) -> usize {
        self.live_bytes.saturating_add(self.requested_bytes)
    }

    pub(crate) fn has_ended_the_job(&self) -> bool {
        !self.was_served_later && self.later_allocations < GOES_ON
    }

    /// What the device could have given the allocator in all.
    pub(crate) fn reachable_bytes(&self) -> Option<usize> {
        Some(self.held_bytes?.saturating_add(self.free_bytes?))
    }
}

/// The events of one device, from RMM's log, PyTorch's snapshot or umpool's own recording.
#[derive(Debug, Default)]
pub struct Trace {
    pub(crate) name: String,
    /// Every free matches an earlier allocation.
    pub(crate) events: Vec<Event>,
    /// For each event, microseconds from the first. Empty if the file has no usable times.
    pub(crate) times: Vec<u64>,
    pub(crate) slots: usize,
    pub(crate) streams: usize,
    pub(crate) allocations: usize,
    pub(crate) peak_live_bytes: usize,
    /// The event that first reaches the peak.
    pub(crate) peak_event: usize,
    pub(crate) skipped: BTreeMap<&'static str, u64>,
    /// What the recorded program's own allocator held, from each of these events on. Only a snapshot says.
    pub(crate) recorded_held: Vec<(usize, usize)>,
    /// The latest ones, in order.
    pub(crate) failures: Vec<Failure>,
    pub(crate) device_bytes: Option<usize>,
    /// The kind of provider and of memory. Only umpool's own notes say.
    pub(crate) provider: Option<(String, String)>,
    pub(crate) sites: Sites,
}

impl Trace {
    /// The file's name without its extensions, and with the device's number if it has several.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many allocations succeeded.
    pub fn allocations(&self) -> usize {
        self.allocations
    }

    /// The most bytes that were live at once, as requested.
    pub fn peak_live_bytes(&self) -> usize {
        self.peak_live_bytes
    }

    /// What a replay leaves out or mends, in words, and how often.
    pub fn skipped(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.skipped.iter().map(|(&what, &count)| (what, count))
    }

    /// The last request that failed for good or, if each was served later, the last that failed.
    pub fn failure(&self) -> Option<&Failure> {
        self.failures.iter().rfind(|failure| !failure.was_served_later).or(self.failures.last())
    }

    /// The events that allocated the blocks that are live after so many events.
    pub(crate) fn live_after(&self, events: usize) -> impl Iterator<Item = usize> {
        let mut live = vec![None; self.slots];
        for (index, event) in self.events.iter().enumerate().take(events) {
            live[event.slot as usize] = event.is_alloc.then_some(index);
        }
        live.into_iter().flatten()
    }

    pub(crate) fn live_at_peak(&self) -> impl Iterator<Item = usize> {
        self.live_after(self.peak_event + 1)
    }

    /// The same for the largest few, largest first.
    pub(crate) fn largest_at_peak(&self) -> Vec<usize> {
        let mut events: Vec<_> = self.live_at_peak().collect();
        events.sort_unstable_by_key(|&event| (std::cmp::Reverse(self.events[event].size), event));
        events.truncate(LARGEST);
        events
    }

    /// For tests and fuzzers: each free matches a live block, and the totals add up.
    #[doc(hidden)]
    pub fn validate(&self) {
        let (mut sizes, mut live, mut peak) = (vec![None; self.slots], vec![0], 0);
        for (index, event) in self.events.iter().enumerate() {
            let before = std::mem::replace(&mut sizes[event.slot as usize], event.is_alloc.then_some(event.size));
            assert_eq!(before, (!event.is_alloc).then_some(event.size));
            assert!(usize::from(event.stream) < self.streams);
            live.push(if event.is_alloc { live[index] + event.size } else { live[index] - event.size });
            peak = peak.max(live[index + 1]);
        }
        assert_eq!(peak, self.peak_live_bytes);
        assert!(self.failures.iter().all(|failure| failure.live_bytes == live[failure.event]));
        assert!(self.sites.origins().iter().all(|origin| self.events[origin.event as usize].is_alloc));
    }
}
