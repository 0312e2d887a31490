//! The process's own pool for each device, which every framework in it shares.

use crate::errors::{required, status, string};
use crate::sets::{Handle, Out, start_logging};
use api::{Config, Error, ErrorKind, PoolSet, Result};
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

const DEFAULT_CONFIG: &str = "providers.gpu.kind = 'cuda'\n[pools.main]";

struct Devices {
    /// The config, and the name of the pool in it.
    recipe: Option<(Config, String)>,
    /// These are never closed: frameworks free blocks until the very end of the process.
    pools: BTreeMap<u32, &'static Handle>,
}

fn devices() -> MutexGuard<'static, Devices> {
    static DEVICES: Mutex<Devices> = Mutex::new(Devices { recipe: None, pools: BTreeMap::new() });
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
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
    devices().pools.values().copied().collect()
}

/// The pools that are open, named for their devices.
pub fn open_pools() -> PoolSet {
    devices().pools.iter().map(|(device, handle)| (format!("device{device}"), handle.pool.clone())).collect()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_configure_devices(path: *const c_char, name: *const c_char) -> c_int {
    // SAFETY: the caller passes C strings or nulls.
    let [path, name] = [path, name].map(|text| unsafe { string(text) }.ok().map(|text| text.to_string_lossy().into()));
    status(|| match &mut *devices() {
        Devices { recipe: chosen, pools } if pools.is_empty() => recipe(path, name).map(|new| *chosen = Some(new)),
        _ => Err(Error::new(ErrorKind::InvalidArgument, "it is too late to choose a config: a device's pool is open")),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_device_pool(device: u32, out: Out<'_, *const Handle>) -> c_int {
    status(|| {
        let (out, mut devices) = (required(out)?.write(std::ptr::null()), devices());
        if !devices.pools.contains_key(&device) {
            start_logging();
            let (config, name) = devices.recipe.clone().map_or_else(|| recipe(None, None), Ok)?;
            let handle = Handle::new(&format!("device{device}"), &config.with_device(device).open_pool(&name)?);
            devices.pools.insert(device, Box::leak(Box::new(handle)));
        }
        *out = devices.pools[&device];
        Ok(())
    })
}
