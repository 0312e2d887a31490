//! The exporting side: the table of exported blocks, and the threads that serve it.

use super::IpcHandle;
use super::pulse::Pulse;
use super::socket::{self, Socket};
use super::wire::{self, Reply, Request};
use crate::concrete::Token;
use crate::{Error, Keep, Pool, Result};
use bytemuck::Zeroable;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::{any::Any, os::fd::OwnedFd, ptr::NonNull};
use umpool_providers::sharing::{Layout, Sharing};
use umpool_providers::{lock, sys};

/// It keeps neither the block nor its pool alive.
struct Export {
    handle: IpcHandle,
    pool: Weak<dyn Pool>,
    token: Weak<dyn Any + Send + Sync>,
    address: std::num::NonZeroUsize,
    layout: Layout,
}

#[derive(Default)]
struct Table {
    /// Set once the socket is served.
    name: Option<[u8; 16]>,
    pulse: Option<(Arc<Pulse>, OwnedFd)>,
    exports: HashMap<u64, Arc<Export>>,
    /// By the address of the block's token, and the size.
    ids: HashMap<(usize, usize), u64>,
    last_id: u64,
    sweep_at: usize,
}

/// A block that an opener has open. The token goes before the pool.
struct Held {
    token: Keep,
    pool: Arc<dyn Pool>,
    export: Arc<Export>,
}

fn table() -> Arc<Mutex<Table>> {
    socket::state()
}

pub(super) fn is_this_process(handle: &IpcHandle) -> bool {
    lock(&table()).name == Some(handle.exporter)
}

fn sharing(pool: &dyn Pool) -> Result<&dyn Sharing> {
    let why = "only OS memory with shared = true, files and CUDA device memory can be exported";
    pool.provider().sharing().ok_or_else(|| Error::unsupported(why))
}

