//! `devices` and `check`.

use crate::output;
use std::path::Path;
use umpool::{Bytes, Config, Device, ProviderKind, Result};

pub fn devices(json: bool) -> Result<()> {
    let mut devices = Vec::new();
    for kind in [ProviderKind::Cuda, ProviderKind::OpenCl, ProviderKind::Os, ProviderKind::Sim] {
        match Device::list(kind) {
            Ok(found) => devices.extend(found),
            Err(error) => output::note(format_args!("{kind}: {error}")),
        }
    }
    if json {
        return output::json(&devices);
    }
    let row = |device: Device| {
        let memory = device.memory.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
        [device.kind.to_string(), device.index.to_string(), device.name, memory, Bytes(device.total_bytes).to_string()]
    };
    output::table(["kind", "device", "name", "memory", "size"], 4, devices.into_iter().map(row))
}

pub fn check(path: &Path, json: bool) -> Result<()> {
    let config = Config::from_path(path)?;
    if json { output::json(&config) } else { output::print(config.to_string().trim_end()) }
}
