//! CuPy's share of each device's pool. Like `private`, it is for the Python package alone.
//!
//! PyTorch may use the same pool, so CuPy's bytes are counted and limited here. CuPy itself calls `take_cached` and
//! `give`, with Python's lock held, so neither waits for the device or runs a handler.

use crate::errors::{guard, required, status};
use crate::sets::{Handle, block_in};
use api::concrete::lock_briefly;
use api::{Client, Error, ErrorKind, Result, Stream};
use std::collections::{BTreeMap, HashMap};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Mutex;

struct Share {
    handle: &'static Handle,
    client: Client,
    limit: usize,
    /// Includes requests that are under way.
    used: usize,
    /// CuPy does not give a block's size at its free.
    sizes: HashMap<usize, usize>,
}

static SHARES: Mutex<BTreeMap<c_int, Share>> = Mutex::new(BTreeMap::new());

fn with_share<T>(device: c_int, work: impl FnOnce(&mut Share) -> T) -> Result<T> {
    required(lock_briefly(&SHARES).get_mut(&device)).map(work)
}

/// Counts the block that `alloc` gives, if the limit allows it.
fn take(
    device: c_int,
    size: usize,
    alloc: impl FnOnce(&Handle, Client) -> Result<Option<NonNull<u8>>>,
) -> Result<Option<NonNull<u8>>> {
    let reserve = |share: &mut Share| {
        share.used = share.used.checked_add(size).filter(|&used| used <= share.limit)?;
        Some((share.handle, share.client))
    };
    let Some((handle, client)) = with_share(device, reserve)? else { return Ok(None) };
    let taken = alloc(handle, client);
    with_share(device, |share| match taken {
        Ok(Some(block)) => _ = share.sizes.insert(block.addr().get(), size),
        _ => share.used -= size,
    })?;
    taken
}

/// The first call for a device opens its share of `handle`, which is a device's pool. A limit of 0 means none.
#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_cupy_limit(handle: Option<&'static Handle>, device: c_int, limit: usize) -> c_int {
    status(|| {
        let (handle, mut shares) = (required(handle)?, lock_briefly(&SHARES));
        let open = || Share { handle, client: Client::new(), limit: 0, used: 0, sizes: HashMap::new() };
        shares.entry(device).or_insert_with(open).limit = if limit == 0 { usize::MAX } else { limit };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_private_cupy_used(device: c_int) -> usize {
    with_share(device, |share| share.used).unwrap_or(0)
}

/// Gives NULL unless the pool has a block at hand.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_cupy_take_cached(
    stream: Stream,
    size: usize,
    device: c_int,
) -> Option<NonNull<u8>> {
    let alloc = |handle: &Handle, client| {
        // SAFETY: the stream is CuPy's current one.
        Ok(unsafe { handle.take_cached(size, 0, stream, client) })
    };
    guard(|| take(device, size, alloc)).ok()?
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_cupy_take(stream: Stream, size: usize, device: c_int) -> *mut c_void {
    /// CuPy's own pool aligns to this, as a `stream` pool does unasked.
    const ALIGN: usize = 512;
    // SAFETY: the stream is CuPy's current one.
    let alloc = |handle: &Handle, client| unsafe { handle.pool.alloc_owned(size, ALIGN, stream, client) }.map(Some);
    block_in(None, || {
        take(device, size, alloc)?.ok_or_else(|| {
            crate::devices::note_failure(device as u32, size, stream, with_share(device, |share| share.limit).ok());
            Error::new(ErrorKind::OutOfMemory, "CuPy is at its limit")
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_private_cupy_give(_stream: Stream, ptr: Option<NonNull<u8>>, device: c_int) {
    status(|| {
        let ptr = required(ptr)?;
        let forget = |share: &mut Share| {
            share.used -= share.sizes.remove(&ptr.addr().get())?;
            Some(share.handle)
        };
        // SAFETY: the block is CuPy's, which has let go of it and keeps the owner-stream contract.
        unsafe { required(with_share(device, forget)?)?.pool.free_owned(ptr) }
    });
}