fn start(pulse: &mut Option<(Arc<Pulse>, OwnedFd)>) -> Result<[u8; 16]> {
    let mut name = [0; 16];
    let drawn = rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty());
    drawn.map_err(|errno| sys::io_error("getrandom", &errno.into()))?;
    let listener = Socket::listen(name)?;
    // Without one, openers ask each time.
    *pulse = Pulse::create().ok().map(|(pulse, file)| (Arc::new(pulse), file));
    let beating = pulse.as_ref().map(|(pulse, _)| pulse.clone());
    sys::spawn("umpool-ipc", move || {
        beating.into_iter().for_each(Pulse::follow_this_thread);
        loop {
            if let Err(error) = listener.accept().and_then(|socket| sys::spawn("umpool-ipc", move || serve(&socket))) {
                log::debug!("a connection was refused: {error}");
                // Without spare descriptors, the same connection would be offered again at once.
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
    })?;
    Ok(name)
}

pub(super) fn export(pool: &Arc<dyn Pool>, ptr: NonNull<u8>, size: usize) -> Result<IpcHandle> {
    let (sharing, token, address) = (sharing(&**pool)?, pool.hold(ptr)?, ptr.expose_provenance());
    let (layout, table) = (sharing.locate(address.get(), size)?, table());
    // The weak reference in an export keeps its token's address from being used again.
    let (table, key) = (&mut *lock(&table), (Arc::as_ptr(&token).addr(), size));
    if let Some(known) = table.ids.get(&key).and_then(|id| table.exports.get(id)) {
        return Ok(known.handle);
    }
    if table.exports.len() >= table.sweep_at {
        table.exports.retain(|_, export| export.token.strong_count() > 0);
        table.ids.retain(|_, id| table.exports.contains_key(id));
        table.sweep_at = 2 * table.exports.len() + 64;
    }
    let exporter = *table.name.insert(table.name.map_or_else(|| start(&mut table.pulse), Ok)?);
    if let Some((token, pulse)) =
        token.downcast_ref::<Token>().zip(table.pulse.as_ref().map(|(pulse, _)| pulse.clone()))
    {
        token.set_alarm(move || pulse.count_free());
    }
    table.last_id += 1;
    let reach = layout.pieces.iter().map(|piece| piece.size as u64).sum();
    let handle = IpcHandle { exporter, id: table.last_id, size: size as u64, reach };
    let export = Export { handle, pool: Arc::downgrade(pool), token: Arc::downgrade(&token), address, layout };
    table.exports.insert(handle.id, Arc::new(export));
    table.ids.insert(key, handle.id);
    Ok(handle)
}

/// Holds the block, if its owner has not freed it.
fn hold(handle: &IpcHandle) -> Option<Held> {
    let export = lock(&table()).exports.get(&handle.id).filter(|export| export.handle == *handle)?.clone();
    let (pool, token) = (export.pool.upgrade()?, export.token.upgrade()?);
    token.downcast_ref().is_none_or(|token| !Token::is_freed(token)).then_some(())?;
    // Other openers may be all that keeps the token. The address cannot have been issued again while they do.
    pool.usable_size(NonNull::with_exposed_provenance(export.address)).ok()?;
    Some(Held { token, pool, export })
}

fn describe(held: &Held, piece: u32, reply: &mut Reply) -> Result<Option<OwnedFd>> {
    let layout = &held.export.layout;
    let piece = *layout.pieces.get(piece as usize).ok_or_else(|| Error::argument("there is no such piece"))?;
    reply.set_form(layout.form);
    reply.code = if held.token.is::<Token>() { wire::IS_WATCHED } else { 0 };
    (reply.address, reply.offset) = (held.export.address.get() as u64, layout.offset as u64);
    (reply.pieces, reply.piece_handle, reply.piece_size) =
        (layout.pieces.len() as u64, piece.handle, piece.size as u64);
    // SAFETY: the block is held.
    unsafe { sharing(&*held.pool)?.descriptor(layout.form, piece) }
}

/// `None` if the handle is stale. An `OPEN` is kept even if it fails, since the opener closes each one that it sends.
fn answer(
    request: &Request,
    open: &mut HashMap<u64, Vec<Option<Held>>>,
    reply: &mut Reply,
) -> Option<Result<Option<OwnedFd>>> {
    let handle = IpcHandle::from_bytes(&request.handle).ok()?;
    match request.verb {
        wire::OPEN => {
            let (held, all) = (hold(&handle), open.entry(handle.id).or_default());
            let answer = held.as_ref().map(|held| describe(held, 0, reply));
            all.push(held);
            answer
        }
        wire::PIECE => Some(describe(open.get(&handle.id)?.iter().flatten().next()?, request.piece, reply)),
        wire::CHECK => hold(&handle).map(|_| Ok(None)),
        wire::PULSE => Some(Ok(Some(lock(&table()).pulse.as_ref()?.1.try_clone().ok()?))),
        wire::CLOSE => {
            if open.get_mut(&handle.id)?.pop().is_some() && open[&handle.id].is_empty() {
                open.remove(&handle.id);
            }
            Some(Ok(None))
        }
        _ => None,
    }
}

/// Answers one opener until it goes, and with it all that it had open.
fn serve(socket: &Socket) {
    let mut open = HashMap::new();
    while let Ok((request, _)) = socket.receive::<Request>(None) {
        let (mut reply, mut descriptor) = (Reply::zeroed(), None);
        match answer(&request, &mut open, &mut reply) {
            Some(Ok(given)) => (reply.status, descriptor) = (wire::DONE, given),
            Some(Err(error)) => {
                log::warn!("a block could not be shared: {error}");
                (reply.status, reply.code) = (wire::FAILED, error.native_code().unwrap_or(0));
            }
            None => reply.status = wire::STALE,
        }
        reply.number = request.number;
        // If the opener has gone, the next receive says so. If not, its other blocks must stay held.
        let _ = socket.send(&reply, descriptor, None);
    }
}
