//! Measures a pool on a trace.

use crate::pass::Runner;
use crate::simulate::{Meter, Progress};
use crate::{Trace, verify::Verifier};
use std::time::Duration;
use umpool_pools::Pool;
use umpool_providers::{Error, ErrorKind, Result};

/// Warm passes stop once this much time has gone by.
const WARM_TIME: Duration = Duration::from_secs(1);

/// What a replay has measured. Memory and calls are those of its first pass.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The most that the pool held.
    pub peak_held_bytes: usize,
    /// How often it called its provider.
    pub provider_calls: u64,
    /// The time of the first pass.
    pub first_pass: Duration,
    /// The mean time of an allocation or a free in the last.
    pub ns_per_call: f64,
    /// Whether the blocks were checked, and were right.
    pub is_verified: bool,
    /// Why the pool did not finish.
    pub error: Option<Error>,
}

/// Runs a trace's allocations and frees through a pool, in stream order, on a new attached stream for each of its own.
#[derive(Clone, Copy)]
#[must_use]
pub struct Replayer<'a> {
    trace: &'a Trace,
    verifies: bool,
    warm_passes: usize,
    progress: Progress<'a>,
}

impl<'a> Replayer<'a> {
    /// One pass, unchecked.
    pub fn new(trace: &'a Trace) -> Self {
        Self { trace, verifies: false, warm_passes: 0, progress: &|_| () }
    }

    /// Checks, in the first pass, that live blocks never overlap and, on real memory, that their contents survive.
    pub fn verify(self, verifies: bool) -> Self {
        Self { verifies, ..self }
    }

    /// Runs the trace again for its warm time, this often or until a second has gone by.
    pub fn warm_passes(self, warm_passes: usize) -> Self {
        Self { warm_passes, ..self }
    }

    /// Tells this of each pass.
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// It frees every block again. The streams stay attached for the rest of the pool's life.
    pub fn run(self, pool: &dyn Pool) -> Outcome {
        let mut outcome = Outcome::default();
        outcome.error = self.measure(pool, &mut outcome).err();
        outcome
    }

    fn measure(self, pool: &dyn Pool, outcome: &mut Outcome) -> Result<()> {
        let (mut runner, events) = (Runner::new(self.trace, pool)?, self.trace.events.len());
        let meter = Meter::new(self.progress, events);
        let first = match self.verifies {
            true => runner.pass(&mut Verifier::new(&**pool.provider(), self.trace.slots), &|steps| meter.add(steps)),
            false => runner.pass(&mut (), &|steps| meter.add(steps)),
        };
        let stats = pool.stats();
        (outcome.peak_held_bytes, outcome.provider_calls) = (stats.peak_held_bytes, stats.provider_calls);
        let (mut last, mut total) = (first.clone()?, first?);
        (outcome.first_pass, outcome.is_verified) = (last, self.verifies);
        for pass in 0..self.warm_passes {
            if total > WARM_TIME && (pass > 0 || !self.verifies) {
                break;
            }
            let meter = Meter::new(self.progress, events);
            match runner.pass(&mut (), &|steps| meter.add(steps)) {
                Ok(time) => (last, total) = (time, total + time),
                // The trace itself has run. A repeat starts from another layout, and under a limit it may not fit.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                Err(error) => return Err(error),
            }
        }
        outcome.ns_per_call = last.as_nanos() as f64 / events.max(1) as f64;
        Ok(())
    }
}
