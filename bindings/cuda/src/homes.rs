//! The contexts that have pools, and those that may.
//!
//! Only a primary context, or one that we saw being made, gets pools: we see its end too. That leaves out green ones.

use crate::driver::{self, Handle, read, write};
use crate::home::Home;
use crate::settings::Settings;
use std::sync::{Arc, OnceLock, RwLock};
use umpool::Result;
use umpool_providers::fork::Origin;

struct Homes {
    open: Vec<Arc<Home>>,
    /// The contexts that the program has created, each with its device.
    made: Vec<(Handle, i32)>,
    /// Each a device, and a peer that may use its stream-ordered memory.
    grants: Vec<(i32, u32)>,
}

static FIRST_USE: OnceLock<Origin> = OnceLock::new();
static HOMES: RwLock<Homes> = RwLock::new(Homes { open: Vec::new(), made: Vec::new(), grants: Vec::new() });

/// Whether this is a child that a process forked after it had used CUDA. The driver refuses everything there.
#[inline]
pub fn is_forked() -> bool {
    FIRST_USE.get().is_some_and(Origin::is_forked)
}

pub fn all() -> Vec<Arc<Home>> {
    read(&HOMES).open.clone()
}

pub fn on(device: i32) -> impl Iterator<Item = Arc<Home>> {
    all().into_iter().filter(move |home| home.device == device)
}

/// The context's pools, which are opened if need be.
#[inline]
pub fn of(context: Handle) -> Option<Arc<Home>> {
    let found = read(&HOMES).open.iter().find(|home| home.context == context).cloned();
    found.or_else(|| open(context))
}

#[cold]
fn open(context: Handle) -> Option<Arc<Home>> {
    let made = read(&HOMES).made.iter().find(|made| made.0 == context).map(|made| made.1);
    let device = made.or_else(|| driver::devices().find(|&device| driver::primary_context(device) == Some(context)))?;
    FIRST_USE.get_or_init(Origin::here);
    // No lock is held, as this calls the loader.
    let new = Home::open(Settings::get()?, context, device);
    let new = new.inspect_err(|error| log::debug!("the driver serves a request, as no pool opens: {error}")).ok()?;
    let mut homes = write(&HOMES);
    if let Some(first) = homes.open.iter().find(|home| home.context == context) {
        return Some(first.clone());
    }
    let mut peers = homes.grants.iter().filter(|grant| grant.0 == device);
    peers.try_for_each(|&(_, peer)| new.ordered.provider().allow_peer(peer)).ok()?;
    homes.open.push(Arc::new(new));
    homes.open.last().cloned()
}

pub fn allow_peer(device: i32, peer: u32) -> Result<()> {
    let mut homes = write(&HOMES);
    homes
        .open
        .iter()
        .filter(|home| home.device == device)
        .try_for_each(|home| home.ordered.provider().allow_peer(peer))?;
    if !homes.grants.contains(&(device, peer)) {
        homes.grants.push((device, peer));
    }
    Ok(())
}

pub fn note_made(context: Handle, device: i32) {
    write(&HOMES).made.push((context, device));
}

pub fn is_made(context: Handle) -> bool {
    read(&HOMES).made.iter().any(|made| made.0 == context)
}

/// Whether the process has no more than one context, apart from green ones.
pub fn has_one_context() -> bool {
    read(&HOMES).made.len() + driver::devices().filter(|&device| driver::is_primary_active(device)).count() <= 1
}

/// Drops a context's pools, unless a block or another thread is using them. Then it gives them.
pub fn close_if_unused(context: Handle) -> Option<Arc<Home>> {
    let mut homes = write(&HOMES);
    let index = homes.open.iter().position(|home| home.context == context)?;
    if Arc::strong_count(&homes.open[index]) > 1 {
        return Some(homes.open[index].clone());
    }
    let unused = homes.open.remove(index);
    drop(homes);
    drop(unused);
    None
}

/// Forgets a context that is gone, and gives the pools that it has left.
pub fn remove(context: Handle) -> Option<Arc<Home>> {
    let mut homes = write(&HOMES);
    homes.made.retain(|made| made.0 != context);
    homes.open.iter().position(|home| home.context == context).map(|index| homes.open.remove(index))
}
