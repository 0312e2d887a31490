//! `libumpool_malloc.so`: the `malloc` family, with glibc's meanings. `docs/malloc.md` says what it promises.
//!
//! C++'s `new` and `delete` call these, and so keep their own rules for handlers, exceptions and replacements.
#![allow(clippy::missing_safety_doc, reason = "the C library's manual says what each call needs")]

mod front;
mod reports;

use front::{Malloc, set_errno};
use std::ffi::c_int;
use std::ptr::null_mut;
use umpool::heap::{self, Front};
use umpool_providers::sys::page_size;

const ALIGN: usize = 16;

fn failure(code: c_int) -> *mut u8 {
    set_errno(code);
    null_mut()
}

/// Defines each call under all its names. glibc's own have a prefix, which some programs use.
macro_rules! calls {
    ($(fn $($name:ident)|+ = $arguments:tt -> $result:ty $body:block)+) => {$($(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "only some take a block")]
        unsafe extern "C" fn $name $arguments -> $result {
            // SAFETY: a block that the program passes is its own to give.
            unsafe { $body }
        }
    )+)+};
}

calls! {
    fn malloc | __libc_malloc = (size: usize) -> *mut u8 {
        heap::alloc::<Malloc>(size, ALIGN)
    }

    fn free | __libc_free | cfree | free_sized | free_aligned_sized = (block: *mut u8) -> () {
        heap::free::<Malloc>(block)
    }

    fn calloc | __libc_calloc = (count: usize, size: usize) -> *mut u8 {
        heap::alloc_zeroed::<Malloc>(count.saturating_mul(size), ALIGN)
    }

    fn realloc | __libc_realloc = (block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            malloc(size)
        } else if size == 0 {
            free(block);
            null_mut()
        } else {
            heap::realloc::<Malloc>(block, size, ALIGN)
        }
    }

    fn reallocarray = (block: *mut u8, count: usize, size: usize) -> *mut u8 {
        realloc(block, count.saturating_mul(size))
    }

    fn memalign | __libc_memalign = (align: usize, size: usize) -> *mut u8 {
        align.checked_next_power_of_two().map_or_else(|| failure(libc::EINVAL), |align| heap::alloc::<Malloc>(size, align))
    }

    fn aligned_alloc = (align: usize, size: usize) -> *mut u8 {
        if align.is_power_of_two() || !reports::is_glibc_strict() { memalign(align, size) } else { failure(libc::EINVAL) }
    }

    fn posix_memalign = (out: *mut *mut u8, align: usize, size: usize) -> c_int {
        if !align.is_power_of_two() || align < size_of::<usize>() {
            return libc::EINVAL;
        }
        Some(memalign(align, size)).filter(|block| !block.is_null()).map(|block| out.write(block)).map_or(libc::ENOMEM, |()| 0)
    }

    fn valloc | __libc_valloc = (size: usize) -> *mut u8 {
        memalign(page_size(), size)
    }

    fn pvalloc | __libc_pvalloc = (size: usize) -> *mut u8 {
        valloc(size.max(1).checked_next_multiple_of(page_size()).unwrap_or(usize::MAX))
    }

    fn malloc_usable_size = (block: *mut u8) -> usize {
        heap::usable_size::<Malloc>(block)
    }

    fn malloc_trim = (pad: usize) -> c_int {
        Malloc::around(|| reports::trim(pad).into())
    }

    fn mallopt | __libc_mallopt = (_setting: c_int, _value: c_int) -> c_int {
        1
    }
}
