//! The process's own pool for each device, and that for pinned memory, which every framework in it shares.

use crate::errors::{required, status, string};
use crate::sets::{Handle, Out, start_logging};
use api::{Config, Error, ErrorKind, Pool, PoolSet, Recorder, Recording, Result, Stream};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard};

const DEFAULT_CONFIG: &str = "providers.gpu.kind = 'cuda'\n[pools.main]";
/// The contract keeps it from giving chunks back unasked, which would wait for the device.
const PINNED_CONFIG: &str = "providers.ram = { kind = 'cuda', memory = 'host' }\npools.main = { kind = 'stream', contract = 'owner_stream', chunk_size = '32MiB' }";

struct Devices {
    /// The config, and the name of the pool in it.
    recipe: Option<(Config, String)>,
    /// These are never closed: frameworks free blocks until the very end of the process.
    pools: BTreeMap<u32, &'static Handle>,
    regions: BTreeMap<(u32, String), &'static Handle>,
    pinned: Option<&'static Handle>,
    /// Under `--explain`, each device's flight recorder, which covers its regions too.
    recordings: BTreeMap<u32, Arc<Recording>>,
}

fn devices() -> Result<MutexGuard<'static, Devices>> {
    static DEVICES: Mutex<Devices> = Mutex::new(Devices {
        recipe: None,
        pools: BTreeMap::new(),
        regions: BTreeMap::new(),
        pinned: None,
        recordings: BTreeMap::new(),
    });
    umpool_providers::fork::lock_or_give_up(&DEVICES)
}

fn recipe(path: Option<String>, name: Option<String>) -> Result<(Config, String)> {
    let config = match path {
        Some(path) => Config::from_path(path),
        None if std::env::var_os("UMPOOL_CONFIG").is_some_and(|path| !path.is_empty()) => Config::from_env(),
        None => Config::parse(DEFAULT_CONFIG),
    }?;
    let names: Vec<_> = config.pool_names().map(String::from).collect();
    let name = name.unwrap_or_else(|| if names.len() == 1 { names[0].clone() } else { "main".into() });
    if !names.contains(&name) {
        let text = format!("the config has no pool {name:?} to serve the devices; name one of {}", names.join(", "));
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok((config, name))
}

pub fn handles<'a>() -> Vec<&'a Handle> {
    let Ok(devices) = devices() else { return Vec::new() };
    devices.pools.values().chain(devices.regions.values()).copied().chain(devices.pinned).collect()
}

pub fn open_pools() -> PoolSet {
    handles().into_iter().map(|handle| (handle.name(), handle.pool.clone())).collect()
}

fn open(config: Config, name: &str, device: u32) -> Result<Arc<dyn Pool>> {
    start_logging();
    config.with_device(device).open_pool(name)
}

fn keep(known_as: &str, pool: Arc<dyn Pool>, recording: Option<&Arc<Recording>>) -> &'static Handle {
    Box::leak(Box::new(Handle::new(known_as, &recording.into_iter().fold(pool, |pool, into| into.record(pool)))))
}

/// Tells `--explain` of a request that a framework has refused without asking the device's pool.
pub fn note_failure(device: u32, size: usize, stream: Stream, limit: Option<usize>) {
    let known = |devices: &Devices| Some((devices.recordings.get(&device)?.clone(), *devices.pools.get(&device)?));
    let known = devices().ok().and_then(|devices| known(&devices));
    known.inspect(|(recording, handle)| recording.note_failure(&*handle.pool, size, stream, limit));
}

/// The first call makes it, in the context of `device`. Every device can use its memory.
pub fn pinned_pool(device: u32) -> Result<&'static Handle> {
    let mut devices = devices()?;
    let new = || open(Config::parse(PINNED_CONFIG)?, "main", device).map(|pool| keep("pinned", pool, None));
    let handle = devices.pinned.map_or_else(new, Ok)?;
    Ok(devices.pinned.insert(handle))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_configure_devices(path: *const c_char, name: *const c_char) -> c_int {
    // SAFETY: the caller passes C strings or nulls.
    let [path, name] = [path, name].map(|text| unsafe { string(text) }.ok().map(|text| text.to_string_lossy().into()));
    status(|| match &mut *devices()? {
        Devices { recipe: chosen, pools, .. } if pools.is_empty() => recipe(path, name).map(|new| *chosen = Some(new)),
        _ => Err(Error::new(ErrorKind::InvalidArgument, "it is too late to choose a config: a device's pool is open")),
    })
}

impl Devices {
    fn chosen(&self) -> Result<(Config, String)> {
        self.recipe.clone().map_or_else(|| recipe(None, None), Ok)
    }

    fn pool(&mut self, device: u32) -> Result<&'static Handle> {
        if !self.pools.contains_key(&device) {
            let (config, name) = self.chosen()?;
            let (pool, known_as) = (open(config.clone(), &name, device)?, format!("device{device}"));
            let started = Recorder::for_explaining(&known_as).map(|recorder| recorder.start(device));
            let recording = started.and_then(|started| started.inspect_err(|error| log::warn!("{error}")).ok());
            self.pools.insert(device, keep(&known_as, pool, recording.as_ref()));
            self.recordings.extend(recording.map(|recording| (device, recording)));
            self.recipe = Some((config, name));
        }
        Ok(self.pools[&device])
    }

    fn region(&mut self, device: u32, name: &str) -> Result<&'static Handle> {
        let (main, key) = (self.pool(device)?, (device, name.to_string()));
        if !self.regions.contains_key(&key) {
            let (config, main_name) = self.chosen()?;
            let pool = config.open_region(name, (&main_name, &*main.pool))?;
            self.regions
                .insert(key.clone(), keep(&format!("device{device}/{name}"), pool, self.recordings.get(&device)));
        }
        Ok(self.regions[&key])
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_device_pool(device: u32, out: Out<'_, *const Handle>) -> c_int {
    status(|| {
        let out = required(out)?.write(std::ptr::null());
        devices()?.pool(device).map(|handle| *out = handle)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_region_pool(device: u32, name: *const c_char, out: Out<'_, *const Handle>) -> c_int {
    status(|| {
        // SAFETY: the caller passes a C string.
        let (out, name) = (required(out)?.write(std::ptr::null()), unsafe { string(name) }?.to_string_lossy());
        devices()?.region(device, &name).map(|handle| *out = handle)
    })
}
