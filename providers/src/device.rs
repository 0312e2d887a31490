//! Devices and driver contexts: the half of `Platform` and `Context` that knows no pools.

use crate::{Error, ErrorKind, Keep, MemoryKind, ProviderKind, Result, sys};
use std::{ffi::c_void, fmt};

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

impl Device {
    /// Lists a backend's devices. A missing driver is an error that says what to do.
    pub fn list(kind: ProviderKind) -> Result<Vec<Self>> {
        let only = |name: &str, total_bytes, memory| {
            Ok(vec![Self { kind, index: 0, name: name.into(), total_bytes, memory: vec![memory] }])
        };
        match kind {
            ProviderKind::Os => only("system memory", sys::total_memory(), MemoryKind::System),
            ProviderKind::Sim => only("simulated device", crate::params::Values::default().size, MemoryKind::Device),
            ProviderKind::File | ProviderKind::Fixed => Ok(Vec::new()),
            #[cfg(feature = "cuda")]
            ProviderKind::Cuda => crate::cuda::devices(),
            #[cfg(feature = "opencl")]
            ProviderKind::OpenCl => crate::opencl::devices(),
            #[allow(unreachable_patterns, reason = "reachable when a feature is off")]
            kind => Err(left_out(kind)),
        }
    }
}

pub(crate) fn left_out(kind: ProviderKind) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("this build of umpool has no {kind} support; enable its `{kind}` feature"),
    )
}

#[cfg(any(feature = "cuda", feature = "opencl"))]
pub(crate) fn no_such_device(kind: ProviderKind, index: u32, count: usize) -> Error {
    let text = format!("there is no {kind} device {index} ({count} found); run `umpool devices` and set `device`");
    Error::new(ErrorKind::Unavailable, text)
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

    /// Creates an OpenCL context over several devices of one platform.
    pub fn opencl(devices: &[u32]) -> Result<Self> {
        #[cfg(feature = "opencl")]
        return crate::opencl::create_context(devices);
        #[cfg(not(feature = "opencl"))]
        Err(left_out(ProviderKind::OpenCl).context(format_args!("devices {devices:?}")))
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
