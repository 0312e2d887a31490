//! Sleeping, waking, and moving overflowed blocks back. Each first rules out whatever else could reach the memory.

use super::Shell;
use crate::strategy::{Paged, Strategy};
use umpool_providers::{Error, Result, lock};

fn in_capture() -> Error {
    Error::argument("the pool cannot wait for the device, as a graph capture is under way")
}

impl<S: Strategy> Shell<S> {
    pub(super) fn paged(&self) -> Result<&dyn Paged> {
        self.check_caller()?;
        let why = "this needs a pool of kind stream with pages: on CUDA device memory, OS memory or sim";
        self.strategy.paged().ok_or_else(|| Error::unsupported(why))
    }

    /// Waits for all work, and not only for that on freed blocks. Gives `false` if a capture is in the way.
    fn synchronize(&self) -> Result<bool> {
        Ok(self.streams().map_or(Ok(true), |streams| self.wait_for_all(streams))? && self.wait_for_work()?)
    }

    /// # Safety
    /// As for `Pool::sleep`.
    pub(super) unsafe fn fall_asleep(&self, keeps_contents: bool) -> Result<()> {
        let (paged, source) = (self.paged()?, self.strategy.source());
        let _turn = lock(&self.moving);
        if source.is_asleep() {
            return paged.drop_pages();
        }
        self.synchronize()?.then_some(()).ok_or_else(in_capture)?;
        self.with_ledger(|ledger| match ledger.shared_block() {
            _ if ledger.captures.are_announced() => Err(in_capture()),
            Some(address) => Err(Error::argument(format!(
                "the pool cannot sleep while the block at {address:#x} is exported, or is lent to a nested pool"
            ))),
            None => {
                source.set_asleep(true);
                Ok(())
            }
        })?;
        // SAFETY: all work is done, no other process has a block, and the caller promises the rest.
        unsafe { paged.sleep(keeps_contents) }
    }

    pub(super) fn wake_up(&self) -> Result<()> {
        let paged = self.paged()?;
        let attempt = |_| {
            let _turn = lock(&self.moving);
            if self.strategy.source().is_asleep() { paged.wake().map(|()| 0) } else { Ok(0) }
        };
        // So that what was freed meanwhile gets no pages.
        self.wait_for_work()?;
        attempt(false).or_else(|error| self.relieve(error, paged.sleeping_bytes(), true, &attempt)).map(drop)
    }

    /// # Safety
    /// As for `Pool::move_back`.
    pub(super) unsafe fn bring_back(&self) -> Result<()> {
        let source = self.strategy.source();
        let Some(paged) = self.strategy.paged().filter(|_| source.overflowed() > 0) else { return Ok(()) };
        self.check_caller()?;
        let _turn = lock(&self.moving);
        if source.is_asleep() || !self.synchronize()? {
            return Ok(());
        }
        self.strategy.release(0)?;
        // SAFETY: all work is done, no block on a host page is shared, and the caller promises the rest.
        unsafe { paged.move_back() }.and_then(|()| paged.release_host_memory(false))
    }

    /// Whoever shares a block relies on its pages staying where they are.
    pub(super) fn check_shareable(&self, address: usize) -> Result<()> {
        let source = self.strategy.source();
        source.require_awake()?;
        let paged = self.strategy.paged().filter(|_| source.overflowed() > 0);
        let is_on_host =
            paged.is_some_and(|paged| self.strategy.block_at(address).is_some_and(|block| paged.is_on_host(block)));
        let why = "the block has overflowed to host pages, and cannot be shared until it moves back";
        if is_on_host { Err(Error::unsupported(why)) } else { Ok(()) }
    }
}
