//! Turns results into status codes, and keeps each thread's last error.

use api::{Error, ErrorKind, Result};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

const INTERNAL: c_int = 10;

thread_local! {
    /// The last failure's kind and native code.
    static CODES: Cell<(c_int, c_int)> = const { Cell::new((0, 0)) };
    /// Its text cannot be kept if the heap is full, or the thread is exiting.
    static HAS_TEXT: Cell<bool> = const { Cell::new(false) };
    static TEXT: RefCell<CString> = RefCell::default();
}

pub fn c_string(text: String) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

fn code(kind: ErrorKind) -> c_int {
    use ErrorKind::*;
    let in_order = [
        OutOfMemory,
        InvalidArgument,
        InvalidPointer,
        InvalidInput,
        Unsupported,
        Unavailable,
        Native,
        Forked,
        Corruption,
    ];
    let later = if kind == Asleep { INTERNAL + 1 } else { INTERNAL };
    in_order.iter().position(|&known| known == kind).map_or(later, |index| index as c_int + 1)
}

/// Runs `work`, and gives its value or the kind of its failure. No panic gets past.
#[inline]
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(remember(&error, code(error.kind()), error.native_code().unwrap_or(0))),
        Err(_) => Err(remember(&"umpool panicked; please report this", INTERNAL, 0)),
    }
}

/// Whether there is memory for the text of an error.
pub fn has_heap() -> bool {
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(16 << 10).is_ok() && !std::hint::black_box(probe.as_ptr()).is_null()
}

#[cold]
fn remember(text: &dyn std::fmt::Display, kind: c_int, native_code: c_int) -> c_int {
    CODES.set((kind, native_code));
    HAS_TEXT.set(has_heap() && TEXT.try_with(|last| last.replace(c_string(text.to_string()))).is_ok());
    kind
}

#[inline]
pub fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    guard(work).err().unwrap_or(0)
}

#[inline]
pub fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "an argument is NULL"))
}

/// # Safety
/// `text` is null or a C string that outlives the result.
pub unsafe fn string<'a>(text: *const c_char) -> Result<&'a CStr> {
    // SAFETY: the caller's promise.
    required((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_last_error() -> *const c_char {
    let kept = HAS_TEXT.get().then(|| TEXT.try_with(|last| last.borrow().as_ptr()).ok()).flatten();
    kept.unwrap_or(if CODES.get().0 == 0 { c"" } else { c"a call failed, and there is no memory to say more" }.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_last_error_kind() -> c_int {
    CODES.get().0
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_last_native_code() -> c_int {
    CODES.get().1
}
