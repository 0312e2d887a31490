//! Searches pool kinds and settings on `sim`, and writes the best as a config.

use crate::pass::Runner;
use crate::simulate::{Contender, Meter, Progress, Room, in_parallel};
use crate::{Failure, Trace, plain};
use umpool_pools::{Limit, Pool, PoolKind, PoolParams};
use umpool_providers::{Bytes, Error, ErrorKind, MemoryKind, ProviderKind, Result, Value, sim::Sim};

/// What CUDA's driver takes, in microseconds, to map a page, to create one, and to take or return a chunk.
const MAP_US: f64 = 28.0;
const PAGE_US: f64 = 11.0;
const CHUNK_US: f64 = 34.0;
/// One more microsecond of driver time for each call weighs as much as this share of the live bytes.
const WEIGHT: f64 = 0.01;
/// A candidate must beat an earlier, plainer one by this much.
const TIE: f64 = 0.001;

/// A kind of pool with some settings, and how it did.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The pool's kind.
    pub kind: PoolKind,
    /// The settings that are not at their defaults, as lines of TOML.
    pub settings: Vec<String>,
    /// The most that it held for any trace.
    pub peak_held_bytes: usize,
    /// Peak held over peak live bytes. This and the next are means over the traces.
    pub held_per_live: f64,
    /// An estimate from the count of driver calls.
    pub driver_us_per_call: f64,
    /// Both of those in one. Lower is better.
    pub score: f64,
    #[serde(skip)]
    values: Vec<(&'static str, Value)>,
}

/// Every combination of the values of some keys, and their defaults.
fn grid(kind: PoolKind, fixed: &[(&'static str, Value)], keys: &[(&'static str, &[Value])]) -> Vec<Candidate> {
    let all = keys.iter().fold(vec![fixed.to_vec()], |so_far, &(key, values)| {
        let with =
            |value: &Value| Vec::from_iter(so_far.iter().map(|base| [&base[..], &[(key, value.clone())]].concat()));
        so_far.iter().cloned().chain(values.iter().flat_map(with)).collect()
    });
    let candidate = |values: Vec<(&'static str, Value)>| {
        let settings = values.iter().map(|(key, value)| format!("{key} = {value}")).collect();
        Candidate {
            kind,
            settings,
            values,
            peak_held_bytes: 0,
            held_per_live: 0.0,
            driver_us_per_call: 0.0,
            score: 0.0,
        }
    };
    all.into_iter().map(candidate).collect()
}

/// `cross_stream_wait` and `overlap_streams` are left alone: a trace cannot show how streams overlap.
fn candidates() -> Vec<Candidate> {
    let sizes = |sizes: &str| Vec::from_iter(sizes.split(' ').map(|size| Value::Text(size.into())));
    let (pages, chunks) = (sizes("2MiB 4MiB 8MiB 16MiB 32MiB 128MiB"), sizes("2MiB 16MiB 512MiB"));
    let (pages, chunks, off) = (("page_size", &pages[..]), ("chunk_size", &chunks[..]), Value::Bool(false));
    let (poolable, slab) = (sizes("64MiB 4GiB"), sizes("2MiB"));
    let slabs = [("max_poolable_size", &poolable[..]), ("slab_min_size", &slab), ("capacity", &[Value::Integer(32)])];
    [
        grid(PoolKind::Stream, &[], &[pages, ("max_views", &[128, 8192].map(Value::Integer))]),
        grid(PoolKind::Stream, &[("stitch", off.clone())], &[pages]),
        grid(PoolKind::Stream, &[("pages", off)], &[chunks]),
        grid(PoolKind::Jemalloc, &[], &[chunks, ("thread_cache", &sizes("1MiB"))]),
        grid(PoolKind::Disjoint, &[], &slabs),
        grid(PoolKind::Proxy, &[], &[]),
    ]
    .concat()
}

/// The best first. Of those that behave alike, only the plainest is kept.
fn rank(mut all: Vec<Candidate>) -> Vec<Candidate> {
    all.sort_by_key(|candidate| candidate.settings.len());
    let mut ranked: Vec<Candidate> = Vec::new();
    for candidate in all {
        let is_alike = |known: &Candidate| {
            (known.score - candidate.score).abs() < TIE && (known.held_per_live - candidate.held_per_live).abs() < TIE
        };
        if !ranked.iter().any(is_alike) {
            ranked.push(candidate);
        }
    }
    ranked.sort_by(|a, b| a.score.total_cmp(&b.score));
    ranked
}

/// The request that ended the job. One that was served later is among the events already.
fn fatal(trace: &Trace) -> Option<&Failure> {
    trace.failure().filter(|failure| failure.has_ended_the_job())
}

fn needed_bytes(trace: &Trace) -> usize {
    fatal(trace).map_or(0, Failure::needed_bytes).max(trace.peak_live_bytes)
}

