//! What a pool does when memory is short: it waits for freed blocks, gives caches back, and runs handlers.

use super::Shell;
use crate::siblings::{self, Sibling, Supply};
use crate::source::{is_short, pointer};
use crate::strategy::{Request, Strategy};
use crate::{Pool, PoolKind, meta};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::{Bytes, Error, OutOfMemory, Result, Streams};

impl<S: Strategy> Sibling for Shell<S> {
    fn give_way(&self, bytes: usize, may_wait: bool) {
        // What it cannot give back stays, and the asker then fails with its own error.
        if self.check_caller().is_ok() && self.strategy.source().held() > 0 {
            let _ = if may_wait { self.wait_for_work().map(drop) } else { self.poll() };
            let _ = self.strategy.give_way(self.strategy.source().held().saturating_sub(bytes));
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
        let is_cleared = epochs.clear(|| self.wait_for_all(streams))?;
        self.poll().map(|()| is_cleared)
    }

    pub(super) fn wait_for_all(&self, streams: &dyn Streams) -> Result<bool> {
        match streams.clearing() {
            Some(clearing) => clearing.synchronize(),
            None if self.ledger.lock().captures.are_announced() => Ok(false),
            None => streams.synchronize_all().map(|()| true),
        }
    }

    #[inline(always)]
    pub(super) fn insist(
        &self,
        request: Request,
        may_wait: bool,
        attempt: impl Fn(Request) -> Result<usize>,
    ) -> Result<NonNull<u8>> {
        self.poll()?;
        // The `jemalloc` pool maps its own metadata. The others use the heap, whose failure would end the process.
        if S::KIND != PoolKind::Jemalloc && self.strategy.source().is_elastic() {
            meta::check_heap()?;
        }
        match attempt(request) {
            Ok(address) => Ok(pointer(address)),
            Err(error) => self
                .relieve(error, request.size, may_wait, &|may_overflow| attempt(Request { may_overflow, ..request }))
                .map(pointer),
        }
    }

    /// Tries again after each step that may have made room, cheapest first. `attempt` is told whether it may overflow.
    #[cold]
    pub(super) fn relieve(
        &self,
        mut error: Error,
        size: usize,
        may_wait: bool,
        attempt: &dyn Fn(bool) -> Result<usize>,
    ) -> Result<usize> {
        let (source, refusals) = (self.strategy.source(), self.strategy.source().refusals());
        is_short(&error).then(|| source.note_shortage());
        let release = || if size <= source.limit().unwrap_or(usize::MAX) { self.strategy.release(0) } else { Ok(()) };
        let wait = || if may_wait { self.wait_for_work().map(drop) } else { Ok(()) };
        // Another pool's memory is no help against this one's limit, unless that is theirs together.
        let ask = |bytes: usize, may_wait| {
            let budget = source.allowance().outermost();
            if source.refusals() > refusals {
                siblings::others(Supply::of(&source.provider), self)
                    .for_each(|other| other.give_way(usize::MAX, may_wait));
            }
            // The process's heap has no siblings, and must not allocate a list of them.
            if !std::ptr::eq(budget, &**source.allowance()) || Arc::strong_count(source.allowance()) > 1 {
                let others = siblings::others(Supply::under(budget), self).take_while(|_| budget.room() < bytes);
                others.for_each(|other| other.give_way(bytes - budget.room().min(bytes), may_wait));
            }
            Ok(())
        };
        let handle = || {
            self.run_handlers(size);
            wait().and_then(|()| release())
        };
        // Pools round a request up.
        let (enough, all) = (size + size / 8 + (2 << 20), usize::MAX);
        let steps: [&dyn Fn() -> Result<()>; 7] =
            [&release, &|| ask(enough, false), &|| ask(all, false), &wait, &release, &|| ask(all, may_wait), &handle];
        for step in steps {
            if !is_short(&error) {
                return Err(error);
            }
            match step().and_then(|()| attempt(false)) {
                Ok(address) => return Ok(address),
                Err(again) => error = again,
            }
        }
        if is_short(&error) && source.may_overflow() && may_wait && !self.ledger.lock().captures.are_announced() {
            match attempt(true) {
                Ok(address) => return Ok(address).inspect(|_| self.warn_of_overflow(size)),
                Err(again) => error = again,
            }
        }
        if !is_short(&error) {
            return Err(error);
        }
        self.failures.fetch_add(1, Relaxed);
        Err(error.with_state(self.shortage(size)))
    }

    fn warn_of_overflow(&self, size: usize) {
        if self.strategy.source().overflowed() > 0 && !self.has_overflowed.swap(true, Relaxed) {
            let (pool, size) = (self as &dyn Pool, Bytes(size));
            log::warn!(
                "a {pool:?} is full, so {size} overflow to host pages, where work is far slower. This is said once."
            );
        }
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
