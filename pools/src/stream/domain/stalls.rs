//! Tells waits that hold work up from those that cost nothing, by asking later whether the awaited work is done.

use crate::stream::policy::Streak;
use std::sync::Arc;
use std::time::{Duration, Instant};
use umpool_providers::{Event, Result};

pub(super) struct Stalls {
    /// How long an event may take with no work before it; `None` if stalls are not counted.
    delay: Option<Duration>,
    /// An event that a stream has waited for, and when only real work could still keep it from being done.
    sample: Option<(Arc<dyn Event>, Instant)>,
    streak: Streak,
}

impl Stalls {
    pub(super) fn new(delay: Option<Duration>) -> Self {
        Self { delay, sample: None, streak: Streak::Calm(0) }
    }

    pub(super) fn streak(&self) -> Streak {
        self.streak
    }

    /// A new one with the same delay.
    pub(super) fn sibling(&self) -> Self {
        Self::new(self.delay)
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
                    self.streak = self.streak.then(!earlier.is_done()?);
                }
                *sample = now.checked_add(delay).map(|due| (event.clone(), due));
            }
        }
        Ok(())
    }
}
