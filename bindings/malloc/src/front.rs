//! What sets this front of the process's heap apart: its word for each thread, and `errno`.

use std::ffi::{c_char, c_int};
use umpool::concrete::Cache;
use umpool::heap::Front;
use umpool_providers::sys;

pub struct Malloc;

// Rust's own thread-local variables cost a call in a shared library, which may itself call `malloc`. A library that is
// loaded with the program can have its word at a fixed distance from the thread pointer.
std::arch::global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".globl umpool_malloc_cache",
    ".hidden umpool_malloc_cache",
    ".type umpool_malloc_cache, @object",
    ".balign 8",
    "umpool_malloc_cache: .zero 8",
    ".popsection",
);

#[inline(always)]
fn word() -> *mut *const Cache {
    let word;
    // SAFETY: this is the ABI's sequence for the address of such a variable.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "mov {0}, qword ptr fs:[0]", "add {0}, qword ptr [rip + umpool_malloc_cache@GOTTPOFF]",
            out(reg) word, options(nostack, pure, nomem)
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "adrp {0}, :gottprel:umpool_malloc_cache", "ldr {0}, [{0}, :gottprel_lo12:umpool_malloc_cache]",
            "mrs {1}, tpidr_el0", "add {0}, {0}, {1}",
            out(reg) word, out(reg) _, options(nostack, pure, nomem)
        );
    }
    word
}

pub fn set_errno(code: c_int) {
    // SAFETY: it is the calling thread's.
    unsafe { *libc::__errno_location() = code };
}

/// Passes warnings to standard error, with no lock and no allocation.
struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        sys::complain(*record.args());
    }

    fn flush(&self) {}
}

// SAFETY: the word is thread-local, and starts null.
unsafe impl Front for Malloc {
    const IS_MALLOC: bool = true;

    #[inline(always)]
    fn cache() -> *const Cache {
        // SAFETY: it is the calling thread's.
        unsafe { *word() }
    }

    fn set_cache(cache: *const Cache) {
        // SAFETY: as above.
        unsafe { *word() = cache };
    }

    /// The loader may allocate before the C library has started.
    fn has_environment() -> bool {
        unsafe extern "C" {
            static mut environ: *const *const c_char;
        }
        // SAFETY: only the pointer is read.
        !unsafe { environ }.is_null() || IS_STARTED.load(std::sync::atomic::Ordering::Relaxed)
    }

    fn before_config() {
        let _ = log::set_logger(&Logger).map(|()| log::set_max_level(log::LevelFilter::Warn));
    }

    fn ran_out() {
        set_errno(libc::ENOMEM);
    }

    /// A call that succeeds leaves `errno` as it was.
    #[inline(always)]
    fn around<T>(work: impl FnOnce() -> T) -> T {
        // SAFETY: it is the calling thread's.
        let (before, result) = (unsafe { *libc::__errno_location() }, work());
        set_errno(before);
        result
    }
}

static IS_STARTED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

/// Reads the config before `main` can change the environment or start a thread.
#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = {
    extern "C" fn start() {
        IS_STARTED.store(true, std::sync::atomic::Ordering::Relaxed);
        Malloc::around(umpool::heap::pool::<Malloc>);
    }
    start
};
