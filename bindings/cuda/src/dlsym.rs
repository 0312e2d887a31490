//! `dlsym`, which gives our calls in place of the driver's.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` find depends on who asks, and the C library learns that from the return address.
//! So every other question is passed on by a jump, which leaves no frame of ours.

use crate::driver::{Dlsym, next_dlsym};
use crate::hooks;
use std::ffi::{CStr, c_char, c_void};

/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn with_hooks(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise. The last call sets what `dlerror` gives.
    unsafe {
        let hook = hooks::named(CStr::from_ptr(name)).map(|hook| (hook.theirs.address(), hook.ours));
        match (next_dlsym()(handle, name), hook) {
            // Our export must not pass for a call of a driver that is missing, or that is too old to have it.
            // The search must start after this library, so the call must not become a jump.
            (found, Some((theirs, ours))) if theirs.is_null() && found == ours => {
                std::hint::black_box(next_dlsym()(libc::RTLD_NEXT, name))
            }
            (found, Some((theirs, ours))) if !theirs.is_null() && found == theirs => ours,
            (found, _) => found,
        }
    }
}

/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the caller's promise.
    let is_hooked = handle != libc::RTLD_NEXT && hooks::named(unsafe { CStr::from_ptr(name) }).is_some();
    if is_hooked { with_hooks } else { next_dlsym() }
}

/// Jumps to the function that `choose` gives, with the same arguments.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax", sym choose
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]", "bl {}", "mov x16, x0",
        "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32", "br x16", sym choose
    );
}
