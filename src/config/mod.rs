//! Config files: named providers and pools.

mod kinds;
mod open;
mod parse;
mod recipes;
mod show;

use crate::{Budget, DriverContext, Error, Limit, PoolParams, ProviderParams, Recorder, Result, Value};
pub use kinds::{Settings, register_pool_kind, register_provider_kind};
pub use recipes::Recipe;
use std::{io::Read, path::Path};

const MAX_BYTES: usize = 1 << 20;
const PRESETS: [(&str, &str); 3] = [
    ("host", include_str!("../../config/host.toml")),
    ("cuda", include_str!("../../config/cuda.toml")),
    ("opencl", include_str!("../../config/opencl.toml")),
];

/// A kind with its settings: built in, or registered by the program.
#[derive(Clone, Debug)]
enum Spec<Params> {
    BuiltIn(Params),
    Custom(&'static str, Settings),
}

#[derive(Clone, Debug)]
struct ProviderEntry {
    name: String,
    /// `file:line`, for errors.
    place: String,
    spec: Spec<ProviderParams>,
    /// The pool that a fixed provider takes its block from.
    pool: Option<usize>,
}

#[derive(Clone, Debug)]
struct PoolEntry {
    name: String,
    place: String,
    spec: Spec<PoolParams>,
    provider: usize,
    shared_limit: Option<usize>,
    budget: Option<usize>,
    trace: Option<TraceEntry>,
}

#[derive(Clone, Debug)]
struct TraceEntry {
    path: String,
    flight_recorder: u32,
    call_sites: bool,
}

impl TraceEntry {
    fn recorder(&self) -> Recorder {
        Recorder::new(&self.path).flight_recorder(self.flight_recorder).call_sites(self.call_sites)
    }
}

impl PoolEntry {
    fn within(&self, budgets: &[Budget], params: &PoolParams) -> PoolParams {
        self.budget.into_iter().fold(params.clone(), |params, index| params.budget(budgets[index].clone()))
    }
}

/// A checked config file. Reading one touches no driver; `open` does.
///
/// It displays as TOML, and serialises, with every default filled in.
///
/// ```
/// let config = umpool::Config::parse(
///     r#"
///     [providers.gpu]
///     kind = "sim"
///
///     [pools.main]
///     provider = "gpu"
///     limit = "70GiB"
///     "#,
/// )?;
/// assert_eq!(config.open()?.get("main")?.stats().limit_bytes, Some(70 << 30));
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    shared_limits: Vec<(String, usize)>,
    budgets: Vec<(String, Limit)>,
    providers: Vec<ProviderEntry>,
    pools: Vec<PoolEntry>,
}

impl Config {
    /// Reads a config from text.
    pub fn parse(text: &str) -> Result<Self> {
        parse::parse("config", text)
    }

    /// Reads a config file of at most 1 MiB.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self> {
        let (name, mut bytes) = (path.as_ref().display().to_string(), Vec::new());
        let read = std::fs::File::open(&path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        match read.map_err(|error| Error::input(format!("{name}: {error}")))? {
            ..=MAX_BYTES => parse::parse(&name, &encoding_rs::UTF_8.decode(&bytes).0),
            _ => Err(too_long(&name)),
        }
    }

    /// Reads the file that the variable `UMPOOL_CONFIG` names.
    pub fn from_env() -> Result<Self> {
        crate::global::heap::yield_config();
        let path = std::env::var_os("UMPOOL_CONFIG").filter(|path| !path.is_empty());
        Self::from_path(
            path.ok_or_else(|| Error::input("UMPOOL_CONFIG is not set; set it to the path of a config file"))?,
        )
    }

    /// The text of a commented preset: `host`, `cuda` or `opencl`.
    pub fn preset(name: &str) -> Result<&'static str> {
        Ok(PRESETS[find("preset", name, PRESETS.iter().map(|(name, _)| *name))?].1)
    }

    /// The pools' names, in the order of the file.
    pub fn pool_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.pools.iter().map(|pool| pool.name.as_str())
    }

    /// Gives every built-in pool this limit.
    pub fn with_limit(mut self, limit: Limit) -> Result<Self> {
        for pool in &mut self.pools {
            if let Spec::BuiltIn(params) = &mut pool.spec {
                *params = params.clone().limit(limit);
                params.validate()?;
            }
        }
        Ok(self)
    }

    /// New ones, for one opening of the config.
    fn open_budgets(&self) -> Vec<Budget> {
        self.budgets.iter().map(|&(_, limit)| Budget::new(limit)).collect()
    }

    /// Moves every built-in provider that has a device to this one, so that one file serves each device in turn.
    #[must_use]
    pub fn with_device(mut self, device: u32) -> Self {
        for provider in &mut self.providers {
            if let Spec::BuiltIn(params) = &mut provider.spec
                && let Ok(moved) = params.clone().set("device", &Value::Integer(device.into()))
            {
                *params = moved;
            }
        }
        self
    }

    /// Makes each provider of the context's driver use it, instead of a shared one. A provider's `device` is then its
    /// place in the context. It is an error if the config has no such provider.
    pub fn with_context(mut self, context: &DriverContext) -> Result<Self> {
        let mut is_used = false;
        for provider in &mut self.providers {
            if let Spec::BuiltIn(params) = &mut provider.spec
                && params.kind() == context.kind()
            {
                (*params, is_used) = (params.clone().context(context.clone()), true);
            }
        }
        let unused =
            || Error::input(format!("the config has no provider of kind {}, which the context is for", context.kind()));
        is_used.then_some(self).ok_or_else(unused)
    }
}

fn too_long(name: &str) -> Error {
    Error::input(format!("{name}: a config may be at most 1 MiB long"))
}

/// The place of `name` among `names`, or an error that suggests one of them.
pub(crate) fn find<'a>(what: &str, name: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    names.clone().position(|known| known == name).ok_or_else(|| {
        let hint = umpool_providers::settings::suggest(name, names);
        Error::input(format!("there is no {what} `{}`; {hint}", name.escape_debug()))
    })
}
