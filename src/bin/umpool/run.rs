//! `umpool run`: becomes another program, with libraries preloaded.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use umpool::{Config, Error, ErrorKind, MemoryKind, ProviderKind, Result};

#[derive(clap::Args)]
pub struct Options {
    /// The pools' config [default: UMPOOL_CONFIG, or else none]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve `malloc` too
    #[arg(long)]
    malloc: bool,
    /// Record the device's allocations and their call sites, for `umpool report`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// If it runs out of memory, say why and write a report
    #[arg(long)]
    explain: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Looks beside this command, in its installation's `lib`, and along `LD_LIBRARY_PATH`.
fn find_library(name: &str) -> Result<PathBuf> {
    let beside =
        std::env::current_exe().into_iter().flat_map(|exe| [exe.with_file_name(""), exe.with_file_name("../lib")]);
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = beside.chain(std::env::split_paths(&path).filter(|folder| !folder.as_os_str().is_empty()));
    folders.filter_map(|folder| folder.join(name).canonicalize().ok()).next().ok_or_else(|| {
        let advice = "install it with `cargo build --release --workspace && bindings/c/install.sh PREFIX`";
        Error::new(
            ErrorKind::Unavailable,
            format!("{name} is neither with this command nor on LD_LIBRARY_PATH; {advice}"),
        )
    })
}

/// Adds to a variable that is a list.
fn extend(command: &mut Command, variable: &str, item: &Path) -> Result<()> {
    let set = command.get_envs().find(|(name, _)| *name == variable).and_then(|(_, value)| value.map(OsString::from));
    let old = set.or_else(|| std::env::var_os(variable)).filter(|old| !old.is_empty());
    let items = old.iter().flat_map(std::env::split_paths).chain([item.into()]);
    let list = std::env::join_paths(items)
        .map_err(|_| Error::input(format!("{variable} cannot name {}: it has a colon", item.display())))?;
    command.env(variable, list);
    Ok(())
}

fn preload(command: &mut Command, name: &str) -> Result<()> {
    let library = find_library(name)?;
    // A space ends an entry of LD_PRELOAD, and not one of LD_LIBRARY_PATH.
    if library.as_os_str().as_encoded_bytes().contains(&b' ') {
        extend(command, "LD_LIBRARY_PATH", &library.with_file_name(""))?;
        return extend(command, "LD_PRELOAD", name.as_ref());
    }
    extend(command, "LD_PRELOAD", &library)
}

/// The program may change its directory.
fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| Error::input(format!("{}: {error}", path.display())))
}

fn check(path: &Path, has_malloc: bool) -> Result<()> {
    let config = Config::from_path(path)?;
    let has_cuda =
        config.recipes(ProviderKind::Cuda).iter().any(|recipe| recipe.provider.memory_kind() != MemoryKind::Managed);
    let heap = has_malloc.then(|| config.heap_recipe()).transpose().map_err(|error| error.context(path.display()))?;
    if !has_cuda && heap.flatten().is_none() {
        let advice = if has_malloc { "nor on private OS memory" } else { "and one on OS memory needs --malloc" };
        return Err(Error::input(format!(
            "{}: it has no pool on CUDA's device or pinned memory, {advice}",
            path.display()
        )));
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    let [program, arguments @ ..] = &options.command[..] else { return Err(Error::input("name a program")) };
    let mut command = Command::new(program);
    let inherited = std::env::var_os("UMPOOL_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(path) = options.config.as_ref().or(inherited.as_ref()) {
        check(path, options.malloc)?;
        command.env("UMPOOL_CONFIG", absolute(path)?);
    }
    options.malloc.then(|| preload(&mut command, "libumpool_malloc.so")).transpose()?;
    preload(&mut command, "libumpool_cuda.so")?;
    if let Some(path) = &options.trace {
        // The library takes a file that has rows for another process's.
        if !path.to_string_lossy().contains('{')
            && path.metadata().ok().is_none_or(|about| about.is_file() || about.is_dir())
        {
            std::fs::write(path, "")
                .map_err(|error| Error::input(format!("cannot record to {}: {error}", path.display())))?;
        }
        command.env("UMPOOL_TRACE", absolute(path)?);
    }
    if options.explain {
        return crate::explain::run(command.args(arguments));
    }
    let error = command.args(arguments).exec();
    Err(Error::input(format!("{}: {error}", program.display())))
}
