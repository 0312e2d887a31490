//! Blocks that cannot simply be freed: they wait for events, graphs, other holders or a clearing. Each is marked in the
//! strategy.
//!
//! Streams given to the ledger are alive: they are attached, or are arguments of the current call.
//!
//! While a capture is announced, another thread may start it, or have an attached stream join it, just after the ledger
//! has asked. So no event is recorded on those streams until it is over.

use super::captures::Captures;
use super::parked::{Owner, Parked};
use crate::epochs::Epoch;
use crate::pool::not_live;
use crate::scope::Watch;
use crate::source::Source;
use crate::strategy::{Request, Strategy};
use crate::token::Token;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use umpool_providers::{Error, Event, Keep, Result, Stream, Streams};

/// How many of a stream's latest frees `retake` looks at.
const RETAKE_DEPTH: usize = 256;

#[derive(Default)]
struct Entry {
    size: usize,
    /// How often the block appears in `queues`, `holds` and `parked`.
    waits: usize,
    freed: bool,
    lent: bool,
    /// Whether `Pool::hold` has been called on it.
    is_shared: bool,
    /// Whether its address goes to `settled`.
    is_watched: bool,
    /// What `Pool::hold` gives out, until the free.
    token: Option<Keep>,
    /// Attached streams whose work up to the free must finish first.
    uses: Vec<Stream>,
    /// Whether it must be parked once it is freed and all its waits are over.
    needs_clearing: bool,
    /// Who may have it again before it is cleared.
    owner: Option<Owner>,
    /// Whether only a clearing can show that work is done which even its owner must wait for.
    is_stray: bool,
    /// The work that its last owner left pending, on the stream that has taken it again.
    earlier_work: Option<(Stream, Arc<dyn Event>)>,
    /// The id of a stream that is known to come after that work or, once it is freed there, after its own.
    follower: Option<u64>,
}

/// Events, each with the block that waits for it.
type Queue = VecDeque<(Arc<dyn Event>, usize)>;

struct Hold {
    token: Option<Watch>,
    /// An attached stream on which a capture has ruled out an event so far.
    unrecorded: Option<Stream>,
    blocks: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<usize, Entry>,
    /// Events in the order of each stream, so that a poll stops at the first that is not done.
    queues: HashMap<Stream, Queue>,
    holds: Vec<Hold>,
    parked: Parked,
    /// Entries for `settle` to look at.
    changed: Vec<usize>,
    /// Watched blocks that are freed, and whose waits are over.
    settled: Vec<usize>,
    pending_bytes: usize,
    pending_blocks: usize,
    /// One owner for each `attach`.
    pub attached: HashMap<Stream, Vec<Option<Keep>>>,
    pub captures: Captures,
}

/// The token, unless this was its last clone, which no weak reference can then bring back.
fn others_keep(token: Keep) -> Option<Keep> {
    let watch = Watch::new(&token);
    drop(token);
    watch.token()
}

/// Puts a stream that is not capturing behind an event that was recorded under the same handle, which may have been
/// another stream's then. Gives the stream's id, if it has one: with that as `known`, the next wait can be left out.
fn follow(event: &dyn Event, known: Option<u64>, stream: Stream, streams: &dyn Streams) -> Result<Option<u64>> {
    // SAFETY: the stream is alive and not capturing.
    unsafe {
        let id = streams.identify(stream).ok();
        if id.is_some() && id == known { Ok(id) } else { event.order_before(stream).map(|()| id) }
    }
}

impl Ledger {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn knows(&self, address: usize) -> bool {
        self.entries.contains_key(&address)
    }

    pub(super) fn is_freed(&self, address: usize) -> bool {
        self.entries.get(&address).is_some_and(|entry| entry.freed)
    }

    /// The bytes and number of freed blocks.
    pub(super) fn pending(&self) -> (usize, usize) {
        (self.pending_bytes, self.pending_blocks)
    }

    fn entry(&mut self, address: usize) -> &mut Entry {
        self.entries.entry(address).or_default()
    }

    /// Gives a live block an entry. `settle` removes it again if nothing is added to it.
    pub(super) fn enter(&mut self, strategy: &impl Strategy, address: usize) -> Result<()> {
        if self.is_freed(address) {
            return Err(not_live(address));
        }
        if !self.knows(address) {
            let size = strategy.mark(address, true)?;
            self.entry(address).size = size;
            self.changed.push(address);
        }
        Ok(())
    }

