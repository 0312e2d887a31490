//! Keeps waits for a whole context apart from the captures that they would spoil.

use crate::lock;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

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
