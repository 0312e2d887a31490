//! Allocation. The driver gets each request that is unusual or wrong, and so gives its own answer.
//!
//! In each call here, `out` must be null or writable.
#![allow(clippy::missing_safety_doc, reason = "it is above")]

use crate::blocks::{self, Block, Kind};
use crate::driver::{self, Code, Handle, OUT_OF_MEMORY, Real, SUCCESS};
use crate::home::{Home, PINNED_FLAGS};
use crate::pressure::retry;
use crate::{accounts, captures, homes, lifetimes};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{ErrorKind, Pool, Result, Stream};

/// No device or host has this much.
const ABSURD: usize = 1 << 46;

/// `take` gives `None` to leave the request to the driver.
#[inline(always)]
unsafe fn serve(
    real: impl Real,
    out: *mut usize,
    size: usize,
    take: impl FnOnce() -> Option<Result<(NonNull<u8>, Block)>>,
) -> Code {
    let is_usual = !out.is_null() && (1..ABSURD).contains(&size) && !captures::are_open();
    match is_usual.then(take).flatten() {
        Some(Ok((address, block))) => {
            blocks::insert(address, block);
            // SAFETY: the caller's promise.
            unsafe { out.write(address.addr().get()) };
            SUCCESS
        }
        Some(Err(error)) if error.kind() == ErrorKind::OutOfMemory => {
            log::debug!("{error}");
            OUT_OF_MEMORY
        }
        _ => retry(real),
    }
}

/// No `pool` means the current one of the stream's device.
///
/// # Safety
/// The stream is alive.
#[inline]
pub unsafe fn ordered(real: impl Real, out: *mut usize, size: usize, pool: Option<Handle>, stream: Stream) -> Code {
    let take = || {
        (driver::is_capturing(stream) == Ok(false)).then_some(())?;
        let home = homes::of(driver::context_of(stream).ok()?)?;
        let account = accounts::serving(pool, home.device, home.default_pool()?)?;
        // SAFETY: the stream is alive, and a default one has given us the current context.
        let taken = unsafe {
            home.attach(stream, || lifetimes::is_watched(stream));
            home.ordered.alloc_async(size, 0, stream)
        };
        Some(
            taken
                .inspect(|_| account.charge(size))
                .map(|address| (address, Block { kind: Kind::Ordered { account, size }, home })),
        )
    };
    // SAFETY: the caller's promise.
    unsafe { serve(real, out, size, take) }
}

unsafe fn whole(
    real: impl Real,
    out: *mut usize,
    size: usize,
    pool_of: impl FnOnce(&Home) -> Option<Arc<dyn Pool>>,
) -> Code {
    let take = || {
        let home = homes::of(driver::current_context().ok()?)?;
        let pool = pool_of(&home)?;
        Some(
            pool.alloc(size, 0)
                .map(|address| (address, Block { kind: Kind::Whole { pool, is_exported: false }, home })),
        )
    };
    // SAFETY: the caller's promise.
    unsafe { serve(real, out, size, take) }
}

pub unsafe fn plain(real: impl Real, out: *mut usize, size: usize) -> Code {
    // SAFETY: the caller's promise.
    unsafe { whole(real, out, size, |home| Some(home.plain.clone())) }
}

pub unsafe fn pinned(real: impl Real, out: *mut usize, size: usize, flags: u32) -> Code {
    // SAFETY: the caller's promise.
    unsafe { whole(real, out, size, |home| (flags < PINNED_FLAGS).then(|| home.pinned(flags).ok())?) }
}
