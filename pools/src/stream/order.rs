//! What is known of the order between streams.
//!
//! One clock counts frees. A hole remembers the streams that freed parts of it and the latest of those frees. Each
//! taker remembers, for each stream, the last free that it comes after. So one wait covers every earlier free.
//!
//! Streams given to this module are alive: they are attached, or are arguments of the current call.
//!
//! While a capture is announced, another thread may start it, or have an attached stream join it, just after the pool
//! has asked. So no event is recorded on those streams until it is over, and their new frees go to nobody else.

use super::stalls::Stalls;
use crate::epochs::Epoch;
use crate::fit::{LaneId, Tag};
use std::collections::VecDeque;
use std::sync::Arc;
use umpool_providers::{Event, Provider, Result, Stream, Streams};

/// Streams are followed in slots, which number one bit of a mask each. A slot is also a lane and an owner.
pub(super) const SLOTS: usize = 64;
/// The taker that waits for nothing, and so comes only after work that is done.
pub(super) const HOST: LaneId = SLOTS as LaneId;
const MAX_EVENTS: usize = 4;

/// The work that may still be using some memory: that of `streams`, up to their frees at `time` or before, and
/// that of every stream up to the end of `epoch`. Only an owner-stream free sets an epoch.
#[derive(Clone, Copy, Default)]
pub(super) struct Pending {
    streams: u64,
    time: u64,
    epoch: Epoch,
}

impl Pending {
    #[inline(always)]
    pub(super) fn until(epoch: Epoch) -> Self {
        Self { epoch, ..Self::default() }
    }

    pub(super) fn epoch(self) -> Epoch {
        self.epoch
    }
}

impl Tag for Pending {
    #[inline(always)]
    fn merge(self, other: Self) -> Self {
        Self {
            streams: self.streams | other.streams,
            time: self.time.max(other.time),
            epoch: self.epoch.max(other.epoch),
        }
    }
}

fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(bit)
    })
}

struct Slot {
    /// The driver's id for the stream.
    id: u64,
    /// Events with the time of the last free that each covers, oldest first. A bare stream's last covers them all.
    events: VecDeque<(u64, Arc<dyn Event>)>,
    /// Rises with each wait and falls with time.
    strain: u64,
    strained_at: u64,
}

pub(super) struct Order {
    clock: u64,
    /// The streams that appear in another taker's `after_all`.
    settled: u64,
    /// For each taker, the streams of which it comes after every free.
    after_all: [u64; SLOTS + 1],
    last_free: [u64; SLOTS],
    /// For each taker and stream, the last free that it comes after.
    after: Box<[[u64; SLOTS]; SLOTS + 1]>,
    slots: Vec<Slot>,
    attached: Vec<(Stream, LaneId)>,
    /// The streams on which captures are announced.
    announced: Vec<Stream>,
    provider: Arc<dyn Provider>,
    pub waits: u64,
    pub stalls: Stalls,
}

impl Order {
    pub(super) fn new(provider: Arc<dyn Provider>, counts_stalls: bool) -> Self {
        Self {
            clock: 0,
            settled: 0,
            after_all: std::array::from_fn(|taker| 1u64.checked_shl(taker as u32).unwrap_or(0)),
            last_free: [0; _],
            after: Box::new([[0; _]; _]),
            slots: Vec::new(),
            attached: Vec::new(),
            announced: Vec::new(),
            stalls: Stalls::new(provider.streams().filter(|_| counts_stalls).map(Streams::event_delay)),
            provider,
            waits: 0,
        }
    }

    pub(super) fn clock(&self) -> u64 {
        self.clock
    }

    pub(super) fn slots(&self) -> LaneId {
        self.slots.len() as LaneId
    }

    /// Every slot, in use or not, starting with the one that freed last.
    pub(super) fn slots_by_recency(&self) -> [usize; SLOTS] {
        let mut slots = std::array::from_fn(|slot| slot);
        slots.sort_by_key(|&slot| std::cmp::Reverse(self.last_free[slot]));
        slots
    }

    #[inline]
    pub(super) fn attached_slot(&self, stream: Stream) -> Option<LaneId> {
        self.attached.iter().find(|(known, _)| *known == stream).map(|&(_, slot)| slot)
    }

    fn attached_stream(&self, slot: usize) -> Option<Stream> {
        self.attached.iter().find(|&&(_, known)| known as usize == slot).map(|&(stream, _)| stream)
    }

    /// Notes a free on a stream. Unless the stream is attached, `record` must have come just before.
    #[inline(always)]
    pub(super) fn tick(&mut self, slot: LaneId) -> Pending {
        let (slot, bit) = (slot as usize % SLOTS, 1 << (slot as usize % SLOTS));
        self.clock += 1;
        self.last_free[slot] = self.clock;
        if self.settled & bit != 0 {
            self.unsettle(slot);
        }
        Pending { streams: bit, time: self.clock, epoch: Epoch::default() }
    }

