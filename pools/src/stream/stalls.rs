//! Tells waits that hold work up from those that cost nothing, by asking later whether the awaited work is done.

use std::sync::Arc;
use std::time::{Duration, Instant};
use umpool_providers::{Event, Result};

pub(super) struct Stalls {
    /// How long an event may take with no work before it; `None` if stalls are not counted.
    delay: Option<Duration>,
    /// An event that a stream has waited for, and when only real work could still keep it from being done.
    sample: Option<(Arc<dyn Event>, Instant)>,
    in_a_row: u32,
}

impl Stalls {
    pub(super) fn new(delay: Option<Duration>) -> Self {
        Self { delay, sample: None, in_a_row: 0 }
    }

    pub(super) fn in_a_row(&self) -> u32 {
        self.in_a_row
    }

    pub(super) fn forget(&mut self) {
        *self = Self::new(self.delay);
    }

    /// Notes that a stream is about to wait for `event`.
    pub(super) fn note_wait(&mut self, event: &Arc<dyn Event>) -> Result<()> {
        let Some(delay) = self.delay else { return Ok(()) };
        let now = Instant::now();
        match &mut self.sample {
            // Waits take the device some time too, so a burst of them must not pass for work.
            Some((_, due)) if now < *due => *due = due.checked_add(delay / 16).unwrap_or(*due),
            sample => {
                if let Some((earlier, _)) = sample {
                    self.in_a_row = if earlier.is_done()? { 0 } else { self.in_a_row.saturating_add(1) };
                }
                *sample = now.checked_add(delay).map(|due| (event.clone(), due));
            }
        }
        Ok(())
    }
}
