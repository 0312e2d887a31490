//! The `proxy` pool: each block is a chunk of its own.

use crate::pool::not_live;
use crate::source::{Chunk, Source, persist};
use crate::strategy::{Request, Strategy, Usage};
use crate::sync::Lock;
use crate::{Block, PoolKind};
use std::collections::BTreeMap;
use umpool_providers::Result;

#[derive(Default)]
struct Table {
    /// Each chunk by address, and whether it is marked.
    chunks: BTreeMap<usize, (Chunk, bool)>,
    bytes: usize,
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
    source: Source,
}

impl Proxy {
    pub(crate) fn new(source: Source) -> Self {
        Self { table: Lock::new(Table::default()), source }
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
        let chunk = self.source.take(request.size, request.align)?;
        self.table.lock().insert(chunk);
        Ok(chunk.address)
    }

    fn free(&self, address: usize) -> Result<()> {
        let chunk = self.table.lock().remove(address).ok_or_else(|| not_live(address))?;
        self.source.give(&chunk).inspect_err(|_| self.table.lock().insert(chunk))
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

    fn release(&self, _keep: usize) -> Result<()> {
        Ok(())
    }

    fn usage(&self) -> Usage {
        let table = self.table.lock();
        Usage { live_bytes: table.bytes, live_blocks: table.chunks.len(), largest_free_bytes: 0 }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.table.get_mut().chunks.values().for_each(|(chunk, _)| persist(|| self.source.give(chunk)));
    }
}
