//! Memory that moves: sleeping, and blocks that grow.

use crate::errors::required;
use crate::sets::{Handle, block_in, status_in};
use api::Stream;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_sleep(handle: Option<&Handle>, keep_contents: c_int) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.sleep(keep_contents != 0) })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_wake(handle: Option<&Handle>) -> c_int {
    status_in(handle, || required(handle)?.pool.wake())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_move_back(handle: Option<&Handle>) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.move_back() })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_realloc_async(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    size: usize,
    align: usize,
    stream: Stream,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    block_in(handle, || unsafe {
        let pool = &required(handle)?.pool;
        ptr.map_or_else(|| pool.alloc_async(size, align, stream), |ptr| pool.realloc_async(ptr, size, align, stream))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_alloc_reserved(handle: Option<&Handle>, size: usize, max_size: usize) -> *mut c_void {
    block_in(handle, || required(handle)?.pool.alloc_reserved(size, max_size))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_resize_reserved(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    size: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status_in(handle, || unsafe { required(handle)?.pool.resize_reserved(required(ptr)?, size) })
}
