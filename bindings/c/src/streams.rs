//! Calls on streams, under either contract, and graph capture.

use crate::errors::required;
use crate::sets::{Handle, block_in, status_in};
use api::{Client, Scope, Stream};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_alloc_async(
    handle: Option<&Handle>,
    size: usize,
    align: usize,
    stream: Stream,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    block_in(handle, || unsafe {
        let handle = required(handle)?;
        match &handle.stream {
            Some(pool) => api::Pool::alloc_async(&**pool, size, align, stream),
            None => handle.pool.alloc_async(size, align, stream),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_free_async(handle: Option<&Handle>, ptr: Option<NonNull<u8>>, stream: Stream) -> c_int {
    let Some(ptr) = ptr else { return 0 };
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe {
        let handle = required(handle)?;
        match &handle.stream {
            Some(pool) => api::Pool::free_async(&**pool, ptr, stream),
            None => handle.pool.free_async(ptr, stream),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_client_create() -> Client {
    Client::new()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_alloc_owned(
    handle: Option<&Handle>,
    size: usize,
    align: usize,
    stream: Stream,
    client: Client,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    block_in(handle, || unsafe { required(handle)?.pool.alloc_owned(size, align, stream, client) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_free_owned(handle: Option<&Handle>, ptr: Option<NonNull<u8>>) -> c_int {
    let Some(ptr) = ptr else { return 0 };
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe {
        let handle = required(handle)?;
        match &handle.stream {
            Some(pool) => api::Pool::free_owned(&**pool, ptr),
            None => handle.pool.free_owned(ptr),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_allow_peer(handle: Option<&Handle>, device: u32) -> c_int {
    status_in(handle, || required(handle)?.pool.provider().allow_peer(device))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_record_use(handle: Option<&Handle>, ptr: Option<NonNull<u8>>, stream: Stream) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.record_use(required(ptr)?, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_stream_attach(handle: Option<&Handle>, stream: Stream) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.attach(stream, None) })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_stream_detach(handle: Option<&Handle>, stream: Stream) -> c_int {
    status_in(handle, || required(handle)?.pool.detach(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_scope_create() -> Box<Scope> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_scope_destroy(_scope: Option<Box<Scope>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_begin_capture(handle: Option<&Handle>, stream: Stream, scope: Option<&Scope>) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.begin_capture(stream, &scope.cloned().unwrap_or_default()) })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_end_capture(handle: Option<&Handle>, stream: Stream) -> c_int {
    status_in(handle, || required(handle)?.pool.end_capture(stream))
}
