//! The blocks that the program has from us.

use crate::accounts::Account;
use crate::home::Home;
use dashmap::DashMap;
use rustc_hash::FxBuildHasher;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};
use umpool::Pool;

pub enum Kind {
    Ordered {
        account: Arc<Account>,
        size: usize,
    },
    /// From `cuMemAlloc`, or pinned. One that is exported must really be freed, since others know of it.
    Whole {
        pool: Arc<dyn Pool>,
        is_exported: bool,
    },
}

pub struct Block {
    pub kind: Kind,
    pub home: Arc<Home>,
}

static BLOCKS: LazyLock<DashMap<usize, Block, FxBuildHasher>> = LazyLock::new(DashMap::default);

pub fn insert(address: NonNull<u8>, block: Block) {
    BLOCKS.insert(address.addr().get(), block);
}

/// Of two frees that race, only one gets the block.
pub fn take(address: NonNull<u8>) -> Option<Block> {
    BLOCKS.remove(&address.addr().get()).map(|(_, block)| block)
}

pub fn note_export(base: usize) {
    if let Some(Block { kind: Kind::Whole { is_exported, .. }, .. }) = BLOCKS.get_mut(&base).as_deref_mut() {
        *is_exported = true;
    }
}

/// Takes the blocks that end with a context. Stream-ordered ones outlive it.
pub fn take_whole(home: &Home) -> Vec<(NonNull<u8>, Arc<dyn Pool>)> {
    let mut taken = Vec::new();
    BLOCKS.retain(|&address, block| match &block.kind {
        Kind::Whole { pool, .. } if std::ptr::eq(&*block.home, home) => {
            taken.extend(NonNull::new(address as *mut u8).map(|address| (address, pool.clone())));
            false
        }
        _ => true,
    });
    taken
}
