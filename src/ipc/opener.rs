//! The opening side: one connection for each exporter, and one mapping for each open block.

use super::socket::{self, Socket};
use super::wire::{self, Reply, Request};
use super::{IpcHandle, exporter};
use crate::{Error, ErrorKind, Page, Result};
use dashmap::DashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use umpool_providers::{Import, import, lock};

/// Connections that no block is using are kept while there are at most this many.
const KEPT_CONNECTIONS: usize = 16;

struct Connection {
    socket: Socket,
    /// The number of the last request. Held from a request to its reply.
    last_request: Mutex<u64>,
    /// Held during an open, so that two threads do not map one block twice.
    opening: Mutex<()>,
    blocks: DashMap<IpcHandle, Weak<Opened>>,
}

impl Connection {
    fn ask(&self, verb: u32, handle: &IpcHandle, piece: u32) -> Result<(Reply, Option<OwnedFd>)> {
        let mut number = lock(&self.last_request);
        *number += 1;
        self.socket.send(&Request { number: *number, verb, piece, handle: handle.to_bytes() }, None)?;
        loop {
            let (reply, descriptor) = self.socket.receive::<Reply>()?;
            match reply.status {
                _ if reply.number != *number => {}
                wire::DONE => return Ok((reply, descriptor)),
                wire::STALE => {
                    return Err(Error::new(ErrorKind::InvalidPointer, "the handle is stale: its block was freed"));
                }
                _ => return Err(Error::native(ErrorKind::Native, "export", reply.code, "it failed in the exporter")),
            }
        }
    }
}

/// One `OPEN`, which is closed when this is dropped.
struct Claim(Arc<Connection>, IpcHandle);

impl Drop for Claim {
    fn drop(&mut self) {
        if self.0.socket.fd().is_ok() {
            self.0.blocks.remove_if(&self.1, |_, block| block.strong_count() == 0);
            // An exporter that has gone holds nothing.
            let _ = self.0.ask(wire::CLOSE, &self.1, 0);
        }
    }
}

/// The block is unmapped before its exporter is told.
pub(super) struct Opened {
    pub handle: IpcHandle,
    pub address: usize,
    pub import: Import,
    claim: Claim,
    copying: Mutex<()>,
}

impl Opened {
    /// The right to copy to or from the block, which a forked child does not have.
    pub(super) fn turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.claim.0.socket.fd().map(|_| lock(&self.copying))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // A forked child must not call the driver.
        if self.claim.0.socket.fd().is_err() {
            std::mem::forget(self.import.mapping.take());
        }
    }
}

fn connection(exporter: [u8; 16]) -> Result<Arc<Connection>> {
    let all = socket::state::<DashMap<[u8; 16], Arc<Connection>>>();
    if let Some(known) = all.get(&exporter) {
        return Ok(known.clone());
    } else if all.len() >= KEPT_CONNECTIONS {
        all.retain(|_, connection| Arc::strong_count(connection) > 1);
    }
    let (socket, (last_request, opening, blocks)) = (Socket::connect(exporter)?, Default::default());
    Ok(all.entry(exporter).or_insert(Arc::new(Connection { socket, last_request, opening, blocks })).clone())
}

pub(super) fn open(handle: &IpcHandle) -> Result<Arc<Opened>> {
    let connection = connection(handle.exporter)?;
    let _opening = lock(&connection.opening);
    if let Some(known) = connection.blocks.get(handle).and_then(|block| block.upgrade()) {
        return connection.ask(wire::CHECK, handle, 0).map(|_| known);
    }
    let claim = Claim(connection.clone(), *handle);
    let (first, descriptor) = connection.ask(wire::OPEN, handle, 0)?;
    if first.offset > handle.reach - handle.size {
        return Err(Error::argument("the exporter's block does not match the handle"));
    }
    let later = (1..first.pieces as u32).map(|piece| connection.ask(wire::PIECE, handle, piece));
    let piece = |(reply, descriptor): (Reply, _)| {
        (Page { handle: reply.piece_handle, size: reply.piece_size as usize }, descriptor)
    };
    let mut pieces = [Ok((first, descriptor))].into_iter().chain(later).map(|answer| answer.map(piece));
    let own_address = exporter::is_this_process(handle).then(|| (first.address - first.offset) as usize);
    let import = import(first.form(), handle.reach(), own_address, &mut pieces)?;
    let address = import.address + first.offset as usize;
    let opened = Arc::new(Opened { handle: *handle, address, import, claim, copying: Mutex::default() });
    connection.blocks.insert(*handle, Arc::downgrade(&opened));
    Ok(opened)
}
