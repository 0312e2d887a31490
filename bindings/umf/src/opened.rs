//! The blocks that `umfOpenIPCHandle` has opened.
//!
//! Pools that open one block may get one address, and a close names only the address. So it is not known whose open has
//! ended, and every pool keeps a mapping there until the last close, or until the pool itself goes.

use crate::abi::{Outcome, call, given};
use crate::provider::Provider;
use crate::tracker::{Chunk, NO_OWNER, Owner};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use umpool::concrete::lock_briefly;

/// One open by a pool's provider, which is closed when this is dropped.
pub struct Mapping {
    opener: Owner,
    chunk: Chunk,
}

impl Mapping {
    pub fn new(opener: Owner, provider: Provider, start: usize, size: usize) -> Arc<Self> {
        Arc::new(Self { opener, chunk: Chunk::new(NO_OWNER, provider, start, size) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let provider = self.chunk.provider;
        let _ = call!(provider.ipc_close(self.chunk.start, self.chunk.size));
    }
}

/// What is open at one address.
#[derive(Default)]
struct Opens {
    count: usize,
    mappings: Vec<Arc<Mapping>>,
}

impl Opens {
    /// A mapping whose pool has an earlier one here.
    fn take_spare(&mut self) -> Option<Arc<Mapping>> {
        let has_twin =
            |&index: &usize| self.mappings[..index].iter().any(|it| it.opener == self.mappings[index].opener);
        (0..self.mappings.len()).rfind(has_twin).map(|index| self.mappings.remove(index))
    }
}

/// By start. A mapping is dropped with no lock held, since that may call the user's provider.
static ALL: Mutex<BTreeMap<usize, Opens>> = Mutex::new(BTreeMap::new());

fn holding(all: &BTreeMap<usize, Opens>, inside: usize) -> Outcome<&Chunk> {
    let mut chunks = given(all.range(..=inside).next_back())?.1.mappings.iter().map(|mapping| &mapping.chunk);
    given(chunks.find(|chunk| inside - chunk.start < chunk.size))
}

/// Gives the mapping's start.
pub fn add(mapping: Arc<Mapping>) -> usize {
    let (start, mut all) = (mapping.chunk.start, lock_briefly(&ALL));
    let opens = all.entry(start).or_default();
    opens.count += 1;
    opens.mappings.push(mapping);
    start
}

/// Looks at the open chunk that holds an address.
pub fn find<T>(inside: usize, look: impl FnOnce(&Chunk) -> T) -> Outcome<T> {
    holding(&lock_briefly(&ALL), inside).map(look)
}

pub fn close(inside: usize) -> Outcome {
    let mut all = lock_briefly(&ALL);
    let start = holding(&all, inside)?.start;
    let opens = given(all.get_mut(&start))?;
    opens.count -= 1;
    let ended = if opens.count == 0 { (all.remove(&start), None) } else { (None, opens.take_spare()) };
    drop((all, ended));
    Ok(())
}

pub fn close_all(opener: Owner) {
    let mut closed = Vec::new();
    lock_briefly(&ALL).retain(|_, opens| {
        closed.extend(opens.mappings.extract_if(.., |mapping| mapping.opener == opener));
        !opens.mappings.is_empty()
    });
}
