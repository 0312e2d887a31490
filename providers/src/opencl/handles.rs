//! OpenCL calls as `Result`s, and owners for the handles they make.
//!
//! opencl3's own owners panic when a release fails, so these wrap its plain functions.

use crate::{Error, ErrorKind, Result};
use opencl3::error_codes::{self as codes, error_text};
use std::ffi::c_void;

/// Makes one call. An injected success gives the default value, which for a handle is null.
pub(super) fn cl<T: Default>(name: &'static str, call: impl FnOnce() -> Result<T, i32>) -> Result<T> {
    let mut value = T::default();
    match crate::faults::pass(name, || call().map(|result| value = result).err().unwrap_or(0)) {
        0 => Ok(value),
        code => Err(Error::native(kind(code), name, code, error_text(code))),
    }
}

fn kind(code: i32) -> ErrorKind {
    match code {
        codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
        codes::DLOPEN_RUNTIME_LOAD_FAILED | codes::CL_PLATFORM_NOT_FOUND_KHR => ErrorKind::Unavailable,
        _ => ErrorKind::Native,
    }
}

type Release = (&'static str, unsafe fn(*mut c_void) -> Result<(), i32>);

pub(super) const CONTEXT: Release = ("clReleaseContext", opencl3::context::context::release_context);
pub(super) const QUEUE: Release = ("clReleaseCommandQueue", opencl3::command_queue::release_command_queue);
pub(super) const EVENT: Release = ("clReleaseEvent", opencl3::event::release_event);

/// One reference to an OpenCL object.
pub(super) struct Owned(usize, Release);

impl Owned {
    /// Makes a call that gives a new reference.
    pub(super) fn new(
        name: &'static str,
        release: Release,
        call: impl FnOnce() -> Result<*mut c_void, i32>,
    ) -> Result<Self> {
        match cl(name, call)? as usize {
            0 => Err(Error::null(name)),
            handle => Ok(Self(handle, release)),
        }
    }

    pub(super) fn raw(&self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let (name, release) = self.1;
        // SAFETY: this value owns one reference, of the type that `release` takes.
        let _ = cl(name, || unsafe { release(self.raw()) });
    }
}