    pub(super) fn set_lent(&mut self, strategy: &impl Strategy, address: usize, lent: bool) -> Result<()> {
        self.enter(strategy, address)?;
        self.entry(address).lent = lent;
        self.changed.push(address);
        Ok(())
    }

    pub(super) fn watch(&mut self, strategy: &impl Strategy, address: usize) -> Result<()> {
        self.enter(strategy, address).map(|()| self.entry(address).is_watched = true)
    }

    pub(super) fn take_settled(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.settled)
    }

    pub(super) fn token(&mut self, strategy: &impl Strategy, address: usize) -> Result<Keep> {
        self.enter(strategy, address)?;
        self.entry(address).is_shared = true;
        Ok(self.entry(address).token.get_or_insert_with(|| Arc::new(Token::default())).clone())
    }

    /// A block that another process or pool may be using.
    pub(super) fn shared_block(&self) -> Option<usize> {
        self.entries.iter().find(|(_, entry)| entry.is_shared || entry.lent).map(|(&address, _)| address)
    }

    fn add_hold(&mut self, address: usize, token: Option<&Keep>, unrecorded: Option<Stream>) {
        self.entry(address).waits += 1;
        let has_token = |hold: &Hold| match (&hold.token, token) {
            (Some(watch), Some(token)) => watch.is_of(token),
            (watch, token) => watch.is_none() && token.is_none(),
        };
        match self.holds.iter_mut().rev().find(|hold| has_token(hold) && hold.unrecorded == unrecorded) {
            Some(hold) => hold.blocks.push(address),
            None => self.holds.push(Hold { token: token.map(Watch::new), unrecorded, blocks: vec![address] }),
        }
    }

    /// Makes the block wait until `token` is gone.
    pub(super) fn hold(&mut self, address: usize, token: &Keep) {
        self.add_hold(address, Some(token), None);
    }

    /// Keeps the block, once it is freed, from all but `owner` until it is cleared. It keeps an owner that it has.
    pub(super) fn require_clearing(&mut self, address: usize, owner: Option<Owner>) {
        let entry = self.entry(address);
        (entry.needs_clearing, entry.owner) = (true, entry.owner.or(owner));
    }

    /// Makes one of the owner's parked blocks live again.
    pub(super) fn reuse(&mut self, owner: Owner, request: Request) -> Option<usize> {
        let address = self.parked.take(owner, request)?;
        let size = self.entry(address).size;
        *self.entry(address) = Entry { size, needs_clearing: true, owner: Some(owner), ..Entry::default() };
        self.pending_bytes -= size;
        self.pending_blocks -= 1;
        Some(address)
    }

    /// The latest freed blocks that wait for nothing but work on `stream`: each one's size, place in the queue and address.
    fn waiting_for(&self, stream: Stream) -> impl Iterator<Item = (usize, usize, usize)> {
        let queue = self.queues.get(&stream).filter(|_| !self.captures.are_announced());
        let latest = queue.into_iter().flat_map(|queue| queue.iter().enumerate().rev().take(RETAKE_DEPTH));
        latest.filter_map(|(index, &(_, address))| {
            let entry = self.entries.get(&address)?;
            let is_plain = entry.freed && entry.waits == 1 && !entry.needs_clearing && !entry.is_watched;
            is_plain.then_some((entry.size, index, address))
        })
    }

    /// Whether one of those is too small by less than half, as happens when a loop's sizes change.
    pub(super) fn is_outgrown_by(&self, size: usize, stream: Stream) -> bool {
        self.waiting_for(stream).any(|block| (size / 2 + 1..size).contains(&block.0))
    }

    /// Makes the smallest of them that suits the request live again. It is at most twice the size asked for.
    pub(super) fn retake(&mut self, request: Request, stream: Stream, streams: &dyn Streams) -> Result<Option<usize>> {
        let sizes = request.size..=2 * (request.last_byte() + 1);
        let best =
            self.waiting_for(stream).filter(|block| sizes.contains(&block.0) && block.2 % request.align == 0).min();
        let Some(((size, index, address), queue)) = best.zip(self.queues.get_mut(&stream)) else { return Ok(None) };
        let event = queue[index].0.clone();
        // SAFETY: the stream is alive.
        let None = unsafe { streams.capture(stream) }? else { return Ok(None) };
        let follower = follow(&*event, self.entries[&address].follower, stream, streams)?;
        queue.remove(index);
        *self.entry(address) = Entry { size, earlier_work: Some((stream, event)), follower, ..Entry::default() };
        self.pending_bytes -= size;
        self.pending_blocks -= 1;
        Ok(Some(address))
    }

    pub(super) fn last_parked(&self) -> Option<Epoch> {
        self.parked.last_epoch()
    }

    pub(super) fn record_use(&mut self, address: usize, stream: Stream, streams: &dyn Streams) -> Result<()> {
        // SAFETY: the stream is alive.
        let is_capturing = self.captures.are_announced() && unsafe { streams.capture(stream) }?.is_some();
        if is_capturing || !self.attached.contains_key(&stream) {
            return self.wait_for(address, stream, streams);
        }
        let uses = &mut self.entry(address).uses;
        if !uses.contains(&stream) {
            uses.push(stream);
        }
        Ok(())
    }

    /// Makes the block wait for the work now queued on `stream`, and for the graph that it is capturing.
    pub(super) fn wait_for(&mut self, address: usize, stream: Stream, streams: &dyn Streams) -> Result<()> {
        // SAFETY: the stream is alive.
        let capture = unsafe { streams.capture(stream) }?;
        let scope = capture.map(|id| self.captures.scope(id, stream, streams)).transpose()?;
        let (token, is_attached) = (scope.as_ref().map(|scope| &scope.0), self.attached.contains_key(&stream));
        if is_attached && (token.is_some() || self.captures.are_announced()) {
            self.add_hold(address, token, Some(stream));
        } else if token.is_some() || self.captures.is_announced_on(stream) {
            // A bare stream may be gone by the time that it could take an event.
            token.into_iter().for_each(|token| self.hold(address, token));
            (self.entry(address).needs_clearing, self.entry(address).is_stray) = (true, true);
        } else {
            // On the stream that has taken the block again, one event can stand for both owners' work.
            let earlier = self.entry(address).earlier_work.clone().filter(|earlier| earlier.0 == stream);
            let known = self.entry(address).follower;
            let follower = earlier.map(|(_, event)| follow(&*event, known, stream, streams)).transpose()?;
            self.record(&[address], stream, streams)?;
            if let Some(follower) = follower {
                (self.entry(address).earlier_work, self.entry(address).follower) = (None, follower);
            }
        }
        Ok(())
    }

    /// Makes the blocks wait for the work now queued on a stream that is not capturing.
    fn record(&mut self, blocks: &[usize], stream: Stream, streams: &dyn Streams) -> Result<()> {
        self.poll_events()?;
        // SAFETY: the stream is alive and not capturing.
        if !unsafe { streams.is_idle(stream) }? {
            // SAFETY: as above.
            let event: Arc<dyn Event> = unsafe { streams.record(stream) }?.into();
            blocks.iter().for_each(|&address| self.enqueue(address, stream, event.clone()));
        }
        Ok(())
    }

    fn enqueue(&mut self, address: usize, stream: Stream, event: Arc<dyn Event>) {
        self.entry(address).follower = None;
        self.queues.entry(stream).or_default().push_back((event, address));
        self.entry(address).waits += 1;
    }

    /// Makes the block wait for the work from before the capture on `stream` or, given none, before each capture.
    /// Says whether there is an event for that.
    pub(super) fn wait_for_earlier_work(&mut self, address: usize, stream: Option<Stream>) -> Result<bool> {
        let work = self.captures.earlier_work(stream);
        for (stream, event) in &work {
            (!event.is_done()?).then(|| self.enqueue(address, *stream, event.clone()));
        }
        Ok(!work.is_empty())
    }

    pub(super) fn check_freeable(&mut self, address: usize) -> Result<()> {
        match self.entry(address) {
            Entry { freed: true, .. } => Err(not_live(address)),
            Entry { lent: true, .. } => Err(Error::pointer(address, "belongs to a pool that is nested in this one")),
            _ => Ok(()),
        }
    }

    /// Takes the free of a block that has an entry.
    pub(super) fn free(&mut self, address: usize, streams: Option<&dyn Streams>) -> Result<()> {
        self.check_freeable(address)?;
        while let (Some(&stream), Some(streams)) = (self.entry(address).uses.last(), streams) {
            self.wait_for(address, stream, streams)?;
            self.entry(address).uses.pop();
        }
        if let Some(token) = self.entry(address).token.take().and_then(others_keep) {
            token.downcast_ref().into_iter().for_each(Token::note_free);
            self.hold(address, &token);
        }
        if let Some((stream, event)) = self.entry(address).earlier_work.take() {
            self.enqueue(address, stream, event);
        }
        self.entry(address).freed = true;
        self.pending_bytes += self.entry(address).size;
        self.pending_blocks += 1;
        self.changed.push(address);
        Ok(())
    }

    /// Like `free`, but it leaves the events for `poll` to record. So, as in PyTorch, a use from before a capture waits
    /// only for its end, and not for its graph.
    pub(super) fn free_to_owner(&mut self, address: usize) -> Result<()> {
        for stream in std::mem::take(&mut self.entry(address).uses) {
            self.add_hold(address, None, Some(stream));
        }
        self.free(address, None)
    }

    /// Records all that is still to be recorded on a stream that is not capturing, and is about to be detached.
    pub(super) fn finish_with(&mut self, stream: Stream, streams: &dyn Streams) -> Result<()> {
        let users = self.entries.iter().filter(|(_, entry)| entry.uses.contains(&stream));
        for address in users.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.record(&[address], stream, streams)?;
            self.entry(address).uses.retain(|&used| used != stream);
            self.changed.push(address);
        }
        (0..self.holds.len()).try_for_each(|index| match self.holds[index].unrecorded == Some(stream) {
            true => self.record_late(index, stream, streams),
            false => Ok(()),
        })
    }

    /// Records the event that a capture ruled out.
    fn record_late(&mut self, index: usize, stream: Stream, streams: &dyn Streams) -> Result<()> {
        self.record(&self.holds[index].blocks.clone(), stream, streams)?;
        self.holds[index].unrecorded = None;
        Ok(())
    }

    fn end_wait(&mut self, address: usize) {
        self.entry(address).waits -= 1;
        self.changed.push(address);
    }

    fn poll_events(&mut self) -> Result<()> {
        let mut queues = std::mem::take(&mut self.queues);
        let polled = queues.values_mut().try_for_each(|queue| {
            while let Some((_, address)) = match queue.front() {
                Some((event, _)) if event.is_done()? => queue.pop_front(),
                _ => None,
            } {
                self.end_wait(address);
            }
            Ok(())
        });
        queues.retain(|_, queue| !queue.is_empty());
        self.queues = queues;
        polled
    }

    /// Ends the waits that are over.
    pub(super) fn poll(&mut self, source: &Source) -> Result<()> {
        for index in (0..self.holds.len()).rev() {
            if !self.holds[index].token.as_ref().is_none_or(Watch::is_gone) {
                continue;
            }
            if let Some((stream, streams)) = self.holds[index].unrecorded.zip(source.provider.streams()) {
                // SAFETY: an attached stream is alive.
                if self.captures.are_announced() || !matches!(unsafe { streams.capture(stream) }, Ok(None)) {
                    continue;
                }
                self.record_late(index, stream, streams)?;
            }
            self.holds.swap_remove(index).blocks.into_iter().for_each(|address| self.end_wait(address));
        }
        if self.parked.last_epoch().is_some() {
            source.epochs.poll()?;
            while let Some(address) = self.parked.take_cleared(source.epochs.cleared()) {
                self.end_wait(address);
            }
        }
        self.poll_events()
    }

    pub(super) fn events_of_freed_blocks(&self) -> Vec<Arc<dyn Event>> {
        self.queues
            .values()
            .flatten()
            .filter(|(_, address)| self.is_freed(*address))
            .map(|(event, _)| event.clone())
            .collect()
    }

    /// Of the entries that wait for nothing, parks those that need it, and removes the rest. Frees those of the rest
    /// that their owners have freed.
    pub(super) fn settle(&mut self, strategy: &impl Strategy) {
        let mut changed = std::mem::take(&mut self.changed);
        changed.retain(|&address| {
            let is_idle =
                |entry: &&mut Entry| entry.waits == 0 && !entry.lent && entry.token.is_none() && entry.uses.is_empty();
            let Some(entry) = self.entries.get_mut(&address).filter(is_idle) else { return false };
            let Entry { freed, size, .. } = *entry;
            if (entry.is_watched || entry.earlier_work.is_some()) && !freed {
                return false;
            }
            self.settled.extend(std::mem::take(&mut entry.is_watched).then_some(address));
            if entry.needs_clearing {
                if freed {
                    (entry.needs_clearing, entry.waits) = (false, 1);
                    let owner = entry.owner.filter(|_| !entry.is_stray);
                    self.parked.insert(address, size, owner, strategy.source().epochs.stamp());
                }
                return false;
            }
            let _ = strategy.mark(address, false);
            if freed {
                // If the provider fails to take the block back, the next call tries again.
                if strategy.free(address).is_err() && strategy.mark(address, true).is_ok() {
                    return true;
                }
                self.pending_bytes -= size;
                self.pending_blocks -= 1;
            }
            self.entries.remove(&address);
            false
        });
        self.changed = changed;
    }
}
