//! The opening side: one connection for each exporter, and one mapping for each open block.

use super::connection::{Connection, Turn, deadline};
use super::socket;
use super::wire::{self, Reply};
use super::{IpcHandle, exporter};
use crate::{Error, Page, Result};
use dashmap::DashMap;
use rustc_hash::FxBuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use umpool_providers::{Import, import, lock};

/// Connections that no block is using are kept while there are at most this many.
const KEPT_CONNECTIONS: usize = 16;

#[derive(Default)]
struct Known {
    connections: DashMap<[u8; 16], Arc<Connection>>,
    blocks: DashMap<IpcHandle, Weak<Opened>, FxBuildHasher>,
}

/// One `OPEN`, which is closed when this is dropped.
struct Claim(Arc<Connection>, IpcHandle);

impl Drop for Claim {
    fn drop(&mut self) {
        if self.0.check_process().is_ok() {
            socket::state::<Known>().blocks.remove_if(&self.1, |_, block| block.strong_count() == 0);
            self.0.turn(deadline()).map_or_else(|_| self.0.tell(wire::CLOSE, &self.1), |mut turn| turn.close(&self.1));
        }
    }
}

/// The block is unmapped before its exporter is told.
pub(super) struct Opened {
    pub handle: IpcHandle,
    pub address: usize,
    pub import: Import,
    claim: Claim,
    /// If its free will show in the pulse: the count of frees when the block was last known to be live.
    live_at: Option<AtomicU64>,
    copying: Mutex<()>,
}

impl Opened {
    /// The right to copy to or from the block, which a forked child does not have.
    pub(super) fn turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.claim.0.check_process().map(|()| lock(&self.copying))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // A forked child must not call the driver.
        if self.claim.0.check_process().is_err() {
            std::mem::forget(self.import.mapping.take());
        }
    }
}

impl Known {
    fn connection(&self, exporter: [u8; 16], deadline: std::time::Instant) -> Result<Arc<Connection>> {
        if let Some(known) = self.connections.get(&exporter) {
            return Ok(known.clone());
        } else if self.connections.len() >= KEPT_CONNECTIONS {
            self.connections.retain(|_, connection| Arc::strong_count(connection) > 1);
        }
        let new = Arc::new(Connection::open(exporter, deadline)?);
        Ok(self.connections.entry(exporter).or_insert(new).clone())
    }

    fn block(&self, handle: &IpcHandle) -> Option<Arc<Opened>> {
        self.blocks.get(handle)?.upgrade()
    }
}

fn map(turn: &mut Turn<'_>, handle: &IpcHandle) -> Result<(Reply, Import)> {
    let (first, descriptor) = turn.ask(wire::OPEN, handle, 0)?;
    if first.offset > handle.reach - handle.size {
        return Err(Error::argument("the exporter's block does not match the handle"));
    }
    let later = (1..first.pieces as u32).map(|piece| turn.ask(wire::PIECE, handle, piece));
    let piece = |(reply, descriptor): (Reply, _)| {
        (Page { handle: reply.piece_handle, size: reply.piece_size as usize }, descriptor)
    };
    let mut pieces = [Ok((first, descriptor))].into_iter().chain(later).map(|answer| answer.map(piece));
    let own_address = exporter::is_this_process(handle).then(|| (first.address - first.offset) as usize);
    Ok((first, import(first.form(), handle.reach(), own_address, &mut pieces)?))
}

pub(super) fn open(handle: &IpcHandle) -> Result<Arc<Opened>> {
    let known = socket::state::<Known>();
    let is_surely_live =
        |block: &Arc<Opened>| block.live_at.as_ref().is_some_and(|at| block.claim.0.frees() == Some(at.load(SeqCst)));
    if let Some(block) = known.block(handle).filter(is_surely_live) {
        return Ok(block);
    }
    let deadline = deadline();
    let connection = known.connection(handle.exporter, deadline)?;
    // Declared first, as its drop may need a turn. The turn keeps two threads from mapping one block twice.
    let block;
    let mut turn = connection.turn(deadline)?;
    let frees = turn.frees(handle)?;
    block = known.block(handle);
    if let Some(block) = &block {
        turn.ask(wire::CHECK, handle, 0)?;
        block.live_at.iter().zip(frees).for_each(|(at, frees)| at.store(frees, SeqCst));
        return Ok(block.clone());
    }
    let (first, import) = map(&mut turn, handle).inspect_err(|_| turn.close(handle))?;
    let (address, live_at) =
        (import.address + first.offset as usize, frees.filter(|_| first.code == wire::IS_WATCHED).map(AtomicU64::new));
    let claim = Claim(connection.clone(), *handle);
    let opened = Arc::new(Opened { handle: *handle, address, import, claim, live_at, copying: Mutex::default() });
    known.blocks.insert(*handle, Arc::downgrade(&opened));
    Ok(opened)
}
