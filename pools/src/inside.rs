//! What a binding needs to put a pool in the place of another allocator. Not part of the stable interface.
#![allow(missing_docs, reason = "`bindings/python/umpool/_torch/library.h` documents the same in C")]

use crate::Block;
use crate::budget::Allowance;
use std::{ptr::NonNull, sync::Arc};
use umpool_providers::Result;

/// The figures that can be read without a lock.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Account {
    pub held_bytes: usize,
    pub peak_held_bytes: usize,
    /// `usize::MAX` for none.
    pub limit_bytes: usize,
    pub provider_calls: u64,
    /// Rises when a request does not fit at the first try.
    pub shortages: u64,
}

/// Held memory: one chunk, or pages side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Holding {
    pub address: usize,
    pub size: usize,
    /// Whether it is kept for blocks of up to 1 MiB.
    pub is_small: bool,
}

/// Free memory that no trim can release, since it shares a page or a chunk with other blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Stranded {
    pub bytes: usize,
    pub holes: usize,
}

impl Stranded {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.holes += (bytes > 0) as usize;
    }
}

pub trait Inside {
    fn account(&self) -> Account;

    fn allowance(&self) -> Arc<Allowance>;

    fn require_awake(&self) -> Result<()>;

    /// Whether the address is the pool's, live or not. As for `holdings`, the provider needs streams.
    fn covers(&self, address: usize) -> bool;

    /// Like `Pool::trim`, but it waits for no work, and so keeps what that uses.
    fn release(&self, keep_bytes: usize) -> Result<()>;

    /// For when the provider's context is destroyed. Every later call is refused, and a drop releases nothing.
    fn abandon(&self);

    /// In address order. Only a provider with streams is sure to have them listed.
    fn holdings(&self) -> Vec<Holding>;

    /// Where the bytes of a stitched block lie in the holdings. Any other block has no pieces.
    fn pieces(&self, ptr: NonNull<u8>) -> Vec<Block>;

    /// In large holdings, and in small ones. `None` if the pool's kind cannot tell.
    fn stranded(&self) -> Option<[Stranded; 2]>;

    /// Has `settled` name this live block, once it is freed and waits for no recorded use and no holder.
    fn watch(&self, ptr: NonNull<u8>) -> Result<()>;

    /// Ends the waits that are over, and gives the addresses of the watched blocks that had them, each once.
    fn settled(&self) -> Vec<usize>;
}