    #[cold]
    fn unsettle(&mut self, slot: usize) {
        self.settled &= !(1 << slot);
        self.after_all.iter_mut().for_each(|mask| *mask &= !(1 << slot));
        self.after_all[slot] |= 1 << slot;
    }

    /// All that an owner has freed or waited for so far.
    pub(super) fn all_of(&self, owner: LaneId) -> Pending {
        self.last_free.get(owner as usize).map_or_else(Pending::default, |&time| Pending {
            streams: 1 << owner,
            time,
            epoch: Epoch::default(),
        })
    }

    /// Whether `taker`, a slot or the host, is known to come after this work.
    #[inline(always)]
    pub(super) fn is_after(&mut self, taker: LaneId, work: Pending) -> bool {
        work.streams & !self.after_all[taker as usize] == 0 || self.ahead_of(taker, work) == 0
    }

    /// The streams in `work` that `taker` does not come after.
    #[inline(never)]
    fn ahead_of(&mut self, taker: LaneId, work: Pending) -> u64 {
        let (taker, mut ahead) = (taker as usize, 0);
        for slot in bits(work.streams & !self.after_all[taker]) {
            let known = self.after[taker][slot].max(self.after[HOST as usize][slot]);
            if known >= self.last_free[slot] {
                self.after_all[taker] |= 1 << slot;
                self.settled |= 1 << slot;
            } else if known < work.time {
                ahead |= 1 << slot;
            }
        }
        ahead
    }

    fn push_event(&mut self, slot: usize, time: u64, event: Box<dyn Event>) {
        let events = &mut self.slots[slot].events;
        // Old events are kept because they finish first.
        events.truncate(MAX_EVENTS - 1);
        events.push_back((time, event.into()));
    }

    /// Records the event for the next `tick` of a bare stream, which may be gone by the time one is wanted.
    pub(super) fn record(&mut self, slot: LaneId, stream: Stream, streams: &dyn Streams) -> Result<()> {
        if self.attached_stream(slot as usize).is_none() {
            // SAFETY: the stream is alive, and callers have seen that it is not capturing.
            self.push_event(slot as usize, self.clock + 1, unsafe { streams.record(stream) }?);
        }
        Ok(())
    }

    /// Makes sure that the slot's frees are covered by an event or known to be done, unless a capture is in the way.
    fn cover(&mut self, slot: usize, streams: &dyn Streams, ask_if_idle: bool) -> Result<()> {
        if self.expects_captures() { Ok(()) } else { self.cover_now(slot, streams, ask_if_idle) }
    }

    /// For a stream that no other thread can bring into a capture meanwhile.
    fn cover_now(&mut self, slot: usize, streams: &dyn Streams, ask_if_idle: bool) -> Result<()> {
        let (last, done) = (self.last_free[slot], self.after[HOST as usize][slot]);
        let covered = self.slots[slot].events.back().map_or(done, |&(time, _)| time.max(done));
        let Some(stream) = self.attached_stream(slot).filter(|_| last > if ask_if_idle { done } else { covered })
        else {
            return Ok(());
        };
        // SAFETY: an attached stream is alive. An error here means that another stream's capture rules out its use.
        unsafe {
            if !matches!(streams.capture(stream), Ok(None)) {
                return Ok(());
            }
            if ask_if_idle && streams.is_idle(stream)? {
                self.after[HOST as usize][slot] = last;
                self.slots[slot].events.clear();
            } else if last > covered {
                self.push_event(slot, last, streams.record(stream)?);
            }
        }
        Ok(())
    }

    fn poll_slot(&mut self, slot: usize, streams: &dyn Streams) -> Result<()> {
        while let Some((time, event)) = self.slots[slot].events.front() {
            if !event.is_done()? {
                break;
            }
            self.after[HOST as usize][slot] = *time;
            self.slots[slot].events.pop_front();
        }
        self.cover(slot, streams, true)
    }

    /// Learns what is done on these streams, without waiting.
    fn poll_streams(&mut self, mask: u64) -> Result<()> {
        let provider = self.provider.clone();
        provider.streams().map_or(Ok(()), |streams| bits(mask).try_for_each(|slot| self.poll_slot(slot, streams)))
    }

    pub(super) fn poll(&mut self) -> Result<()> {
        self.poll_streams(u64::MAX.checked_shr((SLOTS - self.slots.len()) as u32).unwrap_or(0))
    }

    /// Whether this work is done, asking the driver if need be.
    pub(super) fn is_done(&mut self, work: Pending) -> Result<bool> {
        let ahead = self.ahead_of(HOST, work);
        Ok(ahead == 0 || self.poll_streams(ahead).map(|()| self.is_after(HOST, work))?)
    }

