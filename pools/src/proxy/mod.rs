//! The `proxy` pool: each block is a chunk of its own, which it may keep after the free.

mod spares;

use crate::pool::not_live;
use crate::source::{Chunk, Source, persist};
use crate::strategy::{Request, Strategy, Usage};
use crate::sync::Lock;
use crate::{Block, PoolKind};
use spares::Spares;
use std::collections::BTreeMap;
use umpool_providers::Result;

#[derive(Default)]
struct Table {
    /// Each chunk by address, and whether it is marked.
    chunks: BTreeMap<usize, (Chunk, bool)>,
    bytes: usize,
    spares: Spares,
}

impl Table {
    fn insert(&mut self, chunk: Chunk) {
        self.chunks.insert(chunk.address, (chunk, false));
        self.bytes += chunk.size;
    }

    fn remove(&mut self, address: usize) -> Option<Chunk> {
        let (chunk, _) = *self.chunks.get(&address).filter(|(_, marked)| !marked)?;
        self.chunks.remove(&address);
        self.bytes -= chunk.size;
        Some(chunk)
    }
}

pub(crate) struct Proxy {
    table: Lock<Table>,
    /// The most bytes of spares.
    cache: usize,
    source: Source,
}

impl Proxy {
    pub(crate) fn new(source: Source, cache: usize) -> Self {
        Self { table: Lock::new(Table::default()), cache, source }
    }

    /// Gives the oldest spares back, with no lock held, for as long as there are too many.
    fn shed(&self, are_too_many: impl Fn(&Spares) -> bool) -> Result<()> {
        let next = || Some(self.table.lock()).filter(|table| are_too_many(&table.spares))?.spares.take_oldest();
        std::iter::from_fn(next)
            .try_for_each(|chunk| self.source.give(&chunk).inspect_err(|_| self.table.lock().spares.insert(chunk)))
    }
}

impl Strategy for Proxy {
    const KIND: PoolKind = PoolKind::Proxy;

    #[inline]
    fn source(&self) -> &Source {
        &self.source
    }

    fn is_locked_by_caller(&self) -> bool {
        self.table.is_mine()
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        let Request { size, align, .. } = request;
        let chunk = if size > self.cache {
            self.source.take(size, align)?
        } else {
            let spare = self.table.lock().spares.take(request);
            spare.map_or_else(|| self.source.take_between(size, spares::rounded(size), align), Ok)?
        };
        self.table.lock().insert(chunk);
        Ok(chunk.address)
    }

    fn free(&self, address: usize) -> Result<()> {
        let chunk = self.table.lock().remove(address).ok_or_else(|| not_live(address))?;
        if chunk.size > self.cache {
            return self.source.give(&chunk).inspect_err(|_| self.table.lock().insert(chunk));
        }
        self.table.lock().spares.insert(chunk);
        // The block is freed. A spare that the provider fails to take stays for the next try.
        let _ = self.shed(|spares| spares.bytes() > self.cache);
        Ok(())
    }

    fn alloc_noting_zeros(&self, request: Request) -> Result<(usize, bool)> {
        self.alloc(request).map(|address| (address, self.source.is_elastic() && request.size > self.cache))
    }

    fn resize(&self, address: usize, request: Request) -> Result<Option<usize>> {
        let Some(chunk) = self.source.is_elastic().then(|| self.table.lock().remove(address)).flatten() else {
            return Ok(None);
        };
        let resized = self.source.resize(&chunk, request.size, request.align, &|_| Ok(())).ok();
        self.table.lock().insert(resized.unwrap_or(chunk));
        Ok(resized.map(|chunk| chunk.address))
    }

    fn disown(&self, address: usize) -> Result<()> {
        let chunk = self.table.lock().remove(address).ok_or_else(|| not_live(address))?;
        self.source.disown(&chunk).inspect_err(|_| self.table.lock().insert(chunk))
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        let mut table = self.table.lock();
        let entry =
            table.chunks.get_mut(&address).filter(|entry| entry.1 != marked).ok_or_else(|| not_live(address))?;
        entry.1 = marked;
        Ok(entry.0.size)
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        let (_, &(chunk, _)) = self.table.lock().chunks.range(..=address).next_back()?;
        Some(Block::new(chunk.address, chunk.size)).filter(|block| block.contains(address))
    }

    fn blocks(&self) -> Vec<Block> {
        self.table.lock().chunks.values().map(|(chunk, _)| Block::new(chunk.address, chunk.size)).collect()
    }

    fn release(&self, keep: usize) -> Result<()> {
        self.shed(|_| self.source.held() > keep)
    }

    fn usage(&self) -> Usage {
        let table = self.table.lock();
        Usage { live_bytes: table.bytes, live_blocks: table.chunks.len(), largest_free_bytes: table.spares.largest() }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let Table { chunks, spares, .. } = self.table.get_mut();
        let all = chunks.values().map(|&(chunk, _)| chunk).chain(std::iter::from_fn(|| spares.take_oldest()));
        all.for_each(|chunk| persist(|| self.source.give(&chunk)));
    }
}
