//! Pools on simulated devices, many at a time. Reports and tuning share it.

use crate::Trace;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool_pools::Pool;
use umpool_providers::{Provider, ProviderKind, ProviderParams, Result, sim::Sim};

/// Is told, from any thread, what share of some work is done, from 0 to 1.
pub type Progress<'a> = &'a (dyn Fn(f64) + Sync);

pub(crate) struct Meter<'a> {
    progress: Progress<'a>,
    done: AtomicUsize,
    steps: usize,
}

impl<'a> Meter<'a> {
    pub(crate) fn new(progress: Progress<'a>, steps: usize) -> Self {
        Self { progress, done: 0.into(), steps }
    }

    pub(crate) fn add(&self, steps: usize) {
        (self.progress)(((self.done.fetch_add(steps, Relaxed) + steps) as f64 / self.steps.max(1) as f64).min(1.0));
    }
}

/// The size of a simulated device.
#[derive(Clone, Copy)]
pub(crate) enum Room {
    Known(usize),
    /// No pool should run out on it, unless it has a limit.
    Ample(usize),
}

impl Room {
    pub(crate) fn ample_for(traces: &[Trace]) -> Self {
        let need =
            |trace: &Trace| trace.failure().map_or(0, |failure| failure.needed_bytes()).max(trace.peak_live_bytes);
        let peak = traces.iter().map(need).max().unwrap_or(0);
        Self::Ample(if peak <= 8 << 30 { 80 << 30 } else { (peak.min(1 << 41) * 10).next_multiple_of(1 << 30) })
    }

    /// Within what `sim` accepts.
    pub(crate) fn bytes(self) -> usize {
        let (Self::Known(bytes) | Self::Ample(bytes)) = self;
        bytes.clamp(4096, 20 << 40)
    }

    fn device(self) -> Result<Arc<dyn Provider>> {
        ProviderParams::new(ProviderKind::Sim).size(self.bytes()).build()
    }
}

type Open<'a> = dyn Fn(Room) -> Result<Arc<dyn Pool>> + Sync + 'a;

/// A pool for a report to compare.
pub struct Contender<'a> {
    name: String,
    open: Box<Open<'a>>,
}

impl<'a> Contender<'a> {
    /// `open` makes the pool on a simulated device. It is called for each run.
    pub fn new(name: &str, open: impl Fn(Arc<dyn Provider>) -> Result<Arc<dyn Pool>> + Sync + 'a) -> Self {
        Self { name: name.into(), open: Box::new(move |room| open(room.device()?)) }
    }

    /// `open` makes the device too: of this size, or else of any.
    #[doc(hidden)]
    pub fn with_device(name: &str, open: impl Fn(Option<usize>) -> Result<Arc<dyn Pool>> + Sync + 'a) -> Self {
        let open = move |room: Room| open(matches!(room, Room::Known(_)).then(|| room.bytes()));
        Self { name: name.into(), open: Box::new(open) }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn open(&self, room: Room) -> Result<Arc<dyn Pool>> {
        (self.open)(room).inspect(|pool| Sim::of(&**pool.provider()).into_iter().for_each(Sim::round_like_a_driver))
    }
}

/// Maps `jobs` on every processor.
pub(crate) fn in_parallel<J: Sync, T: Send>(jobs: &[J], work: impl Fn(&J) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < jobs.len());
        indices.map(|index| (index, work(&jobs[index]))).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let mut done: Vec<_> = std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, worker).ok();
        let (others, own): (Vec<_>, _) = ((1..threads).filter_map(start).collect(), worker());
        let join = |worker: std::thread::ScopedJoinHandle<'_, _>| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        others.into_iter().flat_map(join).chain(own).collect()
    });
    done.sort_by_key(|&(index, _)| index);
    done.into_iter().map(|(_, result)| result).collect()
}
