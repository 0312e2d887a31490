//! `report`: one self-contained page on where a trace's memory goes.

mod charts;
mod measure;
mod page;

use crate::{compare, output, simulate, trace};
use std::path::PathBuf;
use umpool::{Config, PoolKind, Result};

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
}

pub fn run(options: &Options) -> Result<()> {
    output::protect(options.trace.iter().chain(&options.config), &options.output)?;
    let traces = trace::load(options.trace.as_slice())?;
    let config = match &options.config {
        Some(path) => simulate::on_sim(&Config::from_path(path)?)?,
        None => {
            let kinds = [PoolKind::Stream, PoolKind::Jemalloc, PoolKind::Disjoint, PoolKind::Proxy];
            let pools = kinds.map(|kind| format!("pools.{kind}.kind = '{kind}'\n")).concat();
            let size = simulate::roomy_size(&traces);
            Config::parse(&format!("providers.sim = {{ kind = 'sim', size = {size} }}\n{pools}"))?
        }
    };
    let (names, mut sections) = (compare::chosen_pools(&config, options.pool.as_deref()), Vec::new());
    for trace in &traces {
        let measure = |name: &&str, advance: &dyn Fn(u64)| measure::run(trace, name, &config.open_pool(name)?, advance);
        let runs = simulate::in_parallel(&trace.name, names.len() * trace.events.len(), &names, measure);
        let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
        output::print(output::plain(format_args!("{}: {}", trace.name, page::verdict(trace, &runs).join(" "))))?;
        sections.push(page::section(trace, &runs));
    }
    output::save(&options.output, page::whole(&traces[0].name, &sections).into_string())?;
    output::note(format_args!("Wrote {}.", options.output.display()));
    Ok(())
}
