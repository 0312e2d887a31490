//! Tells AddressSanitizer and Valgrind which bytes a program may touch. Nothing here uses the global allocator.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

type Mark = unsafe extern "C" fn(usize, usize);

// Valgrind's client requests.
const RUNNING: usize = 0x1001;
const NO_ACCESS: usize = 0x4d43_0000;
const UNDEFINED: usize = NO_ACCESS + 1;
const DEFINED: usize = NO_ACCESS + 2;

enum Checker {
    Sanitizer { poison: Mark, unpoison: Mark },
    Valgrind,
}

static CHECKER: OnceLock<Option<Checker>> = OnceLock::new();

/// Gives 0 unless Valgrind is running.
fn ask_valgrind(request: usize, address: usize, len: usize) -> usize {
    let (words, mut answer) = ([request, address, len, 0, 0, 0], 0);
    // SAFETY: the rotations add up to whole turns, so on a real processor nothing changes. Valgrind only reads the words.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &words, inout("rdx") answer, options(nostack)
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61", "orr x10, x10, x10",
            in("x4") &words, inout("x3") answer, options(nostack)
        );
    }
    answer
}

/// A weak reference finds a sanitizer that is linked into the program, as well as one in a library.
macro_rules! sanitizer_call {
    ($name:literal) => {{
        #[allow(unused_mut, unused_assignments, reason = "only one processor has the weak reference")]
        let mut linked: *mut c_void = std::ptr::null_mut();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it only reads the address of a weak symbol, which is null if there is none.
        unsafe {
            std::arch::asm!(concat!(".weak ", $name), concat!("mov {}, qword ptr [rip + ", $name, "@GOTPCREL]"), out(reg) linked, options(nostack, pure, nomem));
        }
        // SAFETY: this is the sanitizer's signature.
        unsafe { std::mem::transmute::<*mut c_void, Option<Mark>>(linked) }
    }};
}

fn find() -> Option<Checker> {
    if crate::sys::variable(c"UMPOOL_CHECKER", |value: &CStr| value == c"off") == Some(true) {
        return None;
    }
    let marks = sanitizer_call!("__asan_poison_memory_region").zip(sanitizer_call!("__asan_unpoison_memory_region"));
    let sanitizer = marks.map(|(poison, unpoison)| Checker::Sanitizer { poison, unpoison });
    sanitizer.or_else(|| is_under_valgrind().then_some(Checker::Valgrind))
}

pub(crate) fn is_under_valgrind() -> bool {
    ask_valgrind(RUNNING, 0, 0) != 0
}

/// Whether a checker is. The next two calls do nothing until this has been asked.
pub fn is_running() -> bool {
    CHECKER.get_or_init(find).is_some()
}

/// Any use of these bytes is an error from now on.
pub fn forbid(address: usize, len: usize) {
    match CHECKER.get() {
        // SAFETY: it changes only the sanitizer's books.
        Some(Some(Checker::Sanitizer { poison, .. })) => unsafe { poison(address, len) },
        Some(Some(Checker::Valgrind)) => _ = ask_valgrind(NO_ACCESS, address, len),
        _ => {}
    }
}

/// Ends a `forbid`.
pub fn allow(address: usize, len: usize, is_written: bool) {
    match CHECKER.get() {
        // SAFETY: it changes only the sanitizer's books.
        Some(Some(Checker::Sanitizer { unpoison, .. })) => unsafe { unpoison(address, len) },
        Some(Some(Checker::Valgrind)) => _ = ask_valgrind(if is_written { DEFINED } else { UNDEFINED }, address, len),
        _ => {}
    }
}
