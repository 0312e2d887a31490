//! Shows a pool's inside to the bindings.

use super::Shell;
use crate::Block;
use crate::budget::Allowance;
use crate::inside::{Account, Holding, Inside, Stranded};
use crate::strategy::Strategy;
use std::{ptr::NonNull, sync::Arc};
use umpool_providers::Result;

impl<S: Strategy> Inside for Shell<S> {
    fn account(&self) -> Account {
        self.strategy.source().account()
    }

    fn allowance(&self) -> Arc<Allowance> {
        self.strategy.source().allowance().clone()
    }

    fn require_awake(&self) -> Result<()> {
        self.strategy.source().require_awake()
    }

    fn covers(&self, address: usize) -> bool {
        self.check_caller().is_ok() && (self.strategy.source().has_chunk_at(address) || self.strategy.reserves(address))
    }

    fn release(&self, keep_bytes: usize) -> Result<()> {
        self.check_caller().and_then(|()| self.poll()).and_then(|()| self.strategy.release(keep_bytes))
    }

    fn abandon(&self) {
        self.strategy.source().abandon();
    }

    fn holdings(&self) -> Vec<Holding> {
        self.check_caller().map(|()| self.strategy.holdings()).unwrap_or_default()
    }

    fn pieces(&self, ptr: NonNull<u8>) -> Vec<Block> {
        self.check_caller().map(|()| self.strategy.pieces(ptr.addr().get())).unwrap_or_default()
    }

    fn stranded(&self) -> Option<[Stranded; 2]> {
        self.check_caller().ok().and_then(|()| self.strategy.stranded())
    }

    fn watch(&self, ptr: NonNull<u8>) -> Result<()> {
        self.with_ledger(|ledger| ledger.watch(&*self.strategy, ptr.addr().get()))
    }

    fn settled(&self) -> Vec<usize> {
        // A failed query only leaves blocks waiting.
        let _ = self.poll();
        self.check_caller().map(|()| self.ledger.lock().take_settled()).unwrap_or_default()
    }
}
