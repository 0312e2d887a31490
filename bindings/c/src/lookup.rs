//! Calls that search every pool for a pointer.

use crate::errors::{required, status};
use crate::sets::{Handle, Out, Set, handle_of};
use api::{Error, Result};
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

static SEARCHES: AtomicUsize = AtomicUsize::new(0);

fn search(call: impl FnOnce() -> Result<()>) -> c_int {
    SEARCHES.fetch_add(1, SeqCst);
    let code = status(call);
    SEARCHES.fetch_sub(1, SeqCst);
    code
}

/// A search holds each pool for a moment, and so may be the one to drop a pool of a set that has just been closed.
///
/// The wait is bounded because the count may never reach 0: searches can overlap, and a fork can leave one unfinished.
pub fn wait_for_searches() {
    let began = Instant::now();
    while SEARCHES.load(SeqCst) > 0 && began.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_free_any(ptr: Option<NonNull<u8>>) -> c_int {
    // SAFETY: the caller's promise.
    search(|| ptr.map_or(Ok(()), |ptr| unsafe { api::free(ptr) }))
}

#[repr(C)]
pub struct Properties {
    base: usize,
    size: usize,
    pool: *const Handle,
    device: i64,
    provider: [c_char; 32],
    memory: [c_char; 32],
}

fn name(text: &str) -> [c_char; 32] {
    std::array::from_fn(|index| text.as_bytes().get(index).filter(|_| index < 31).map_or(0, |&byte| byte as c_char))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_lookup(set: Option<&Set>, ptr: *const u8, out: Out<'_, Properties>) -> c_int {
    search(|| {
        let found = api::lookup(ptr.addr()).ok_or_else(|| Error::pointer(ptr.addr(), "is in no live block"))?;
        required(out)?.write(Properties {
            base: found.block.address,
            size: found.block.size,
            pool: handle_of(set, &found.pool),
            device: found.device.map_or(-1, i64::from),
            provider: name(found.pool.provider().info().kind),
            memory: name(found.memory.name()),
        });
        Ok(())
    })
}
