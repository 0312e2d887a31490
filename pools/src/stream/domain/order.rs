//! What is known of the work on a domain's streams.
//!
//! One clock counts frees and waits. Each stream's front has a track: its last tick, the last that is known to be done,
//! and events in between. A wait is a tick too, so whoever comes after a stream's last tick comes after all that it has
//! waited for.
//!
//! Streams given to this module are alive: they are attached, or are arguments of the current call.
//!
//! While a capture is announced, another thread may start it, or have an attached stream join it, just after the pool
//! has asked. So no event is recorded on those streams until it is over, and their new frees go to nobody else.

use crate::ids::Id;
use crate::stream::terms::{FrontId, Tick, Work};
use std::collections::VecDeque;
use std::sync::Arc;
use umpool_providers::{Error, Event, Provider, Result, Stream, Streams};

/// The oldest is kept because it finishes first, and the newest because they cover the most.
const MAX_EVENTS: usize = 4;

#[derive(Default)]
struct Track {
    last: Tick,
    done: Tick,
    /// Its stream, if that is attached. Otherwise the last event covers every tick.
    attached: Option<Stream>,
    /// Each with the last tick that it covers, oldest first.
    events: VecDeque<(Tick, Arc<dyn Event>)>,
    /// Some of the work that it has waited for, placed by the other front's id.
    followed: [Work; 8],
}

/// How a stream came to be after some work.
pub(super) enum Followed {
    Already,
    By(Arc<dyn Event>),
    /// It did not: a capture rules out the event.
    Not,
}

pub(super) struct Order {
    clock: Tick,
    tracks: Vec<Track>,
    /// The streams on which captures are announced.
    announced: Vec<Stream>,
    provider: Arc<dyn Provider>,
}

pub(in crate::stream) fn streams_of(provider: &dyn Provider) -> Result<&dyn Streams> {
    provider.streams().ok_or_else(|| Error::unsupported("this provider has no streams"))
}

impl Track {
    fn push(&mut self, tick: Tick, event: Box<dyn Event>) {
        (self.events.len() == MAX_EVENTS).then(|| self.events.remove(1));
        self.events.push_back((tick, event.into()));
    }

    fn first_cover(&self, tick: Tick) -> Option<(Tick, Arc<dyn Event>)> {
        self.events.iter().find(|(covered, _)| *covered >= tick).cloned()
    }

    /// Records an event on an attached stream that is not capturing, unless its ticks are covered or done.
    fn cover(&mut self, streams: &dyn Streams) -> Result<()> {
        if let Some(stream) = self.attached.filter(|_| self.last > self.done && self.first_cover(self.last).is_none()) {
            // SAFETY: an attached stream is alive, and callers have seen that it is not capturing.
            self.push(self.last, unsafe { streams.record(stream) }?);
        }
        Ok(())
    }
}

impl Order {
    pub(super) fn new(provider: Arc<dyn Provider>) -> Self {
        Self { clock: Tick::default(), tracks: Vec::new(), announced: Vec::new(), provider }
    }

    /// Takes over the announced captures of another domain of the same pool.
    pub(super) fn expect_like(&mut self, other: &Self) {
        self.announced.clone_from(&other.announced);
    }

    /// Starts a new front's track. An earlier front with that id has no work left, so all earlier ticks are done.
    pub(super) fn open(&mut self, front: FrontId, attached: Option<Stream>) {
        self.tracks.resize_with(self.tracks.len().max(front.index() + 1), Track::default);
        self.tracks[front.index()] = Track { last: self.clock, done: self.clock, attached, ..Track::default() };
    }

    pub(super) fn now(&self) -> Tick {
        self.clock
    }

    /// Notes a free on a stream. Unless the stream is attached, `record` must have come just before.
    #[inline(always)]
    pub(super) fn tick(&mut self, front: FrontId) -> Tick {
        self.clock = self.clock.next();
        self.tracks[front.index()].last = self.clock;
        self.clock
    }

    /// All that a front's stream has freed or waited for so far.
    #[inline]
    pub(super) fn all_of(&self, front: FrontId) -> Work {
        Work { front, until: self.tracks[front.index()].last }
    }

    /// Records the event for the next `tick` of a bare stream, which may be gone by the time that one is wanted.
    #[inline(always)]
    pub(super) fn record(&mut self, front: FrontId, stream: Stream) -> Result<()> {
        let (track, tick) = (&mut self.tracks[front.index()], self.clock.next());
        if track.attached.is_some() {
            return Ok(());
        }
        // SAFETY: the stream is alive and not capturing, and a track has only events of its own stream.
        unsafe {
            if let Some((covered, newest)) = track.events.get_mut(MAX_EVENTS - 1)
                && Arc::get_mut(newest).map_or(Ok(false), |newest| newest.record_again(stream))?
            {
                *covered = tick;
            } else {
                track.push(tick, streams_of(&*self.provider)?.record(stream)?);
            }
        }
        Ok(())
    }

    /// Whether the work is known to be done. This asks nobody.
    pub(super) fn is_done(&self, work: Work) -> bool {
        let track = &self.tracks[work.front.index()];
        track.done >= work.until.min(track.last)
    }

