//! `tune`: searches pool kinds and settings on `sim`, and writes the best as a config.

use crate::trace::{self, Trace};
use crate::{output, simulate};
use std::path::PathBuf;
use umpool::{Bytes, Config, Device, Error, ErrorKind, Limit, ProviderKind, Result, sim::Sim};

/// What CUDA's driver takes, in microseconds, to map a page, to create one, and to take or return a chunk.
const MAP_US: f64 = 28.0;
const PAGE_US: f64 = 11.0;
const CHUNK_US: f64 = 34.0;
/// One more microsecond of driver time for each call weighs as much as this share of the live bytes.
const WEIGHT: f64 = 0.01;
/// A candidate must beat an earlier, plainer one by this much.
const TIE: f64 = 0.001;
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// RMM logs or PyTorch snapshots, plain or gzipped
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// Keep only settings with which every trace fits in a size such as 10GiB, and write that limit
    #[arg(long, value_name = "SIZE", value_parser = umpool::parse_size)]
    limit: Option<usize>,
    /// The config file to write
    #[arg(short, long, value_name = "FILE", default_value = "pools.toml")]
    output: PathBuf,
    /// The provider to write [default: cuda if there is a device, and else sim]
    #[arg(long, value_name = "KIND", value_parser = ["cuda", "sim"])]
    provider: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Default, serde::Serialize)]
struct Candidate {
    kind: &'static str,
    /// Lines of TOML.
    settings: Vec<String>,
    /// The highest of any trace.
    peak_held_bytes: usize,
    /// This and the next are means over the traces.
    held_per_live: f64,
    driver_us_per_call: f64,
    score: f64,
}

/// Every combination of the values of some keys. An empty value leaves the key at its default.
fn grid(kind: &'static str, keys: &[(&str, &[&str])]) -> Vec<Candidate> {
    keys.iter().fold(vec![Candidate { kind, ..Candidate::default() }], |so_far, (key, values)| {
        let with = |base: &Candidate, value: &str| {
            let mut candidate = base.clone();
            candidate.settings.extend((!value.is_empty()).then(|| format!("{key} = {value}")));
            candidate
        };
        values.iter().flat_map(|value| so_far.iter().map(move |base| with(base, value))).collect()
    })
}

/// `cross_stream_wait` and `overlap_streams` are left alone: a trace cannot show how streams overlap.
fn candidates() -> Vec<Candidate> {
    let pages = ("page_size", &["", "\"2MiB\"", "\"4MiB\"", "\"8MiB\"", "\"16MiB\"", "\"32MiB\"", "\"128MiB\""][..]);
    let chunks = ("chunk_size", &["", "\"2MiB\"", "\"16MiB\"", "\"512MiB\""][..]);
    let poolable = ("max_poolable_size", &["", "\"64MiB\"", "\"4GiB\""][..]);
    [
        grid("stream", &[pages, ("max_views", &["", "128", "8192"])]),
        grid("stream", &[("stitch", &["false"]), pages]),
        grid("stream", &[("pages", &["false"]), chunks]),
        grid("jemalloc", &[chunks, ("thread_cache", &["", "\"1MiB\""])]),
        grid("disjoint", &[poolable, ("slab_min_size", &["", "\"2MiB\""]), ("capacity", &["", "32"])]),
        grid("proxy", &[]),
    ]
    .concat()
}

impl Candidate {
    fn pool_table(&self, limit: Option<usize>) -> String {
        let limit = limit.map(|bytes| format!("limit = {bytes} # {}", Bytes(bytes)));
        let lines = self.settings.iter().chain(&limit).fold(String::new(), |text, line| text + line + "\n");
        format!("[pools.main]\nkind = \"{}\"\nprovider = \"gpu\"\n{lines}", self.kind)
    }

