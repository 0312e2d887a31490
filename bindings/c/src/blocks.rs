//! Allocation and free. Each hot call is an inlined fast path, and a jump to a guarded slow one.

use crate::errors::required;
use crate::sets::{Handle, Out, block_in, status_in};
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

#[unsafe(no_mangle)]
pub extern "C" fn umpool_alloc(handle: Option<&Handle>, size: usize, align: usize) -> *mut c_void {
    #[inline(never)]
    extern "C" fn slowly(handle: Option<&Handle>, size: usize, align: usize) -> *mut c_void {
        block_in(handle, || required(handle)?.pool.alloc(size, align))
    }
    match handle.and_then(|handle| handle.jemalloc.as_deref()?.take(size, align)) {
        Some(block) => block.as_ptr().cast(),
        None => slowly(handle, size, align),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_free(handle: Option<&Handle>, ptr: *mut u8) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn slowly(handle: Option<&Handle>, ptr: *mut u8) -> c_int {
        // SAFETY: the caller's promise.
        status_in(handle, || NonNull::new(ptr).map_or(Ok(()), |ptr| unsafe { required(handle)?.pool.free(ptr) }))
    }
    // SAFETY: the caller's promise.
    unsafe {
        let is_done = handle.and_then(|handle| handle.jemalloc.as_deref()).is_some_and(|pool| pool.put(ptr));
        if is_done { 0 } else { slowly(handle, ptr) }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_alloc_zeroed(handle: Option<&Handle>, count: usize, size: usize, align: usize) -> *mut c_void {
    block_in(handle, || required(handle)?.pool.alloc_zeroed(count, size, align))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_realloc(
    handle: Option<&Handle>,
    ptr: Option<NonNull<u8>>,
    size: usize,
    align: usize,
) -> *mut c_void {
    match ptr {
        // SAFETY: the caller's promise.
        Some(ptr) => block_in(handle, || unsafe { required(handle)?.pool.realloc(ptr, size, align) }),
        None => umpool_alloc(handle, size, align),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_usable_size(handle: Option<&Handle>, ptr: Option<NonNull<u8>>, out: Out<'_, usize>) -> c_int {
    status_in(handle, || {
        required(out)?.write(required(handle)?.pool.usable_size(required(ptr)?)?);
        Ok(())
    })
}
