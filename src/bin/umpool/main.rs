//! The `umpool` command.

mod bench;
mod compare;
mod explain;
mod import_ur;
mod inspect;
mod output;
#[cfg(test)]
mod properties;
mod report;
mod run;
mod stress;
mod traces;
mod tune;
mod workloads;

use clap::{CommandFactory, Parser};
use std::{ffi::OsString, path::PathBuf, process::ExitCode};
use umpool::{ErrorKind, Result};

/// Memory pools for CUDA, OpenCL and host memory.
///
/// Exit status: 0 done, 1 the run failed, 2 bad usage or input. RUST_LOG=debug logs more.
#[derive(Parser)]
#[command(name = "umpool", version)]
enum Command {
    /// List the devices of every backend
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check a config file, without its devices, and print it with every default filled in
    Check {
        /// The config file
        config: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a commented config file to start from
    Preset {
        #[arg(value_parser = ["host", "cuda", "opencl"])]
        name: String,
    },
    /// Run an unchanged program, and its children, on umpool; it exits as the program does
    Run(run::Options),
    /// What `--explain` adds, for `python -m umpool run`
    #[command(hide = true)]
    Explain {
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run allocation traces through pools, and compare their memory and time
    Replay(compare::Options),
    /// Write a page that shows where a trace's memory goes, and why it ran out; it needs no GPU
    Report(report::Options),
    /// Search pool settings for some traces, and write the best as a config file; it needs no GPU
    Tune(tune::Options),
    /// Time small-block and large-block workloads on pools, beside their raw providers
    Bench(bench::Options),
    /// Run threads, streams, limits and trims at random on pools, and check every block
    Stress(stress::Options),
    /// Turn Unified Runtime's pool setting, UR_L0_USM_ALLOCATOR, into a config file
    ImportUr {
        /// Such as '1;32M;host:1M,4,64K;device:1M,4,64K;shared:0,0,2M'
        #[arg(value_name = "STRING")]
        setting: String,
        /// The file to write [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Devices { json } => inspect::devices(json),
        Command::Check { config, json } => inspect::check(&config, json),
        Command::Preset { name } => output::print(umpool::Config::preset(&name)?.trim_end()),
        Command::Run(options) => run::run(&options),
        Command::Explain { program, arguments } => explain::run(std::process::Command::new(program).args(arguments)),
        Command::Replay(options) => compare::run(&options),
        Command::Report(options) => report::run(&options),
        Command::Tune(options) => tune::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Stress(options) => stress::run(&options),
        Command::ImportUr { setting, output } => {
            let (config, warnings) = import_ur::convert(&setting)?;
            warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
            output.map_or_else(|| output::print(config.trim_end()), |path| output::save(&path, config.clone()))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "umpool", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
    }
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).format_timestamp(None).init();
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error}"));
    ExitCode::from(if error.kind() == ErrorKind::InvalidInput { 2 } else { 1 })
}
