//! What the environment asks for: `UMPOOL_CONFIG`, `UMPOOL_TRACE`, `UMPOOL_EXPLAIN` and `UMPOOL_LOG`. They are read
//! at the first allocation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use umpool::{Config, MemoryKind, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams};
use umpool::{Recipe, Recorder, Recording, Result};
use umpool_providers::lock;

/// The most freed bytes that each pool of whole allocations keeps, unless a config says otherwise.
const CACHE: usize = 512 << 20;

/// What a pool serves.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Ordered,
    Plain,
    Pinned,
}

/// By device, and by role unless it is that of `--explain`. `None` where there is to be no trace.
type Recordings = BTreeMap<(Option<Role>, i32), Option<Arc<Recording>>>;

pub struct Settings {
    /// By role.
    recipes: [Recipe; 3],
    trace: Option<PathBuf>,
    /// They outlast the pools, which a context takes with it.
    recordings: Mutex<Recordings>,
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The first process and device to come get the file itself. Any other gets its numbers before the extension.
fn start_trace(path: &Path, device: u32) -> Result<Arc<Recording>> {
    let is_used = path.metadata().is_ok_and(|about| about.len() > 0);
    let start = |path: &Path| Recorder::new(path).call_sites(true).start(device);
    let first = (!is_used).then(|| start(path).ok()).flatten();
    let extension = path.extension().unwrap_or("csv".as_ref()).display();
    first.map_or_else(|| start(&path.with_extension(format!("{{pid}}-{{device}}.{extension}"))), Ok)
}

impl Settings {
    /// `None` if the config is wrong. The driver then serves everything.
    pub fn get() -> Option<&'static Self> {
        static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(|| {
            let mut logger = env_logger::Builder::from_env(env_logger::Env::new().filter_or("UMPOOL_LOG", "warn"));
            let _ = logger.target(env_logger::Target::Pipe(Box::new(umpool_providers::sys::Stderr))).try_init();
            Settings::read().inspect_err(|error| log::error!("umpool serves no CUDA memory: {error}")).ok()
        });
        SETTINGS.as_ref()
    }

    fn read() -> Result<Self> {
        let config = variable("UMPOOL_CONFIG").map(Config::from_path).transpose()?;
        let all = config.map(|config| config.recipes(ProviderKind::Cuda)).unwrap_or_default();
        let recipes = |memory| all.iter().filter(move |recipe| recipe.provider.memory_kind() == memory).cloned();
        let whole = |memory| Recipe {
            name: String::new(),
            provider: ProviderParams::new(ProviderKind::Cuda).memory(memory),
            pool: PoolParams::new(PoolKind::Proxy).cache(CACHE),
            recorder: None,
        };
        let ordered = recipes(MemoryKind::Device).next();
        let ordered =
            ordered.unwrap_or(Recipe { pool: PoolParams::new(PoolKind::Stream), ..whole(MemoryKind::Device) });
        let plain = recipes(MemoryKind::Device).find(|recipe| recipe.pool.kind() == PoolKind::Proxy);
        let plain = plain.unwrap_or_else(|| whole(MemoryKind::Device));
        let pinned = recipes(MemoryKind::Host).next().unwrap_or_else(|| whole(MemoryKind::Host));
        Ok(Self { recipes: [ordered, plain, pinned], trace: variable("UMPOOL_TRACE"), recordings: Mutex::default() })
    }

    pub fn recipe(&self, role: Role) -> &Recipe {
        &self.recipes[role as usize]
    }

    /// Whether the config's main pool on the device is a `proxy` one, and so serves both kinds of request.
    pub fn has_one_device_pool(&self) -> bool {
        self.recipe(Role::Ordered).pool.kind() == PoolKind::Proxy
    }

    /// Puts its trace on a pool. A device's two pools have the same one, unless the config gives the second its own.
    pub fn record(&self, role: Role, device: i32, pool: Arc<dyn Pool>) -> Arc<dyn Pool> {
        let trace = self.trace.as_ref().filter(|_| role != Role::Pinned);
        let is_shared = role == Role::Plain && (trace.is_some() || self.recipe(role).recorder.is_none());
        let role = if is_shared { Role::Ordered } else { role };
        let asked = || match trace {
            Some(path) => Some(start_trace(path, device as u32)),
            None => Some(self.recipe(role).recorder.as_ref()?.start(device as u32)),
        };
        let explaining = || Some(Recorder::for_explaining("cuda{device}")?.start(device as u32));
        let mut recordings = lock(&self.recordings);
        let mut add = |pool, role, start: &dyn Fn() -> Option<Result<Arc<Recording>>>| {
            let start = || start()?.inspect_err(|error| log::warn!("{error}")).ok();
            recordings.entry((role, device)).or_insert_with(start).iter().fold(pool, |pool, into| into.record(pool))
        };
        let pool = add(pool, Some(role), &asked);
        if role == Role::Pinned { pool } else { add(pool, None, &explaining) }
    }
}
