//! Reserved blocks: each has addresses and pages of its own, and so changes its size without moving.
//!
//! The caller of `open`, `resize` and `free` keeps other such calls, releases and sleeps away.

use super::store::Store;
use super::terms::UNIT;
use crate::Block;
use crate::pool::not_live;
use crate::strategy::Request;
use crate::sync::Lock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use umpool_providers::{Error, Result};

#[derive(Clone, Copy)]
struct Entry {
    size: usize,
    most: usize,
    /// The bytes that have pages.
    backed: usize,
    is_marked: bool,
}

pub(super) struct Reserved {
    entries: Lock<BTreeMap<usize, Entry>>,
    /// Whether there ever was one, so that threads of a pool with none need not meet at the lock.
    is_used: AtomicBool,
}

impl Reserved {
    pub(super) fn new() -> Self {
        Self { entries: Lock::new(BTreeMap::new()), is_used: false.into() }
    }

    pub(super) fn open(&self, store: &Store, request: Request, most: usize) -> Result<usize> {
        self.is_used.store(true, Relaxed);
        let start = store.take_range(most)?;
        let backed = store
            .back(start, [0, request.size], request.may_overflow)
            .inspect_err(|_| store.give_range(start, most))?;
        self.entries
            .lock()
            .insert(start, Entry { size: request.size.next_multiple_of(UNIT), most, backed, is_marked: false });
        Ok(start)
    }

    pub(super) fn resize(&self, store: &Store, start: usize, request: Request) -> Result<()> {
        let Entry { most, backed, .. } = self.entries.lock().get(&start).copied().ok_or_else(|| not_live(start))?;
        if request.size > most {
            return Err(Error::argument(format!(
                "{} bytes are more than the {most} that the block reserves",
                request.size
            )));
        }
        let (size, backed) =
            (request.size.next_multiple_of(UNIT), store.back(start, [backed, request.size], request.may_overflow)?);
        self.entries.lock().entry(start).and_modify(|entry| (entry.size, entry.backed) = (size, backed));
        Ok(())
    }

    pub(super) fn free(&self, store: &Store, start: usize) -> Result<()> {
        let entry =
            self.entries.lock().get(&start).copied().filter(|entry| !entry.is_marked).ok_or_else(|| not_live(start))?;
        store.back(start, [entry.backed, 0], false)?;
        self.entries.lock().remove(&start);
        store.give_range(start, entry.most);
        Ok(())
    }

    pub(super) fn mark(&self, start: usize, marked: bool) -> Option<usize> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(&start).filter(|entry| entry.is_marked != marked)?;
        entry.is_marked = marked;
        Some(entry.size)
    }

    pub(super) fn has(&self, start: usize) -> bool {
        self.is_used.load(Relaxed) && self.entries.lock().contains_key(&start)
    }

    pub(super) fn block_at(&self, address: usize) -> Option<Block> {
        let entries = self.is_used.load(Relaxed).then(|| self.entries.lock())?;
        let below = entries.range(..=address).next_back().map(|(&start, entry)| Block::new(start, entry.size));
        below.filter(|block| block.contains(address))
    }

    pub(super) fn blocks(&self) -> Vec<Block> {
        self.entries.lock().iter().map(|(&start, entry)| Block::new(start, entry.size)).collect()
    }

    /// Their bytes and their number. It does not allocate.
    pub(super) fn count(&self) -> (usize, usize) {
        let entries = self.entries.lock();
        (entries.values().map(|entry| entry.size).sum(), entries.len())
    }
}
