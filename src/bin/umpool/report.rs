//! `report`: one self-contained page on where a trace's memory goes, and why it ran out.

use crate::{compare, output, traces};
use std::path::PathBuf;
use umpool::trace::{Contender, Reporter};
use umpool::{Config, Error, PoolKind, PoolParams, Result};

#[derive(clap::Args)]
pub struct Options {
    /// An RMM log or a PyTorch snapshot, plain or gzipped [default: an embedded trace of a BERT server]
    trace: Option<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// Show this file's pools, each moved to a simulated device [default: one of each kind]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Show only this pool
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The size of the device that the job ran on, such as 80GiB [default: what the trace says]
    #[arg(long, value_name = "SIZE", value_parser = umpool::parse_size)]
    device_size: Option<usize>,
    /// Write the call sites as a heap profile for pprof too
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
}

/// The same pools, recording nothing, on simulated devices. Without a size, those that were not simulated get the default.
fn on_sim(config: &Config, size: Option<usize>) -> Result<Config> {
    let mut root = toml::Table::try_from(config).map_err(|error| Error::input(error.to_string()))?;
    for (section, entries) in root.iter_mut().filter_map(|(name, value)| Some((name, value.as_table_mut()?))) {
        for entry in entries.iter_mut().filter_map(|(_, entry)| entry.as_table_mut()) {
            entry.retain(|key, _| !["trace", "flight_recorder", "call_sites"].contains(&key));
            if section == "providers" && (entry["kind"].as_str() != Some("sim") || size.is_some()) {
                *entry = toml::Table::from_iter([("kind".into(), "sim".into())]);
                entry.extend(size.map(|bytes| ("size".into(), (bytes as i64).into())));
            }
        }
    }
    Config::parse(&root.to_string())
}

pub fn run(options: &Options) -> Result<()> {
    let inputs = [traces::files(options.trace.as_slice()), Vec::from_iter(options.config.clone())].concat();
    options.pprof.iter().chain([&options.output]).try_for_each(|path| output::protect(&inputs, path))?;
    if options.pprof.as_ref() == Some(&options.output) {
        return Err(Error::input("the page and the profile need different files"));
    }
    let traces = traces::load(options.trace.as_slice())?;
    let (config, progress) =
        (options.config.as_ref().map(Config::from_path).transpose()?, output::share_done("replaying"));
    let reporter = Reporter::new(&traces).progress(&progress);
    let reporter = options.device_size.into_iter().fold(reporter, Reporter::device_size);
    let report = match (&config, &options.pool) {
        (Some(config), only) => {
            let contender = |name| Contender::with_device(name, move |size| on_sim(config, size)?.open_pool(name));
            reporter.pools(compare::chosen_pools(config, only.as_deref()).into_iter().map(contender))
        }
        (None, Some(name)) => {
            let kind: PoolKind =
                name.parse().map_err(|error: Error| Error::input(format!("there is no pool `{name}`: {error}")))?;
            reporter.pools([Contender::new(name, move |device| PoolParams::new(kind).build(device))])
        }
        (None, None) => reporter,
    }
    .run()?;
    drop(progress);
    output::print(report.summary())?;
    output::save(&options.output, report.html())?;
    output::note(format_args!("Wrote {}.", options.output.display()));
    if let Some(path) = &options.pprof {
        std::fs::File::create(path)
            .and_then(|file| report.write_pprof(file))
            .map_err(|error| output::unwritable(path, error))?;
        output::note(format_args!("Wrote {}.", path.display()));
    }
    Ok(())
}