fn describe(failure: &Failure) -> String {
    let [asked, live, needed] = [failure.requested_bytes, failure.live_bytes, failure.needed_bytes()].map(Bytes);
    format!("a request for {asked} that failed with {live} live, which makes {needed}")
}

/// What is left of a device beside the driver's context and kernels.
fn beside_the_driver(device_bytes: usize) -> usize {
    device_bytes - (device_bytes / 64).min(1 << 30)
}

/// The result of a search.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// A config file with the best candidate.
    pub config: String,
    /// The candidates that fit, best first. Of those that behave alike, only the plainest is here.
    pub ranked: Vec<Candidate>,
    /// How many there were in all.
    pub tried: usize,
    /// How many of those fit.
    pub fitted: usize,
    /// What the config does not cover, in words.
    pub warnings: Vec<String>,
}

/// Finds the pool that suits some traces best, among those with which each fits, with any request that ended its job.
#[derive(Clone, Copy)]
#[must_use]
pub struct Tuner<'a> {
    traces: &'a [Trace],
    limit: Option<usize>,
    device_size: Option<usize>,
    provider: Option<ProviderKind>,
    progress: Progress<'a>,
}

impl<'a> Tuner<'a> {
    /// For the device and the limit that the traces name, if any.
    pub fn new(traces: &'a [Trace]) -> Self {
        Self { traces, limit: None, device_size: None, provider: None, progress: &|_| () }
    }

    /// Keeps only what fits in this limit, and writes it.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// Keeps only what fits on a device of this size, whatever the traces say of theirs.
    pub fn device_size(self, bytes: usize) -> Self {
        Self { device_size: Some(bytes), ..self }
    }

    /// The provider to write. By default it is the one that a trace was recorded on, or else CUDA.
    pub fn provider(self, kind: ProviderKind) -> Self {
        Self { provider: Some(kind), ..self }
    }

