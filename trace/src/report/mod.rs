//! Where a trace's memory goes, and why it ran out: as text, as one self-contained page, and as a pprof profile.

mod charts;
mod diagnosis;
mod findings;
mod frames;
mod habits;
mod measure;
mod page;
mod places;
mod pprof;

use crate::pass::Runner;
use crate::simulate::{Contender, Meter, Progress, Room, in_parallel};
use crate::{Failure, Trace};
pub use diagnosis::Cause;
use findings::{Findings, Retry};
use umpool_pools::{PoolKind, PoolParams};
use umpool_providers::{ErrorKind, Result};

/// Makes a [`Report`]. It needs no GPU: pools run on simulated devices.
#[must_use]
pub struct Reporter<'t, 'a> {
    traces: &'t [Trace],
    pools: Vec<Contender<'a>>,
    device_size: Option<usize>,
    progress: Progress<'a>,
}

fn retry(trace: &Trace, failure: &Failure, pool: &Contender<'_>, room: Room, meter: &Meter<'_>) -> Result<Retry> {
    let pool = pool.open(room)?;
    match Runner::new(trace, &*pool)?.retry(failure, &|steps| meter.add(steps)) {
        Ok(Ok(())) => Ok(Retry::Served(pool.stats().peak_held_bytes)),
        Ok(Err(_)) => Ok(Retry::Refused),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(Retry::FailedEarlier),
        Err(error) => Err(error),
    }
}

impl<'t, 'a> Reporter<'t, 'a> {
    /// It compares one pool of each built-in kind.
    pub fn new(traces: &'t [Trace]) -> Self {
        let kinds = [PoolKind::Stream, PoolKind::Jemalloc, PoolKind::Disjoint, PoolKind::Proxy];
        let pools = kinds.map(|kind| Contender::new(kind.name(), move |device| PoolParams::new(kind).build(device)));
        Self { traces, pools: pools.into(), device_size: None, progress: &|_| () }
    }

    /// Compares these instead. The verdict on the peak is for the first that finishes.
    pub fn pools(self, pools: impl IntoIterator<Item = Contender<'a>>) -> Self {
        Self { pools: pools.into_iter().collect(), ..self }
    }

    /// The size of the device on which the traces were recorded, in place of what they say.
    pub fn device_size(self, bytes: usize) -> Self {
        Self { device_size: Some(bytes), ..self }
    }

    /// Tells this of the replays.
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// Replays each trace through each pool. For native call sites it reads the programs and libraries that they name.
    pub fn run(self) -> Result<Report<'t>> {
        let steps = |trace: &Trace| trace.events.len() + trace.failure().map_or(0, |failure| failure.event);
        let meter = Meter::new(self.progress, self.pools.len() * self.traces.iter().map(steps).sum::<usize>());
        let (ample, mut all) = (Room::ample_for(self.traces), Vec::new());
        for trace in self.traces {
            let mut findings = Findings::new(trace, self.device_size);
            let measure =
                |pool: &Contender<'_>| measure::run(trace, pool.name(), &*pool.open(ample)?, &|steps| meter.add(steps));
            findings.runs = in_parallel(&self.pools, measure).into_iter().collect::<Result<_>>()?;
            if let Some(diagnosis) = findings.diagnosis {
                let room = diagnosis.room().map_or(ample, Room::Known);
                let retry = |pool: &Contender<'_>| retry(trace, diagnosis.failure, pool, room, &meter);
                findings.retries = in_parallel(&self.pools, retry).into_iter().collect::<Result<_>>()?;
            }
            all.push(findings);
        }
        all.sort_by_key(|findings| findings.diagnosis.is_none());
        Ok(Report(all))
    }
}

/// What was found in some traces. Those with a failed request come first.
pub struct Report<'a>(Vec<Findings<'a>>);

impl Report<'_> {
    /// Why the first such request failed, if there is one.
    pub fn cause(&self) -> Option<Cause> {
        self.0.first()?.cause()
    }

    /// Each trace's verdict and top call sites, as plain text.
    pub fn summary(&self) -> String {
        self.0.iter().map(Findings::summary).collect::<Vec<_>>().join("\n")
    }

    /// One page that needs no other file, and runs no script.
    pub fn html(&self) -> String {
        page::whole(&self.0).into_string()
    }

    /// Writes a heap profile for pprof.
    pub fn write_pprof(&self, to: impl std::io::Write) -> std::io::Result<()> {
        pprof::write(&self.0, to)
    }
}
