//! Our own tables of functions, and the parameters that they take.

mod adapter;
mod disjoint_stats;
mod parts;
mod placement;
mod pool;
mod pool_params;
mod provider;
mod provider_params;

use crate::abi::{Code, Out, Outcome, address, answer, given, require};
pub use placement::{Mode, Partition, Placement};
pub use pool::{Pool, Shortcut, scalable_table};
pub use provider::os_provider;
use std::ffi::{CStr, CString, c_char};

/// # Safety
/// `text` is null or a string.
unsafe fn string(text: *const c_char) -> Outcome<CString> {
    require(!text.is_null())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) }.into())
}

/// UMF keeps the first 63 bytes of a name.
///
/// # Safety
/// As for `string`.
unsafe fn name(text: *const c_char) -> Outcome<CString> {
    // SAFETY: the caller's promise.
    let mut bytes = unsafe { string(text) }?.into_bytes();
    bytes.truncate(63);
    given(CString::new(bytes).ok())
}

pub fn is_provider(provider: &crate::provider::Provider) -> bool {
    provider::Provider::behind(provider).is_some()
}

/// Makes a handle to parameters.
fn create<T>(out: Out<usize>, params: impl FnOnce() -> Outcome<T>) -> Code {
    answer(out, || Ok(address(Box::into_raw(Box::new(params()?)))))
}

/// # Safety
/// The handle is null, or a `T` that outlives the result.
unsafe fn behind<'a, T>(handle: usize) -> Option<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::with_exposed_provenance::<T>(handle).as_ref() }
}

/// Calls that each set one field. A value may use `?`, and may read the strings and arrays that the caller passed.
macro_rules! setters {
    ($params:ty: $($($name:ident)|+ ($($argument:ident: $type:ty),*) $($field:ident).+ = $value:expr;)+) => {$(
        setters!(@ $params, [$($name)+], ($($argument: $type),*), ($($field).+), $value);
    )+};
    (@ $params:ty, [], $arguments:tt, $field:tt, $value:expr) => {};
    (@ $params:ty, [$name:ident $($more:ident)*], ($($argument:ident: $type:ty),*), ($($field:ident).+), $value:expr) => {
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe, reason = "only some values read pointers")]
        unsafe extern "C" fn $name(params: Option<&mut $params>, $($argument: $type),*) -> Code {
            crate::abi::status(|| {
                // SAFETY: the caller's promise.
                crate::abi::given(params)?.$($field).+ = unsafe { $value };
                Ok(())
            })
        }
        setters!(@ $params, [$($more)*], ($($argument: $type),*), ($($field).+), $value);
    };
}
use setters;

/// Calls that free a handle. `$null` is their result for a null one.
macro_rules! destroyers {
    ($params:ty, $null:expr; $($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(params: Option<Box<$params>>) -> Code {
            params.map_or($null, |_| Code::SUCCESS)
        }
    )+};
}
use destroyers;

/// Calls that each give the entry of `TABLES` for one `Kind`.
macro_rules! tables {
    ($($name:ident = $kind:ident),+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> &'static Table {
            &TABLES[Kind::$kind as usize]
        }
    )+};
}
use tables;
