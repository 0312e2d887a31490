//! The optional ability to wait for work on streams that nobody has named.

use crate::{Event, Keep, Result, Stream, lock};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// Waits for the work on every stream that can reach a provider's memory. The owner-stream contract needs this.
///
/// Such a wait spoils a graph capture that is under way, and then fails. So it keeps clear of those that it is told of.
///
/// # Safety
///
/// `synchronize` gives `true`, and an event is done, only when all work that was queued before the call is complete.
pub unsafe trait Clearing: Send + Sync {
    /// Blocks until that work is complete. Gives `false`, at once, if a capture is in the way.
    fn synchronize(&self) -> Result<bool>;

    /// Marks the end of that work. Gives `None` if a capture is in the way, or if the driver has no such events.
    fn record(&self) -> Result<Option<Box<dyn Event>>>;

    /// Puts a capture on `stream` in the way of both calls until the result is dropped, for every provider whose
    /// memory the stream can reach. It waits for those calls that have begun.
    ///
    /// # Safety
    /// The stream is alive.
    unsafe fn expect_capture(&self, stream: Stream) -> Result<Keep>;
}

/// Lets in either captures or clearings, any number at a time.
#[derive(Default)]
pub(crate) struct CaptureGate {
    inside: Mutex<[usize; 2]>,
    left: Condvar,
}

const CAPTURES: usize = 0;
const CLEARINGS: usize = 1;

/// One place inside a gate.
pub(crate) struct Pass(Arc<CaptureGate>, usize);

impl CaptureGate {
    /// Later clearings are turned away while this waits, so that they cannot keep a capture out for ever.
    pub(crate) fn enter_capture(self: &Arc<Self>) -> Pass {
        let mut inside = lock(&self.inside);
        inside[CAPTURES] += 1;
        drop(self.left.wait_while(inside, |inside| inside[CLEARINGS] > 0).unwrap_or_else(PoisonError::into_inner));
        Pass(self.clone(), CAPTURES)
    }

    pub(crate) fn enter_clearing(self: &Arc<Self>) -> Option<Pass> {
        let mut inside = Some(lock(&self.inside)).filter(|inside| inside[CAPTURES] == 0)?;
        inside[CLEARINGS] += 1;
        Some(Pass(self.clone(), CLEARINGS))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        lock(&self.0.inside)[self.1] -= 1;
        self.0.left.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    #[test]
    fn a_capture_waits_for_the_clearing_inside_and_turns_later_ones_away() {
        let (gate, has_left) = (Arc::new(CaptureGate::default()), AtomicBool::new(false));
        let clearing = gate.enter_clearing().unwrap();
        std::thread::scope(|scope| {
            let capture = scope.spawn(|| (gate.enter_capture(), has_left.load(SeqCst)));
            while gate.enter_clearing().is_some() {
                std::thread::yield_now();
            }
            has_left.store(true, SeqCst);
            drop(clearing);
            let (_pass, has_waited) = capture.join().unwrap();
            assert!(has_waited && gate.enter_clearing().is_none());
        });
        assert!(gate.enter_clearing().is_some());
    }
}
