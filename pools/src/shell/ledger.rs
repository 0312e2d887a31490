//! Blocks that cannot simply be freed: they wait for events, graphs or other holders. Each is marked in the strategy.
//!
//! Streams given to the ledger are alive: they are attached, or are arguments of the current call.

use super::captures::Captures;
use crate::pool::not_live;
use crate::scope::Watch;
use crate::strategy::Strategy;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use umpool_providers::{Error, Event, Keep, Result, Stream, Streams};

#[derive(Default)]
struct Entry {
    size: usize,
    /// How often the block appears in `queues`, `holds` and `strays`.
    waits: usize,
    freed: bool,
    lent: bool,
    /// What `Pool::hold` gives out, until the free.
    token: Option<Keep>,
    /// Attached streams whose work up to the free must finish first.
    uses: Vec<Stream>,
}

/// Events, each with the block that waits for it.
type Queue = VecDeque<(Arc<dyn Event>, usize)>;

struct Hold {
    token: Watch,
    /// A stream that was capturing, so that no event could be recorded for its earlier work.
    unrecorded: Option<Stream>,
    /// Whether that stream has been attached ever since, and so is still the same stream.
    is_attached: bool,
    blocks: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<usize, Entry>,
    /// Events in the order of each stream, so that a poll stops at the first that is not done.
    queues: HashMap<Stream, Queue>,
    holds: Vec<Hold>,
    /// Blocks that wait for a stream that can no longer be named.
    strays: Vec<usize>,
    /// Entries for `settle` to look at.
    changed: Vec<usize>,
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

    pub(super) fn token(&mut self, strategy: &impl Strategy, address: usize) -> Result<Keep> {
        self.enter(strategy, address)?;
        Ok(self.entry(address).token.get_or_insert_with(|| Arc::new(())).clone())
    }

    pub(super) fn hold(&mut self, address: usize, token: &Keep, unrecorded: Option<Stream>) {
        self.entry(address).waits += 1;
        match self.holds.iter_mut().rev().find(|hold| hold.token.is_of(token) && hold.unrecorded == unrecorded) {
            Some(hold) => hold.blocks.push(address),
            None => {
                let is_attached = unrecorded.is_some_and(|stream| self.attached.contains_key(&stream));
                self.holds.push(Hold { token: Watch::new(token), unrecorded, is_attached, blocks: vec![address] });
            }
        }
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

    /// Makes the block wait for the work now queued on `stream`.
    pub(super) fn wait_for(&mut self, address: usize, stream: Stream, streams: &dyn Streams) -> Result<()> {
        // SAFETY: the stream is alive, and is asked about its work only when it is not capturing.
        unsafe {
            if let Some(id) = streams.capture(stream)? {
                let scope = self.captures.scope(id, stream, streams)?;
                self.hold(address, &scope.0, Some(stream));
                return Ok(());
            }
            self.poll_events()?;
            if !streams.is_idle(stream)? {
                let event = streams.record(stream)?.into();
                self.queues.entry(stream).or_default().push_back((event, address));
                self.entry(address).waits += 1;
            }
        }
        Ok(())
    }

    /// Takes the free of a block that has an entry.
    pub(super) fn free(&mut self, address: usize, streams: Option<&dyn Streams>) -> Result<()> {
        let entry = self.entry(address);
        if entry.freed {
            return Err(not_live(address));
        } else if entry.lent {
            return Err(Error::pointer(address, "belongs to a pool that is nested in this one"));
        }
        while let (Some(&stream), Some(streams)) = (self.entry(address).uses.last(), streams) {
            self.wait_for(address, stream, streams)?;
            self.entry(address).uses.pop();
        }
        if let Some(token) = self.entry(address).token.take().and_then(others_keep) {
            self.hold(address, &token, None);
        }
        self.entry(address).freed = true;
        self.pending_bytes += self.entry(address).size;
        self.pending_blocks += 1;
        self.changed.push(address);
        Ok(())
    }

    /// Records all that is still to be recorded on a stream that is about to be detached.
    pub(super) fn finish_with(&mut self, stream: Stream, streams: &dyn Streams) -> Result<()> {
        let users = self.entries.iter().filter(|(_, entry)| entry.uses.contains(&stream));
        for address in users.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.wait_for(address, stream, streams)?;
            self.entry(address).uses.retain(|&used| used != stream);
            self.changed.push(address);
        }
        (0..self.holds.len()).try_for_each(|index| match self.holds[index].unrecorded == Some(stream) {
            true => self.record_late(index, streams),
            false => Ok(()),
        })
    }

    /// Records the event that a capture ruled out, if the stream can be named and has stopped capturing.
    fn record_late(&mut self, index: usize, streams: &dyn Streams) -> Result<()> {
        let Some(stream) = self.holds[index].unrecorded.filter(|_| self.holds[index].is_attached) else {
            return Ok(());
        };
        // SAFETY: an attached stream is alive.
        if matches!(unsafe { streams.capture(stream) }, Ok(None)) {
            for address in self.holds[index].blocks.clone() {
                self.wait_for(address, stream, streams)?;
            }
            self.holds[index].unrecorded = None;
        }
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
    pub(super) fn poll(&mut self, streams: Option<&dyn Streams>) -> Result<()> {
        for index in (0..self.holds.len()).rev() {
            if !self.holds[index].token.is_gone() {
                continue;
            }
            streams.map_or(Ok(()), |streams| self.record_late(index, streams))?;
            match (self.holds[index].unrecorded, self.holds[index].is_attached) {
                (None, _) => {
                    self.holds.swap_remove(index).blocks.into_iter().for_each(|address| self.end_wait(address))
                }
                (Some(_), false) => self.strays.append(&mut self.holds.swap_remove(index).blocks),
                (Some(_), true) => {}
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

    /// The strays, unless waiting for the whole device would break an announced capture.
    pub(super) fn take_strays(&mut self) -> Vec<usize> {
        if self.captures.are_announced() { Vec::new() } else { std::mem::take(&mut self.strays) }
    }

    pub(super) fn return_strays(&mut self, mut strays: Vec<usize>, are_done: bool) {
        if are_done {
            strays.into_iter().for_each(|address| self.end_wait(address))
        } else {
            self.strays.append(&mut strays)
        }
    }

    /// Removes the entries that wait for nothing, and frees those that their owners have freed.
    pub(super) fn settle(&mut self, strategy: &impl Strategy) {
        let mut changed = std::mem::take(&mut self.changed);
        changed.retain(|&address| {
            let is_idle =
                |entry: &&Entry| entry.waits == 0 && !entry.lent && entry.token.is_none() && entry.uses.is_empty();
            let Some(&Entry { freed, size, .. }) = self.entries.get(&address).filter(is_idle) else { return false };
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
