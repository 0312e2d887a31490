//! Waits for the whole simulated device. As in CUDA, one spoils the captures that are under way, and fails.

use super::{Sim, State};
use crate::{Clearing, Error, ErrorKind, Event, Keep, Result, Stream};
use std::sync::Arc;

/// CUDA's code for a call that is not allowed during capture.
const CAPTURE_UNSUPPORTED: i32 = 900;

impl Sim {
    fn unless_capturing<T>(&self, call: &'static str, work: impl FnOnce(&mut State) -> T) -> Result<Option<T>> {
        let Some(_pass) = self.gate.enter_clearing() else { return Ok(None) };
        let mut state = self.enter(call)?;
        if state.timeline.has_captures() {
            state.timeline.spoil_captures();
            return Err(Error::native(ErrorKind::Native, call, CAPTURE_UNSUPPORTED, "SIM_ERROR_CAPTURE_UNSUPPORTED"));
        }
        Ok(Some(work(&mut state)))
    }
}

// SAFETY: the timeline has the work of every stream.
unsafe impl Clearing for Sim {
    fn synchronize(&self) -> Result<bool> {
        let finish = |state: &mut State| {
            state.usage.host_waits += 1;
            state.timeline.finish_all();
        };
        self.unless_capturing("simSynchronize", finish).map(|done| done.is_some())
    }

    fn record(&self) -> Result<Option<Box<dyn Event>>> {
        self.unless_capturing("simContextRecord", |state| {
            state.usage.context_events += 1;
            let clock = state.timeline.clock_of_all();
            self.event(state, clock)
        })
    }

    unsafe fn expect_capture(&self, _stream: Stream) -> Result<Keep> {
        Ok(Arc::new(self.gate.enter_capture()))
    }
}
