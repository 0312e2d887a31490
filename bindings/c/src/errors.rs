//! Turns results into status codes, and keeps each thread's last error.

use api::{Error, ErrorKind, Result};
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

const INTERNAL: c_int = 10;

#[derive(Default)]
struct Failure {
    text: CString,
    kind: c_int,
    native_code: c_int,
}

thread_local!(static LAST: RefCell<Failure> = RefCell::default());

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
    in_order.iter().position(|&known| known == kind).map_or(INTERNAL, |index| index as c_int + 1)
}

/// Runs `work`, and gives its value or the kind of its failure. No panic gets past.
#[inline]
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(remember(error.to_string(), code(error.kind()), error.native_code().unwrap_or(0))),
        Err(_) => Err(remember("umpool panicked; please report this".into(), INTERNAL, 0)),
    }
}

#[cold]
fn remember(text: String, kind: c_int, native_code: c_int) -> c_int {
    // A thread that is exiting has nowhere to keep it.
    let _ = LAST.try_with(|last| last.replace(Failure { text: c_string(text), kind, native_code }));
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
    LAST.try_with(|last| last.borrow().text.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_last_error_kind() -> c_int {
    LAST.try_with(|last| last.borrow().kind).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_last_native_code() -> c_int {
    LAST.try_with(|last| last.borrow().native_code).unwrap_or(0)
}