    /// Tells this of the search.
    pub fn progress(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    /// Whether the search is for one real device: its size is known, or a job has run out on it.
    #[doc(hidden)]
    pub fn has_a_device(&self) -> bool {
        self.device_room().is_some() || self.traces.iter().any(|trace| trace.failure().is_some())
    }

    fn device_room(&self) -> Option<usize> {
        let room = |trace: &Trace| {
            trace.failure().and_then(Failure::reachable_bytes).or(trace.device_bytes.map(beside_the_driver))
        };
        self.device_size.map(beside_the_driver).or_else(|| self.traces.iter().filter_map(room).min())
    }

    fn chosen_limit(&self) -> Option<usize> {
        let recorded = self.traces.iter().filter_map(|trace| fatal(trace)?.limit_bytes).min();
        self.limit.or(recorded.filter(|_| self.device_size.is_none()))
    }

    fn room(&self) -> Room {
        self.device_room().map_or_else(|| Room::ample_for(self.traces), Room::Known)
    }

    /// Refuses what no pool can do.
    fn check(&self) -> Result<()> {
        let bounds = [(self.chosen_limit(), "the limit of"), (self.device_room(), "the device's room of")];
        let bound = bounds.into_iter().filter_map(|(bytes, what)| Some((bytes?, what))).min();
        for trace in self.traces {
            let (name, peak) = (&trace.name, trace.peak_live_bytes);
            let why = match (bound, fatal(trace)) {
                (None, Some(failure)) => {
                    let advice = "the trace does not say how large the device is, so give its size or a limit";
                    return Err(Error::input(format!("{name} has {}; {advice}", describe(failure))));
                }
                (Some((bytes, _)), Some(failure)) if failure.needed_bytes() > bytes => describe(failure),
                (Some((bytes, _)), _) if peak > bytes => format!("{} live at its peak", Bytes(peak)),
                _ => continue,
            };
            let (bytes, what) = bound.unwrap_or_default();
            let text = format!("{name} has {why}, so no pool can fit it in {what} {}", Bytes(bytes));
            return Err(Error::new(ErrorKind::OutOfMemory, text));
        }
        self.traces.first().map(drop).ok_or_else(|| Error::input("there is no trace to tune for"))
    }

    fn measure(&self, candidate: &Candidate, meter: &Meter<'_>) -> Result<Candidate> {
        let params = PoolParams::new(candidate.kind).limit(self.chosen_limit().map_or(Limit::None, Limit::Bytes));
        let params = candidate.values.iter().try_fold(params, |params, (key, value)| params.set(key, value))?;
        let (mut result, share, advance) =
            (candidate.clone(), 1.0 / self.traces.len() as f64, |steps| meter.add(steps));
        let contender = Contender::new("", |device| params.build(device));
        let open = || contender.open(self.room());
        let peak_of = |pool: &dyn Pool| pool.stats().peak_held_bytes;
        for trace in self.traces {
            let pool = open()?;
            Runner::new(trace, &*pool)?.pass(&mut (), &advance)?;
            let mut held = peak_of(&*pool);
            if let Some(failure) = fatal(trace) {
                let again = open()?;
                Runner::new(trace, &*again)?.retry(failure, &advance)??;
                held = held.max(peak_of(&*again));
            }
            let maps = Sim::of(&**pool.provider()).map_or(0, |sim| sim.usage().page_maps) as f64;
            let driver_us =
                maps * MAP_US + pool.stats().provider_calls as f64 * if maps > 0.0 { PAGE_US } else { CHUNK_US };
            result.peak_held_bytes = result.peak_held_bytes.max(held);
            result.held_per_live += share * held as f64 / needed_bytes(trace).max(1) as f64;
            result.driver_us_per_call += share * driver_us / trace.events.len().max(1) as f64;
        }
        Ok(Candidate { score: result.held_per_live + WEIGHT * result.driver_us_per_call, ..result })
    }

    fn provider_table(&self) -> String {
        use ProviderKind::{Cuda, OpenCl, Os, Sim};
        let recorded = self.traces.iter().find_map(|trace| {
            let (kind, memory) = trace.provider.as_ref()?;
            Some((kind.parse().ok()?, memory.parse::<MemoryKind>().ok()?))
        });
        let recorded = recorded.filter(|(kind, _)| [Cuda, OpenCl, Os].contains(kind));
        match (self.provider.or(recorded.map(|(kind, _)| kind)).unwrap_or(Cuda), recorded) {
            (Sim, _) => {
                let size = self.room().bytes();
                format!(
                    "# For a GPU, put kind = \"cuda\" in place of these two lines.\nkind = \"sim\"\nsize = {size} # {}",
                    Bytes(size)
                )
            }
            (kind @ (Cuda | OpenCl), Some((same, memory))) if same == kind => {
                format!("kind = \"{kind}\"\nmemory = \"{memory}\"")
            }
            (Cuda, _) => "kind = \"cuda\"\nmemory = \"device\"".into(),
            (kind, _) => format!("kind = \"{kind}\""),
        }
    }

    fn config(&self, best: &Candidate) -> String {
        let name = |trace: &Trace| format!("#   {}, with {} live\n", plain(&trace.name), Bytes(needed_bytes(trace)));
        let limit = self.chosen_limit().map(|bytes| format!("limit = {bytes} # {}", Bytes(bytes)));
        format!(
            "# Chosen by `umpool tune` for:\n{}\
             # On a simulated device{} it held at most {}, or {:.3} times the live bytes,\n\
             # for an estimated {:.2} us of driver time a call. Settings that are not listed are best at their defaults.\n\
             version = 1\n\n[providers.gpu]\n{}\n\n[pools.main]\nkind = \"{}\"\nprovider = \"gpu\"\n{}",
            self.traces.iter().map(name).collect::<String>(),
            self.device_room().map(|bytes| format!(" with {} of room", Bytes(bytes))).unwrap_or_default(),
            Bytes(best.peak_held_bytes),
            best.held_per_live,
            best.driver_us_per_call,
            self.provider_table(),
            best.kind,
            best.settings.iter().chain(&limit).fold(String::new(), |text, line| text + line + "\n"),
        )
    }

    /// The error is of the kind `OutOfMemory` if nothing fits.
    pub fn run(self) -> Result<Tuning> {
        PoolParams::new(PoolKind::Proxy).limit(self.limit.map_or(Limit::None, Limit::Bytes)).validate()?;
        self.check()?;
        let steps = |trace: &Trace| trace.events.len() + fatal(trace).map_or(0, |failure| failure.event);
        let all = candidates();
        let meter = Meter::new(self.progress, all.len() * self.traces.iter().map(steps).sum::<usize>());
        let results = in_parallel(&all, |candidate| self.measure(candidate, &meter));
        let (ranked, tried) = (rank(results.iter().flatten().cloned().collect()), all.len());
        let Some(best) = ranked.first() else {
            let why = results.into_iter().find_map(Result::err).map_or_else(String::new, |error| error.to_string());
            let text = format!("none of the {tried} settings fits; the default gave: {why}");
            return Err(Error::new(ErrorKind::OutOfMemory, text));
        };
        let warn = |trace: &Trace| {
            let failure =
                trace.failure().filter(|failure| !failure.was_served_later && !failure.has_ended_the_job())?;
            Some(format!("{} has {}. The job went on without it, so it was left out.", trace.name, describe(failure)))
        };
        let (config, warnings) = (self.config(best), self.traces.iter().filter_map(warn).collect());
        Ok(Tuning { config, tried, fitted: results.iter().flatten().count(), ranked, warnings })
    }
}
