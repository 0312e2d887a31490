//! Tells when an owner-stream free is cleared: when all work that was queued at that time, on any stream, is done.
//!
//! Each such free is stamped with the present epoch. A wait for every stream, or an event that covers them all, starts
//! a new epoch just before it is made, and so clears all earlier ones.

use crate::sync::Lock;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use umpool_providers::{Clearing, Event, Result};

/// The oldest are kept because they finish first, and the newest because it covers the most.
const MAX_EVENTS: usize = 4;

/// The default is cleared from the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

pub(crate) struct Epochs {
    present: AtomicU64,
    last_stamped: AtomicU64,
    cleared: AtomicU64,
    /// Each with the last epoch that it clears, oldest first. No other lock is taken under this one.
    events: Lock<VecDeque<(Epoch, Arc<dyn Event>)>>,
}

impl Epochs {
    pub(crate) fn new() -> Self {
        Self { present: 1.into(), last_stamped: 0.into(), cleared: 0.into(), events: Lock::new(VecDeque::new()) }
    }

    pub(crate) fn is_locked_by_caller(&self) -> bool {
        self.events.is_mine()
    }

    /// The epoch of a free that happens now.
    #[inline]
    pub(crate) fn stamp(&self) -> Epoch {
        let present = self.present.load(SeqCst);
        if self.last_stamped.load(SeqCst) < present {
            self.last_stamped.fetch_max(present, SeqCst);
        }
        Epoch(present)
    }

    /// The last epoch that is cleared.
    pub(crate) fn cleared(&self) -> Epoch {
        Epoch(self.cleared.load(SeqCst))
    }

    pub(crate) fn are_all_cleared(&self) -> bool {
        Epoch(self.last_stamped.load(SeqCst)) <= self.cleared()
    }

    fn end_present(&self) -> Epoch {
        Epoch(self.present.fetch_add(1, SeqCst))
    }

    /// Clears every free so far, if `wait` says that it has waited for every stream. Gives that answer.
    pub(crate) fn clear(&self, wait: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let Epoch(last) = self.end_present();
        Ok(wait()?.then(|| self.cleared.fetch_max(last, SeqCst)).is_some())
    }

    /// Learns what the events have cleared, without waiting.
    pub(crate) fn poll(&self) -> Result<()> {
        let mut events = self.events.lock();
        while let Some((epoch, event)) = events.front() {
            if *epoch > self.cleared() && !event.is_done()? {
                break;
            }
            self.cleared.fetch_max(epoch.0, SeqCst);
            events.pop_front();
        }
        Ok(())
    }

    /// An event that clears `epoch`, which is recorded now if there is none. `None` if none can be.
    pub(crate) fn cover(&self, epoch: Epoch, clearing: &dyn Clearing) -> Result<Option<Arc<dyn Event>>> {
        let mut events = self.events.lock();
        if let Some((_, event)) = events.iter().find(|(last, _)| *last >= epoch) {
            return Ok(Some(event.clone()));
        }
        let last = self.end_present();
        Ok(clearing.record()?.map(Arc::from).inspect(|event| {
            events.truncate(MAX_EVENTS - 1);
            events.push_back((last, Arc::clone(event)));
        }))
    }
}
