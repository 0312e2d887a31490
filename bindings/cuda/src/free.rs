//! Frees. Each waits where the driver's does.

use crate::blocks::{self, Block, Kind};
use crate::driver::{self, Code, INVALID_VALUE, Real, SUCCESS, code_of};
use crate::{captures, homes};
use std::ptr::NonNull;
use umpool::{ErrorKind, MemoryKind, Pool, Stream};

/// Which call the program has made.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Device,
    Host,
    On(Stream),
}

/// # Safety
/// The program keeps the driver's rules for the call.
#[inline]
pub unsafe fn free(real: impl Real, address: Option<NonNull<u8>>, call: Call) -> Code {
    let Some(address) = address else { return real() };
    let Some(block) = blocks::take(address) else { return if is_ours(address) { INVALID_VALUE } else { real() } };
    // SAFETY: the caller's promise.
    let freed = unsafe {
        match &block {
            Block { kind: Kind::Ordered { account, size }, home } => {
                ordered(&*home.ordered, address, call).map(|()| account.credit(*size)).map(|()| SUCCESS)
            }
            Block { kind: Kind::Whole { pool, is_exported }, .. } => whole(real, &**pool, address, call, *is_exported),
        }
    };
    freed.inspect_err(|_| blocks::insert(address, block)).unwrap_or_else(|code| code)
}

/// The driver would take a second free of a cached block for its first.
fn is_ours(address: NonNull<u8>) -> bool {
    let mut pools = homes::all().into_iter().flat_map(|home| home.pools());
    pools.any(|pool| pool.inside().is_some_and(|inside| inside.covers(address.addr().get())))
}

/// # Safety
/// The block's work is done, or for `Call::On`, is ordered before the stream's next.
unsafe fn ordered(pool: &dyn Pool, address: NonNull<u8>, call: Call) -> Result<(), Code> {
    // SAFETY: the caller's promise.
    let freed = unsafe {
        match call {
            Call::Device => pool.free(address),
            // A graph can free only what a graph has allocated.
            Call::On(stream) if !driver::is_capturing(stream)? => pool.free_async(address, stream),
            _ => return Err(INVALID_VALUE),
        }
    };
    // A pool whose context is gone refuses everything, and keeps its pages.
    freed.or_else(|error| if error.kind() == ErrorKind::Forked { Ok(()) } else { Err(code_of(&error)) })
}

/// It caches the block if one wait for its context is just what the driver would do. Otherwise the driver frees it.
/// After `Ok`, the block is no longer ours, whatever the code.
///
/// # Safety
/// The program has given up the block.
unsafe fn whole(
    real: impl Real,
    pool: &dyn Pool,
    address: NonNull<u8>,
    call: Call,
    is_exported: bool,
) -> Result<Code, Code> {
    let usual = if pool.provider().info().memory == MemoryKind::Host { Call::Host } else { Call::Device };
    let wait = || pool.provider().streams().and_then(|streams| streams.clearing()?.synchronize().ok()) == Some(true);
    let may_cache = call == usual && !is_exported && !captures::are_open() && homes::has_one_context();
    // SAFETY: the caller's promise. `free` comes after all work, and `free_owned` holds the block back until then.
    let freed = unsafe {
        if may_cache && wait() {
            pool.free(address)
        } else if pool.disown(address).is_ok() {
            return Ok(real());
        } else if call != usual {
            return Err(INVALID_VALUE);
        } else if wait() {
            // A config can name a pool for pinned memory that cuts its chunks up.
            pool.free(address)
        } else {
            pool.free_owned(address)
        }
    };
    freed.map(|()| SUCCESS).map_err(|error| code_of(&error))
}
