//! A pool of your own, which a config file can name.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use umpool::{Block, Buffer, Config, Error, ErrorKind, Pool, Provider, Result, Stats};

/// Cuts blocks from one chunk, each after the last live one.
struct Stack {
    provider: Arc<dyn Provider>,
    chunk: Block,
    /// Address to size.
    live: Mutex<BTreeMap<usize, usize>>,
}

impl Stack {
    fn live(&self) -> MutexGuard<'_, BTreeMap<usize, usize>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: each block lies in the chunk, past every other live block.
unsafe impl Pool for Stack {
    fn kind(&self) -> &'static str {
        "stack"
    }

    fn provider(&self) -> &Arc<dyn Provider> {
        &self.provider
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let (mut live, size) = (self.live(), size.max(1));
        let top = live.last_key_value().map_or(self.chunk.address, |(address, size)| address + size);
        let address = top.checked_next_multiple_of(align.max(self.provider.info().alignment));
        let block = address.filter(|address| self.chunk.contains(address.saturating_add(size - 1)));
        let block = block.and_then(|address| NonNull::new(address as *mut u8));
        let block = block.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the stack is full"))?;
        live.insert(block.addr().get(), size);
        Ok(block)
    }

    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<()> {
        let size = self.live().remove(&ptr.addr().get());
        size.map(drop).ok_or_else(|| Error::new(ErrorKind::InvalidPointer, "the block is not live"))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        let (&start, &size) = self.live().range(..=address).next_back()?;
        Some(Block::new(start, size)).filter(|block| block.contains(address))
    }

    fn stats(&self) -> Stats {
        let (live, mut stats) = (self.live(), Stats::default());
        (stats.live_blocks, stats.live_bytes, stats.held_bytes) = (live.len(), live.values().sum(), self.chunk.size);
        stats
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the chunk is ours, and its blocks end with the pool.
        NonNull::new(self.chunk.address as *mut u8).map(|chunk| unsafe { self.provider.free(chunk, self.chunk.size) });
    }
}

fn main() -> Result<()> {
    umpool::register_pool_kind("stack", &["size"], |provider, settings| {
        let size = settings.get("size").map_or(Ok(1 << 20), |size| size.to_size())?;
        let chunk = Block::new(provider.alloc(size, provider.info().alignment)?.as_ptr() as usize, size);
        Ok(Arc::new(Stack { provider, chunk, live: Mutex::default() }))
    })?;
    let pool = Config::parse("providers.ram.kind = 'os'\npools.main = { kind = 'stack', size = '64KiB' }")?
        .open_pool("main")?;
    let buffer = Buffer::from_slice(&pool, &[1, 2, 3])?;
    println!("{:?} from a {pool:?}, with {} bytes live", buffer.to_vec()?, pool.stats().live_bytes);
    Ok(())
}
