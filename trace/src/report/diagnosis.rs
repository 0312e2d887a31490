//! Why a request has failed.

use crate::Failure;
use umpool_providers::Bytes;

/// Why a program ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The program asked for more than there was, and no allocator would have got much further.
    TooMuchLive,
    /// There was room, which the allocator could not use.
    Fragmentation,
    /// Another process, or another allocator in this one, had the memory.
    OutsideThePool,
    /// The trace says too little.
    Unknown,
}

/// A failure, on a device whose size may be known.
#[derive(Clone, Copy)]
pub(super) struct Diagnosis<'a> {
    pub failure: &'a Failure,
    pub device_bytes: Option<usize>,
    /// The most that had been live before it.
    pub earlier_peak: usize,
    /// What places that keep growing have gained.
    pub leaked_bytes: usize,
}

impl Diagnosis<'_> {
    /// The most that the allocator could have held.
    pub(super) fn room(&self) -> Option<usize> {
        [self.failure.limit_bytes, self.failure.reachable_bytes(), self.device_bytes].into_iter().flatten().min()
    }

    pub(super) fn outside_bytes(&self) -> Option<usize> {
        Some(self.device_bytes?.saturating_sub(self.failure.reachable_bytes()?))
    }

    /// The cause, and the verdict in words.
    pub(super) fn verdict(&self) -> (Cause, String) {
        let (failure, needed) = (self.failure, self.failure.needed_bytes());
        let Some(room) = self.room() else {
            let verdict = match needed <= self.earlier_peak {
                true => format!(
                    "fragmentation, or memory used outside the pool, since {} had been live before.",
                    Bytes(self.earlier_peak)
                ),
                false => format!(
                    "too much live if the device has less than {}, and otherwise fragmentation or memory used outside the pool. \
                     Give the device's size with --device-size.",
                    Bytes(needed)
                ),
            };
            return (Cause::Unknown, verdict);
        };
        let allowed = [failure.limit_bytes, self.device_bytes].into_iter().flatten().min().unwrap_or(room);
        // The driver's own context is always there, and a leak would have filled any device.
        let usual_outside = (self.device_bytes.unwrap_or(0) / 4).min(2 << 30).max(self.leaked_bytes);
        let unused = room.saturating_sub(failure.live_bytes);
        // Pools round up, and drivers keep some back.
        let is_full = needed > room - room / 100 || self.leaked_bytes > unused;
        match self.outside_bytes() {
            Some(outside) if is_full && needed <= allowed - allowed / 100 && outside > usual_outside => (
                Cause::OutsideThePool,
                format!(
                    "memory used outside the pool. Another process, or another allocator in this one, has {} of the device, \
                     which leaves {}. Without that, the request fits.", Bytes(outside), Bytes(room)
                ),
            ),
            _ if is_full => {
                let bound = if failure.limit_bytes == Some(room) { "the limit is" } else { "there is room for" };
                let unseen = match self.device_bytes.or(failure.limit_bytes) {
                    None => " The trace does not show what others had of the device: give its size with --device-size.",
                    Some(_) if needed <= room => " No allocator would have got much further.",
                    Some(_) => "",
                };
                (Cause::TooMuchLive, format!("too much live. The program needs {}, and {bound} {}.{unseen}", Bytes(needed), Bytes(room)))
            }
            _ if failure.limit_bytes != Some(room) && failure.free_bytes.is_none() => (
                Cause::Unknown,
                format!("fragmentation, or memory used outside the pool. The request fits in the device's {}, and the trace does not say how much of that was free.", Bytes(room)),
            ),
            _ if failure.limit_bytes.is_none() && failure.free_bytes > Some(failure.requested_bytes.saturating_add(64 << 20)) => (
                Cause::Unknown,
                "a limit that the trace does not show, such as PyTorch's memory fraction, since the device had room for the request.".into(),
            ),
            _ => (
                Cause::Fragmentation,
                format!("fragmentation. Of the {} of room, {} was not live, but the allocator could not make one block of it.", Bytes(room), Bytes(unused)),
            ),
        }
    }

    /// What was asked, what was live, what was held, and the device's size.
    pub(super) fn facts(&self) -> [String; 2] {
        let Failure { requested_bytes, live_bytes, held_bytes, limit_bytes, free_bytes, .. } = *self.failure;
        let [asked, live, needed] = [requested_bytes, live_bytes, self.failure.needed_bytes()].map(Bytes);
        let sequel = match (self.failure.was_served_later, self.failure.has_ended_the_job()) {
            (true, _) => " A request of that size was served later.",
            (_, false) => " The program went on without it.",
            _ => "",
        };
        let known = |what: &str, bytes: Option<usize>| {
            bytes.map_or(format!("{what}: not recorded."), |bytes| format!("{what}: {}.", Bytes(bytes)))
        };
        let more =
            [("Free on it", free_bytes), ("Limit", limit_bytes)].into_iter().filter(|(_, bytes)| bytes.is_some());
        let state =
            [("Held by the allocator", held_bytes), ("The device's size", self.device_bytes)].into_iter().chain(more);
        [
            format!("A request for {asked} failed with {live} live: {needed} together.{sequel}"),
            state.map(|(what, bytes)| known(what, bytes)).collect::<Vec<_>>().join(" "),
        ]
    }
}