    /// Whether `taker`'s stream is known to come after the work.
    pub(super) fn is_after(&self, taker: FrontId, work: Work) -> bool {
        let followed = &self.tracks[taker.index()].followed;
        let known = followed[work.front.index() % followed.len()];
        taker == work.front || known.front == work.front && known.until >= work.until || self.is_done(work)
    }

    /// The front's attached stream, if it has work left and may be called now.
    fn callable(&self, front: FrontId, streams: &dyn Streams) -> Option<Stream> {
        let track = &self.tracks[front.index()];
        let stream = track.attached.filter(|_| track.last > track.done && !self.expects_captures())?;
        // SAFETY: an attached stream is alive. An error here means that another stream's capture rules out its use.
        matches!(unsafe { streams.capture(stream) }, Ok(None)).then_some(stream)
    }

    /// Learns what is done of a front's work, without waiting, and sees that the rest will be known.
    pub(super) fn poll(&mut self, front: FrontId) -> Result<()> {
        let track = &mut self.tracks[front.index()];
        while let Some((tick, event)) = track.events.front() {
            if !event.is_done()? {
                break;
            }
            track.done = *tick;
            track.events.pop_front();
        }
        let Some(streams) = self.provider.streams() else { return Ok(()) };
        let Some(stream) = self.callable(front, streams) else { return Ok(()) };
        let track = &mut self.tracks[front.index()];
        // SAFETY: the stream is alive and not capturing.
        if unsafe { streams.is_idle(stream) }? {
            track.done = track.last;
            track.events.clear();
        }
        track.cover(streams)
    }

    /// Whether the work is done, asking the driver if need be.
    pub(super) fn ask_if_done(&mut self, work: Work) -> Result<bool> {
        Ok(self.is_done(work) || self.poll(work.front).map(|()| self.is_done(work))?)
    }

    fn poll_all(&mut self) -> Result<()> {
        (0..self.tracks.len()).try_for_each(|front| self.poll(FrontId::at(front)))
    }

    /// An event for each stream that covers all its ticks so far, as far as captures allow.
    pub(super) fn last_events(&mut self) -> Result<Vec<Arc<dyn Event>>> {
        self.poll_all()?;
        Ok(self.tracks.iter().filter_map(|track| Some(track.events.back()?.1.clone())).collect())
    }

    /// The first event that covers the work, which is recorded now if there is none and captures allow it.
    fn cover(&mut self, Work { front, until }: Work) -> Result<Option<(Tick, Arc<dyn Event>)>> {
        let streams = streams_of(&*self.provider)?;
        if self.tracks[front.index()].first_cover(until).is_none() && self.callable(front, streams).is_some() {
            self.tracks[front.index()].cover(streams)?;
        }
        Ok(self.tracks[front.index()].first_cover(until))
    }

    /// Marks the end of an attached stream's turn, while another runs. Gives its work up to the mark before, if any.
    pub(super) fn mark_turn(&mut self, front: FrontId) -> Result<Option<Work>> {
        self.cover(self.all_of(front))?;
        let track = &self.tracks[front.index()];
        let earlier = track.events.iter().rfind(|(tick, _)| *tick < track.last && track.attached.is_some());
        Ok(earlier.map(|&(until, _)| Work { front, until }))
    }

    /// Makes `stream`, which is `taker`'s, wait on the device for the work.
    pub(super) fn follow(&mut self, taker: FrontId, stream: Stream, work: Work) -> Result<Followed> {
        if self.is_after(taker, work) {
            return Ok(Followed::Already);
        }
        let Some((until, event)) = self.cover(work)? else { return Ok(Followed::Not) };
        // SAFETY: the stream is alive, and callers have seen that it is not capturing.
        unsafe { event.order_before(stream) }?;
        self.record(taker, stream)?;
        self.tick(taker);
        let followed = &mut self.tracks[taker.index()].followed;
        followed[work.front.index() % followed.len()] = Work { until, ..work };
        Ok(Followed::By(event))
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
        self.poll_all().map(|()| self.announced.push(stream))
    }

    pub(super) fn end_capture(&mut self, stream: Stream) {
        self.announced.retain(|&known| known != stream);
    }

    pub(super) fn attach(&mut self, front: FrontId, stream: Stream) {
        self.tracks[front.index()].attached = Some(stream);
    }

    /// For a stream that is not capturing, and that no other thread can bring into a capture meanwhile.
    pub(super) fn detach(&mut self, front: FrontId) -> Result<()> {
        let track = &mut self.tracks[front.index()];
        track.cover(streams_of(&*self.provider)?).map(|()| track.attached = None)
    }

    /// Checks that events are in order, and that a bare stream's cover all its work.
    pub(super) fn validate(&self) {
        for track in &self.tracks {
            assert!(track.events.iter().is_sorted_by_key(|(tick, _)| *tick) && track.events.len() <= MAX_EVENTS);
            assert!(track.done <= track.last && track.last <= self.clock);
            assert!(track.attached.is_some() || track.done == track.last || track.first_cover(track.last).is_some());
        }
    }
}
