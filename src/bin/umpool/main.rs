//! The `umpool` command.

mod bench;
mod compare;
mod import_ur;
mod inspect;
mod output;
#[cfg(test)]
mod properties;
mod replay;
mod report;
mod run;
mod simulate;
mod stress;
mod trace;
mod tune;
mod verify;
mod workloads;

use clap::{CommandFactory, Parser};
use std::{path::PathBuf, process::ExitCode};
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
    /// Run allocation traces through pools, and compare their memory and time
    Replay(compare::Options),
    /// Write a page that shows where a trace's memory goes; it needs no GPU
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
        Command::Replay(options) => compare::run(&options),
        Command::Report(options) => report::run(&options),
        Command::Tune(options) => tune::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Stress(options) => stress::run(&options),
        Command::ImportUr { setting, output: None } => output::print(import_ur::convert(&setting)?.trim_end()),
        Command::ImportUr { setting, output: Some(path) } => output::save(&path, import_ur::convert(&setting)?),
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
