//! What a pool does when memory is short: it waits for freed blocks, gives caches back, and runs handlers.

use super::Shell;
use crate::siblings::{self, Sibling, Supply};
use crate::source::{is_short, pointer};
use crate::strategy::Strategy;
use crate::{PoolKind, meta};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::{Error, OutOfMemory, Result};

impl<S: Strategy> Sibling for Shell<S> {
    fn give_way(&self, may_wait: bool) {
        // What it cannot give back stays, and the asker then fails with its own error.
        if self.check_caller().is_ok() && self.strategy.source().held() > 0 {
            let _ = if may_wait { self.wait_for_work().map(drop) } else { self.poll() };
            let _ = self.strategy.release(0);
        }
    }
}

impl<S: Strategy> Shell<S> {
    /// Waits for the device work on every freed block, as far as captures allow. Gives what `clear` does.
    pub(super) fn wait_for_work(&self) -> Result<bool> {
        self.poll()?;
        let events = self.with_ledger(|ledger| Ok(ledger.events_of_freed_blocks()))?;
        events.iter().try_for_each(|event| event.synchronize())?;
        self.poll()?;
        self.strategy.ordered().map_or(Ok(()), |ordered| ordered.wait_for_work())?;
        self.clear()
    }

    /// Waits for every stream, if a free needs that. Gives `false` if a capture is in the way.
    pub(super) fn clear(&self) -> Result<bool> {
        let epochs = &self.strategy.source().epochs;
        let Some(streams) = self.streams().filter(|_| !epochs.are_all_cleared()) else { return Ok(true) };
        let is_cleared = epochs.clear(|| match streams.clearing() {
            Some(clearing) => clearing.synchronize(),
            None if self.ledger.lock().captures.are_announced() => Ok(false),
            None => streams.synchronize_all().map(|()| true),
        })?;
        self.poll().map(|()| is_cleared)
    }

    #[inline(always)]
    pub(super) fn insist(
        &self,
        size: usize,
        may_wait: bool,
        attempt: impl Fn() -> Result<usize>,
    ) -> Result<NonNull<u8>> {
        self.poll()?;
        // The `jemalloc` pool maps its own metadata. The others use the heap, whose failure would end the process.
        if S::KIND != PoolKind::Jemalloc && self.strategy.source().is_elastic() {
            meta::check_heap()?;
        }
        match attempt() {
            Ok(address) => Ok(pointer(address)),
            Err(error) => self.relieve(error, size, may_wait, &attempt).map(pointer),
        }
    }

    /// Tries again after each step that may have made room, cheapest first.
    #[cold]
    fn relieve(
        &self,
        mut error: Error,
        size: usize,
        may_wait: bool,
        attempt: &dyn Fn() -> Result<usize>,
    ) -> Result<usize> {
        let (source, refusals) = (self.strategy.source(), self.strategy.source().refusals());
        is_short(&error).then(|| source.note_shortage());
        let release = || if size <= source.limit().unwrap_or(usize::MAX) { self.strategy.release(0) } else { Ok(()) };
        let wait = || if may_wait { self.wait_for_work().map(drop) } else { Ok(()) };
        // Another pool's memory is no help against this one's limit, unless that is theirs together.
        let ask = |may_wait| {
            (source.refusals() > refusals || Arc::strong_count(source.budget()) > 1)
                .then(|| siblings::ask(Supply::of(&source.provider), self, may_wait));
            Ok(())
        };
        let handle = || {
            self.run_handlers(size);
            wait().and_then(|()| release())
        };
        let steps: [&dyn Fn() -> Result<()>; 6] =
            [&release, &|| ask(false), &wait, &release, &|| ask(may_wait), &handle];
        for step in steps {
            if !is_short(&error) {
                return Err(error);
            }
            match step().and_then(|()| attempt()) {
                Ok(address) => return Ok(address),
                Err(again) => error = again,
            }
        }
        if !is_short(&error) {
            return Err(error);
        }
        self.failures.fetch_add(1, Relaxed);
        Err(error.with_state(self.shortage(size)))
    }

    fn run_handlers(&self, size: usize) {
        thread_local!(static RUNNING: Cell<bool> = const { Cell::new(false) });
        struct Running;
        impl Drop for Running {
            fn drop(&mut self) {
                RUNNING.set(false);
            }
        }
        let Some(handlers) = self.handlers.lock().clone() else { return };
        // A handler that allocates and fails must not start itself again.
        if !RUNNING.replace(true) {
            let (_running, state) = (Running, self.shortage(size));
            handlers.iter().for_each(|handler| handler(&state));
        }
    }

    fn shortage(&self, requested_bytes: usize) -> OutOfMemory {
        let (usage, source, mut state) = (self.strategy.usage(), self.strategy.source(), OutOfMemory::default());
        state.requested_bytes = requested_bytes;
        state.live_bytes = usage.live_bytes.saturating_sub(self.ledger.lock().pending().0);
        state.held_bytes = source.held();
        state.largest_free_bytes = usage.largest_free_bytes;
        state.limit_bytes = source.limit();
        state
    }
}
