//! Backends, devices and driver contexts: the half of `Platform` and `Context` that knows no pools.

use crate::{Error, Keep, MemoryKind, Result};
use std::{ffi::c_void, fmt};

crate::choices! {
    /// The built-in providers.
    pub enum ProviderKind {
        /// Memory from the OS.
        Os = "os",
        /// CUDA device, pinned host or managed memory.
        Cuda = "cuda",
        /// OpenCL shared virtual memory.
        OpenCl = "opencl",
        /// A simulated device.
        Sim = "sim",
        /// A file that grows.
        File = "file",
        /// One region of a fixed size: the caller's buffer, a block of another pool, or new memory from the OS.
        Fixed = "fixed",
    }
}

/// One device of a backend.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Device {
    /// The provider kind that serves it.
    pub kind: ProviderKind,
    /// The value for the `device` setting.
    pub index: u32,
    /// The maker's name for it.
    pub name: String,
    /// Its memory in bytes.
    pub total_bytes: usize,
    /// The kinds of memory it offers.
    pub memory: Vec<MemoryKind>,
}

#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) fn no_such_device(kind: ProviderKind, index: u32, count: usize) -> Error {
    let text = format!("there is no {kind} device {index} ({count} found); run `umpool devices` and set `device`");
    Error::new(crate::ErrorKind::Unavailable, text)
}

/// A `CUcontext` or `cl_context`, with whatever keeps it alive.
#[derive(Clone)]
pub struct DriverContext {
    kind: ProviderKind,
    handle: usize,
    _owner: Option<Keep>,
}

impl DriverContext {
    /// Wraps the caller's context.
    ///
    /// # Safety
    /// `handle` is a context of that driver. It stays valid as long as `owner` lives or, without an owner, as long as
    /// this value and everything built on it.
    pub unsafe fn from_raw(kind: ProviderKind, handle: *mut c_void, owner: Option<Keep>) -> Result<Self> {
        if handle.is_null() || !matches!(kind, ProviderKind::Cuda | ProviderKind::OpenCl) {
            return Err(Error::argument("a driver context is a non-null CUDA or OpenCL handle"));
        }
        Ok(Self { kind, handle: handle as usize, _owner: owner })
    }

    /// The driver that the context belongs to.
    pub fn kind(&self) -> ProviderKind {
        self.kind
    }

    /// The driver's handle.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle as *mut c_void
    }
}

impl fmt::Debug for DriverContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} context {:#x}", self.kind, self.handle)
    }
}
