//! `tune`: searches pool kinds and settings, and writes the best as a config.

use crate::{output, traces};
use std::path::PathBuf;
use umpool::trace::{Candidate, Tuner, Tuning};
use umpool::{Bytes, Device, ProviderKind, Result};

const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// RMM logs or PyTorch snapshots, plain or gzipped
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// Keep only settings with which every trace fits in a size such as 10GiB, and write that limit
    #[arg(long, value_name = "SIZE", value_parser = umpool::parse_size)]
    limit: Option<usize>,
    /// Keep only settings that fit on a device of this size, such as 80GiB [default: what the traces say]
    #[arg(long, value_name = "SIZE", value_parser = umpool::parse_size)]
    device_size: Option<usize>,
    /// The config file to write
    #[arg(short, long, value_name = "FILE", default_value = "pools.toml")]
    output: PathBuf,
    /// The provider to write [default: cuda or the traces' own; sim if neither they nor this machine show a device]
    #[arg(long, value_name = "KIND", value_parser = ["cuda", "sim"])]
    provider: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    output::protect(&traces::files(&options.traces), &options.output)?;
    let (traces, progress) = (traces::load(&options.traces)?, output::share_done("searching"));
    let tuner = options.limit.into_iter().fold(Tuner::new(&traces).progress(&progress), Tuner::limit);
    let tuner = options.device_size.into_iter().fold(tuner, Tuner::device_size);
    let has_gpu = || Device::list(ProviderKind::Cuda).is_ok_and(|devices| !devices.is_empty());
    let tuner = match &options.provider {
        Some(kind) => tuner.provider(kind.parse()?),
        None if tuner.has_a_device() || has_gpu() => tuner,
        None => {
            output::note(
                "No device is known, so the config is for sim. For a real one, give --device-size or --provider cuda.",
            );
            tuner.provider(ProviderKind::Sim)
        }
    };
    let tuned = tuner.run();
    drop(progress);
    let Tuning { config, ranked, tried, fitted, warnings, .. } = tuned?;
    output::save(&options.output, config)?;
    let shown = &ranked[..ranked.len().min(SHOWN)];
    let row = |candidate: &Candidate| {
        [
            candidate.kind.to_string(),
            if candidate.settings.is_empty() { "(defaults)".into() } else { candidate.settings.join(", ") },
            Bytes(candidate.peak_held_bytes).to_string(),
            format!("{:.3}", candidate.held_per_live),
            format!("{:.2}", candidate.driver_us_per_call),
            format!("{:.3}", candidate.score),
        ]
    };
    let header = ["kind", "settings", "peak held", "held/live", "driver us/call", "score"];
    if options.json { output::json(&shown) } else { output::table(header, 2, shown.iter().map(row)) }?;
    warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    let path = options.output.display();
    output::note(format_args!("Tried {tried} settings, of which {fitted} fitted. Wrote the first to {path}."));
    Ok(())
}
