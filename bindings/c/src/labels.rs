//! Labels for traces.

use crate::errors::{status, string};
use api::{Error, Label};
use std::cell::RefCell;
use std::ffi::{c_char, c_int};

thread_local!(static OUTER: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) });

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_label_push(name: *const c_char) -> c_int {
    // SAFETY: the caller passes a C string.
    status(|| unsafe { string(name) }.map(|name| OUTER.with_borrow_mut(|all| all.push(Label::enter(name.to_bytes())))))
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_label_pop() -> c_int {
    status(|| {
        OUTER.with_borrow_mut(Vec::pop).map(Label::leave).ok_or_else(|| Error::argument("the thread has no label"))
    })
}
