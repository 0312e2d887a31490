//! Calls for the Python package alone, which ships with this library. They may change in any release.
//! `bindings/python/umpool/_torch/library.h` documents them.

use crate::errors::{guard, required, status};
use crate::sets::{Handle, Out};
use api::inside::{Account, Holding, Inside, Stranded};
use api::{Block, Client, Error, Result, Stream};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

/// Takes each item of a list, with the caller's own pointer.
type Sink<T> = unsafe extern "C" fn(*mut c_void, T);

fn inside(handle: Option<&Handle>) -> Result<&dyn Inside> {
    required(handle)?.pool.inside().ok_or_else(|| Error::unsupported("this pool is not a built-in one"))
}

/// # Safety
/// `sink` may be called with `user`.
unsafe fn list<T>(sink: Sink<T>, user: *mut c_void, items: impl FnOnce() -> Result<Vec<T>>) -> c_int {
    // SAFETY: the caller's promise.
    status(|| items().map(|items| items.into_iter().for_each(|item| unsafe { sink(user, item) })))
}

#[repr(C)]
pub struct Span(usize, usize);

fn spans(blocks: Vec<Block>) -> Vec<Span> {
    blocks.into_iter().map(|block| Span(block.address, block.size)).collect()
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_pinned_pool(device: u32, out: Out<'_, *const Handle>) -> c_int {
    status(|| {
        required(out)?.write(crate::devices::pinned_pool(device)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_take_cached(
    handle: &Handle,
    size: usize,
    align: usize,
    stream: Stream,
    client: Client,
) -> Option<NonNull<u8>> {
    // SAFETY: the caller's promise.
    guard(|| Ok(unsafe { handle.take_cached(size, align, stream, client) })).ok()?
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_note_failure(device: u32, size: usize, stream: Stream) {
    status(|| {
        crate::devices::note_failure(device, size, stream, None);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_account(handle: Option<&Handle>) -> Account {
    inside(handle).map(Inside::account).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_stranded(handle: Option<&Handle>, out: &mut [Stranded; 2]) -> bool {
    guard(|| inside(handle).map(Inside::stranded)).ok().flatten().map(|stranded| *out = stranded).is_some()
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_watch(handle: Option<&Handle>, ptr: Option<NonNull<u8>>) -> c_int {
    status(|| inside(handle)?.watch(required(ptr)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_synchronize(handle: Option<&Handle>) -> bool {
    let wait = || {
        let streams = required(handle)?.pool.provider().streams();
        streams.and_then(|streams| streams.clearing()).map_or(Ok(true), |clearing| clearing.synchronize())
    };
    guard(wait).unwrap_or(false)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_settled(
    handle: Option<&Handle>,
    sink: Sink<usize>,
    user: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { list(sink, user, || inside(handle).map(Inside::settled)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_holdings(
    handle: Option<&Handle>,
    sink: Sink<Holding>,
    user: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { list(sink, user, || inside(handle).map(Inside::holdings)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_blocks(handle: Option<&Handle>, sink: Sink<Span>, user: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { list(sink, user, || Ok(spans(required(handle)?.pool.live_blocks()))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_pieces(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    sink: Sink<Span>,
    user: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { list(sink, user, || Ok(spans(inside(handle)?.pieces(required(ptr)?)))) }
}
