//! Which pool took each chunk from its provider.

use crate::abi::{Code, Outcome, address, call, given, require};
use crate::provider::Provider;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use umpool::concrete::NoFork;
use umpool_providers::lock;

/// A pool's handle.
pub type Owner = usize;
/// That of a chunk that was opened from a handle.
pub const NO_OWNER: Owner = 0;

/// What `umf_memory_properties_handle_t` points to.
pub struct Chunk {
    pub owner: Owner,
    pub provider: Provider,
    pub start: usize,
    pub size: usize,
    /// Never used twice.
    pub id: u64,
    /// The provider's IPC handle, once asked for.
    exported: Mutex<Option<Vec<u64>>>,
}

/// The chunks of one level do not overlap. A chunk that lies inside another pool's is on a later level.
type Levels = Vec<BTreeMap<usize, Arc<Chunk>>>;
static LEVELS: RwLock<Levels> = RwLock::new(Vec::new());

fn change<T>(work: impl FnOnce(&mut Levels) -> T) -> T {
    let _no_fork = NoFork::begin();
    work(&mut LEVELS.write().unwrap_or_else(PoisonError::into_inner))
}

fn overlapping(level: &BTreeMap<usize, Arc<Chunk>>, start: usize, size: usize) -> Option<&Arc<Chunk>> {
    let last = level.range(..start.saturating_add(size.max(1))).next_back();
    last.map(|(_, chunk)| chunk).filter(|chunk| start.saturating_sub(chunk.start) < chunk.size.max(1))
}

/// Refuses a new chunk that sticks out of another pool's, or that lies in more of them than UMF allows.
pub fn admit(start: usize, size: usize) -> Outcome {
    const MOST_LEVELS: usize = 8;
    let _no_fork = NoFork::begin();
    let levels = LEVELS.read().unwrap_or_else(PoisonError::into_inner);
    for (depth, level) in levels.iter().enumerate() {
        let Some(outer) = overlapping(level, start, size) else { continue };
        require(outer.start <= start && size <= outer.size.saturating_sub(start - outer.start))?;
        require(depth + 1 < MOST_LEVELS).or(Err(Code::OUT_OF_RESOURCES))?;
    }
    Ok(())
}

pub fn add(owner: Owner, provider: Provider, start: usize, size: usize) {
    let chunk = Chunk::new(owner, provider, start, size);
    change(|levels| {
        let depth =
            levels.iter().rposition(|level| overlapping(level, start, size).is_some()).map_or(0, |outer| outer + 1);
        if depth == levels.len() {
            levels.push(BTreeMap::new());
        }
        levels[depth].insert(start, Arc::new(chunk));
    });
}

/// Gives the chunk's size, if it was there.
pub fn remove(owner: Owner, start: usize) -> Option<usize> {
    let is_there = |level: &&mut BTreeMap<_, Arc<Chunk>>| level.get(&start).is_some_and(|chunk| chunk.owner == owner);
    // A chunk is dropped with no lock held, since that may call the user's provider.
    let chunk = change(|levels| levels.iter_mut().find(is_there)?.remove(&start))?;
    Some(chunk.size)
}

pub fn remove_all(owner: Owner) {
    let mut removed = Vec::new();
    change(|levels| {
        for level in levels {
            removed.extend(level.values().filter(|chunk| chunk.owner == owner).cloned());
            level.retain(|_, chunk| chunk.owner != owner);
        }
    });
}

/// Looks at the innermost chunk that holds an address.
pub fn find<T>(address: usize, look: impl FnOnce(&Arc<Chunk>) -> T) -> Outcome<T> {
    let _no_fork = NoFork::begin();
    let levels = LEVELS.read().unwrap_or_else(PoisonError::into_inner);
    given(levels.iter().rev().find_map(|level| overlapping(level, address, 1)).map(look))
}

impl Chunk {
    pub fn new(owner: Owner, provider: Provider, start: usize, size: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self { owner, provider, start, size, id: NEXT_ID.fetch_add(1, Relaxed), exported: Mutex::default() }
    }

    /// The provider's IPC handle. It is asked for once, and put back when the chunk goes.
    pub fn export(&self) -> Outcome<Vec<u64>> {
        let (mut exported, provider) = (lock(&self.exported), self.provider);
        if exported.is_none() {
            let mut data = vec![0; provider.ipc_size()?.div_ceil(8)];
            call!(provider.ipc_get(self.start, self.size, address(data.as_mut_ptr())))?;
            *exported = Some(data);
        }
        given(exported.clone())
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let (Some(mut data), provider) = (lock(&self.exported).take(), self.provider) {
            let _ = call!(provider.ipc_put(address(data.as_mut_ptr())));
        }
    }
}