    fn measure(&self, traces: &[Trace], limit: Option<usize>, advance: &dyn Fn(u64)) -> Result<Self> {
        let device = format!("[providers.gpu]\nkind = \"sim\"\nsize = {}\n", simulate::roomy_size(traces));
        let (config, mut result) = (Config::parse(&(device + &self.pool_table(limit)))?, self.clone());
        for trace in traces {
            let pool = config.open_pool("main")?;
            simulate::pass(trace, &pool, &mut (), advance)?;
            let (stats, share) = (pool.stats(), 1.0 / traces.len() as f64);
            let maps = Sim::of(&**pool.provider()).map_or(0, |sim| sim.usage().page_maps) as f64;
            let driver_us = maps * MAP_US + stats.provider_calls as f64 * if maps > 0.0 { PAGE_US } else { CHUNK_US };
            result.peak_held_bytes = result.peak_held_bytes.max(stats.peak_held_bytes);
            result.held_per_live += share * stats.peak_held_bytes as f64 / trace.peak_live_bytes.max(1) as f64;
            result.driver_us_per_call += share * driver_us / trace.events.len() as f64;
        }
        Ok(Self { score: result.held_per_live + WEIGHT * result.driver_us_per_call, ..result })
    }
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

fn config_text(best: &Candidate, traces: &[Trace], options: &Options) -> String {
    let has_gpu = || Device::list(ProviderKind::Cuda).is_ok_and(|devices| !devices.is_empty());
    let provider = match options.provider.as_deref().map_or_else(has_gpu, |kind| kind == "cuda") {
        true => "kind = \"cuda\"\nmemory = \"device\"".into(),
        false => format!(
            "# For a GPU, put kind = \"cuda\" in place of these two lines.\nkind = \"sim\"\nsize = \"{}GiB\"",
            simulate::roomy_size(traces) >> 30
        ),
    };
    let name =
        |trace: &Trace| format!("#   {}, with {} live\n", output::plain(&trace.name), Bytes(trace.peak_live_bytes));
    format!(
        "# Chosen by `umpool tune` for:\n{}\
         # On a simulated device it held at most {}, or {:.3} times the live bytes,\n\
         # for an estimated {:.2} us of driver time a call. Settings that are not listed are best at their defaults.\n\
         version = 1\n\n[providers.gpu]\n{provider}\n\n{}",
        traces.iter().map(name).collect::<String>(),
        Bytes(best.peak_held_bytes),
        best.held_per_live,
        best.driver_us_per_call,
        best.pool_table(options.limit),
    )
}

pub fn run(options: &Options) -> Result<()> {
    output::protect(&options.traces, &options.output)?;
    if let Some(limit) = options.limit {
        crate::compare::every_kind(ProviderKind::Sim)?.with_limit(Limit::Bytes(limit))?;
    }
    let (traces, all) = (trace::load(&options.traces)?, candidates());
    let no_fit = |why: String| Error::new(ErrorKind::OutOfMemory, why);
    if let Some(trace) = traces.iter().find(|trace| options.limit.is_some_and(|limit| limit < trace.peak_live_bytes)) {
        let live = Bytes(trace.peak_live_bytes);
        return Err(no_fit(format!("{} has {live} live at its peak, so no pool can fit it in the limit", trace.name)));
    }
    let steps = all.len() * traces.iter().map(|trace| trace.events.len()).sum::<usize>();
    let measure = |candidate: &Candidate, advance: &dyn Fn(u64)| candidate.measure(&traces, options.limit, advance);
    let results = simulate::in_parallel("searching", steps, &all, measure);
    let ranked = rank(results.iter().flatten().cloned().collect());
    let Some(best) = ranked.first() else {
        let why = results.into_iter().find_map(Result::err).map_or_else(String::new, |error| error.to_string());
        return Err(no_fit(format!("none of the {} settings fits; the default gave: {why}", all.len())));
    };
    output::save(&options.output, config_text(best, &traces, options))?;
    let shown = &ranked[..ranked.len().min(SHOWN)];
    let row = |candidate: &Candidate| {
        [
            candidate.kind.into(),
            if candidate.settings.is_empty() { "(defaults)".into() } else { candidate.settings.join(", ") },
            Bytes(candidate.peak_held_bytes).to_string(),
            format!("{:.3}", candidate.held_per_live),
            format!("{:.2}", candidate.driver_us_per_call),
            format!("{:.3}", candidate.score),
        ]
    };
    let header = ["kind", "settings", "peak held", "held/live", "driver us/call", "score"];
    if options.json { output::json(&shown) } else { output::table(header, 2, shown.iter().map(row)) }?;
    let (tried, fitted, path) = (all.len(), results.iter().flatten().count(), options.output.display());
    output::note(format_args!("Tried {tried} settings, of which {fitted} fitted. Wrote the first to {path}."));
    Ok(())
}