    /// An event for each stream that covers all its frees so far.
    pub(super) fn last_events(&mut self) -> Result<Vec<Arc<dyn Event>>> {
        self.poll()?;
        Ok(self.slots.iter().filter_map(|slot| Some(slot.events.back()?.1.clone())).collect())
    }

    /// Makes `stream`, which has `slot`, wait on the device for `work`. Gives `false` if a capture is in the way.
    pub(super) fn wait(&mut self, slot: LaneId, stream: Stream, work: Pending) -> Result<bool> {
        let (ahead, provider) = (self.ahead_of(slot, work), self.provider.clone());
        let Some(streams) = provider.streams().filter(|_| ahead != 0) else { return Ok(true) };
        let mut reached = Vec::new();
        for other in bits(ahead) {
            let needed = work.time.min(self.last_free[other]);
            let first_cover = |slot: &Slot| slot.events.iter().find(|(time, _)| *time >= needed).cloned();
            if first_cover(&self.slots[other]).is_none() {
                self.cover(other, streams, false)?;
            }
            let Some((time, event)) = first_cover(&self.slots[other]) else { return Ok(false) };
            if reached.is_empty() {
                self.stalls.note_wait(&event)?;
            }
            // SAFETY: the stream is alive, and callers have seen that it is not capturing.
            unsafe { event.order_before(stream) }?;
            reached.push((other, time));
        }
        // Whoever comes after this stream's next free must also come after these waits.
        self.record(slot, stream, streams)?;
        self.tick(slot);
        self.waits += reached.len() as u64;
        self.add_strain(slot);
        reached.into_iter().for_each(|(other, time)| self.after[slot as usize][other] = time);
        Ok(true)
    }

    fn add_strain(&mut self, slot: LaneId) {
        /// A wait costs about as much as this many calls.
        const WAIT: u64 = 64;
        let slot = &mut self.slots[slot as usize];
        slot.strain = slot.strain.saturating_sub(self.clock - slot.strained_at) + WAIT;
        slot.strained_at = self.clock;
    }

    /// Whether the stream has lately spent more on waits than on all else.
    pub(super) fn is_strained(&self, slot: LaneId) -> bool {
        self.slots[slot as usize].strain > 1024
    }

    /// The slot of a stream that is not capturing; `None` if it is about to, or if all slots are taken by streams that
    /// are attached or busy.
    pub(super) fn slot_of(&mut self, stream: Stream, streams: &dyn Streams) -> Result<Option<LaneId>> {
        if self.is_announced_on(stream) {
            return Ok(None);
        } else if let Some(slot) = self.attached_slot(stream) {
            return Ok(Some(slot));
        }
        // SAFETY: the stream is alive and not capturing.
        let id = unsafe { streams.identify(stream) }?;
        if let Some(slot) = self.slots.iter().position(|slot| slot.id == id) {
            return Ok(Some(slot as LaneId));
        }
        let fresh = Slot { id, events: VecDeque::new(), strain: 0, strained_at: 0 };
        if self.slots.len() < SLOTS {
            self.slots.push(fresh);
            return Ok(Some(self.slots() - 1));
        }
        self.poll()?;
        // All that an idle stream has freed or waited for is done, so the next one may inherit its memory.
        let idle =
            (0..SLOTS).filter(|&slot| self.slots[slot].events.is_empty() && self.attached_stream(slot).is_none());
        let Some(slot) = idle.min_by_key(|&slot| self.last_free[slot]) else { return Ok(None) };
        (self.slots[slot], self.after[slot], self.after_all[slot]) = (fresh, [0; _], 1 << slot);
        Ok(Some(slot as LaneId))
    }

    #[inline(always)]
    pub(super) fn expects_captures(&self) -> bool {
        !self.announced.is_empty()
    }

    pub(super) fn is_announced_on(&self, stream: Stream) -> bool {
        self.announced.contains(&stream)
    }

    pub(super) fn begin_capture(&mut self, stream: Stream) -> Result<()> {
        // This is the last chance to cover the attached streams' frees.
        self.poll().map(|()| self.announced.push(stream))
    }

    pub(super) fn end_capture(&mut self, stream: Stream) {
        self.announced.retain(|&known| known != stream);
    }

    pub(super) fn attach(&mut self, stream: Stream, streams: &dyn Streams) -> Result<()> {
        let slot = self.slot_of(stream, streams)?;
        self.attached.extend(slot.map(|slot| (stream, slot)));
        Ok(())
    }

    pub(super) fn detach(&mut self, stream: Stream, streams: &dyn Streams) -> Result<()> {
        self.attached_slot(stream).map_or(Ok(()), |slot| self.cover_now(slot as usize, streams, false))?;
        self.attached.retain(|(known, _)| *known != stream);
        Ok(())
    }
}
