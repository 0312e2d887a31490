//! Calls a program's handler, and stops any C++ exception that it throws. Rust would abort if one reached its frames.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

pub type Handler = unsafe extern "C" fn(usize, *mut c_void);

// The Itanium unwinder's actions and answers.
const SEARCH_PHASE: c_int = 1;
const HANDLER_FRAME: c_int = 4;
const HANDLER_FOUND: c_int = 6;
const INSTALL_CONTEXT: c_int = 7;
const CONTINUE_UNWIND: c_int = 8;

thread_local!(static CAUGHT: Cell<*mut c_void> = const { Cell::new(std::ptr::null_mut()) });

unsafe extern "C" {
    fn _Unwind_DeleteException(exception: *mut c_void);
}

/// Claims every exception for `catching`, which then goes on as if its call had returned.
extern "C" fn personality(_version: c_int, actions: c_int, _class: u64, exception: *mut c_void) -> c_int {
    if actions & SEARCH_PHASE != 0 {
        HANDLER_FOUND
    } else if actions & HANDLER_FRAME != 0 {
        CAUGHT.set(exception);
        INSTALL_CONTEXT
    } else {
        CONTINUE_UNWIND
    }
}

/// A frame of its own around the call, with that personality.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[unsafe(naked)]
unsafe extern "C" fn catching(size: usize, user: *mut c_void, handler: Handler) {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".cfi_startproc", ".cfi_personality 0x1b, {}",
        "push rax", ".cfi_adjust_cfa_offset 8", "call rdx", "pop rax", ".cfi_adjust_cfa_offset -8", "ret",
        ".cfi_endproc", sym personality
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        ".cfi_startproc", ".cfi_personality 0x1b, {}",
        "str x30, [sp, #-16]!", ".cfi_adjust_cfa_offset 16", ".cfi_offset x30, -16", "blr x2", "ldr x30, [sp], #16",
        ".cfi_adjust_cfa_offset -16", ".cfi_restore x30", "ret",
        ".cfi_endproc", sym personality
    );
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn catching(size: usize, user: *mut c_void, handler: Handler) {
    // SAFETY: the caller's promise.
    unsafe { handler(size, user) }
}

/// # Safety
/// The handler may be called with `user`.
pub unsafe fn call(handler: Handler, size: usize, user: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { catching(size, user, handler) };
    let exception = CAUGHT.take();
    if exception.is_null() {
        return;
    }
    log::warn!("an out-of-memory handler threw an exception, which cannot pass through umpool's C interface");
    // SAFETY: the exception is caught, and these are the C++ runtime's calls for an empty `catch`. They also keep its
    // count of uncaught exceptions right, but a runtime that is linked statically cannot be found.
    unsafe {
        let [begin, end] =
            [c"__cxa_begin_catch", c"__cxa_end_catch"].map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()));
        if begin.is_null() || end.is_null() {
            return _Unwind_DeleteException(exception);
        }
        std::mem::transmute::<*mut c_void, extern "C" fn(*mut c_void) -> *mut c_void>(begin)(exception);
        std::mem::transmute::<*mut c_void, extern "C" fn()>(end)();
    }
}
