//! Limits and statistics.

use crate::errors::{c_string, guard, required, string};
use crate::sets::{Handle, Out, Set, status_in};
use crate::shield;
use api::{Error, ErrorKind, PoolSet, Result};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::Arc;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_trim(handle: Option<&Handle>, keep_bytes: usize) -> c_int {
    status_in(handle, || {
        let pool = &required(handle)?.pool;
        // SAFETY: the caller's promise.
        pool.trim(keep_bytes).and_then(|()| if keep_bytes == 0 { unsafe { pool.move_back() } } else { Ok(()) })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_set_limit(handle: Option<&Handle>, limit_bytes: usize) -> c_int {
    status_in(handle, || required(handle)?.pool.set_limit(Some(limit_bytes)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_on_out_of_memory(
    handle: Option<&Handle>,
    handler: Option<shield::Handler>,
    user: *mut c_void,
) -> c_int {
    status_in(handle, || {
        let (handler, user) = (required(handler)?, user as usize);
        // SAFETY: the caller promises that the handler may be called with `user`, from any thread.
        required(handle)?
            .pool
            .on_out_of_memory(Arc::new(move |state| unsafe { shield::call(handler, state.requested_bytes, user as _) }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_stat(handle: Option<&Handle>, name: *const c_char, out: Out<'_, u64>) -> c_int {
    status_in(handle, || {
        // SAFETY: the caller passes a C string.
        let (stats, name) = (required(handle)?.pool.stats(), unsafe { string(name) }?.to_string_lossy());
        let value = stats.get(&name).or((name == "limit_bytes").then_some(u64::MAX)).ok_or_else(|| {
            let known = stats.figures().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
            Error::new(ErrorKind::InvalidArgument, format!("there is no statistic {name:?}; this pool has {known}"))
        })?;
        required(out)?.write(value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_reset_peaks(handle: Option<&Handle>) -> c_int {
    status_in(handle, || required(handle).map(|handle| handle.pool.reset_peaks()))
}

fn text_of(set: Option<&Set>, render: impl FnOnce(&PoolSet) -> Result<String>) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let keep = |text| {
        TEXT.set(c_string(text));
        TEXT.with_borrow(|text| text.as_ptr())
    };
    guard(|| render(&set.map_or_else(crate::devices::open_pools, |set| set.pools.clone())).map(keep))
        .unwrap_or(std::ptr::null())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_stats_json(set: Option<&Set>) -> *const c_char {
    text_of(set, |pools| {
        serde_json::to_string(&pools.stats()).map_err(|error| Error::new(ErrorKind::Native, error.to_string()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_stats_prometheus(set: Option<&Set>) -> *const c_char {
    text_of(set, |pools| Ok(pools.prometheus()))
}
