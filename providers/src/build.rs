//! Everything that chooses a backend by its kind. No other module knows them all.

use crate::sharing::{Form, Pieces};
use crate::{
    Device, DriverContext, Error, ErrorKind, Import, MemoryKind, Provider, ProviderKind, ProviderParams, Region,
};
use crate::{Result, os, sim, sys};
use std::sync::Arc;

fn left_out(kind: ProviderKind) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("this build of umpool has no {kind} support; enable its `{kind}` feature"),
    )
}

impl ProviderParams {
    /// Opens the provider. It takes no memory yet.
    pub fn build(&self) -> Result<Arc<dyn Provider>> {
        self.validate()?;
        Ok(match self.kind() {
            ProviderKind::Os | ProviderKind::File => Arc::new(os::Os::new(&self.values)?),
            ProviderKind::Fixed => self.region.clone().map_or_else(|| Region::anonymous(self.values.size), Ok)?.0,
            ProviderKind::Sim => Arc::new(sim::Sim::new(&self.values)),
            #[cfg(feature = "cuda")]
            ProviderKind::Cuda => Arc::new(crate::cuda::Cuda::new(self)?),
            #[cfg(feature = "opencl")]
            ProviderKind::OpenCl => Arc::new(crate::opencl::Svm::new(self)?),
            #[allow(unreachable_patterns, reason = "reachable when a feature is off")]
            kind => return Err(left_out(kind)),
        })
    }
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

impl DriverContext {
    /// Creates an OpenCL context over several devices of one platform.
    pub fn opencl(devices: &[u32]) -> Result<Self> {
        #[cfg(feature = "opencl")]
        return crate::opencl::create_context(devices);
        #[cfg(not(feature = "opencl"))]
        Err(left_out(ProviderKind::OpenCl).context(format_args!("devices {devices:?}")))
    }
}

/// Maps pieces of `reach` bytes in all. `own_address` is where they are already, if they are this process's own.
#[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
pub fn import(form: Form, reach: usize, own_address: Option<usize>, pieces: Pieces<'_>) -> Result<Import> {
    match form {
        // Even a process's own file is mapped again, so that two Rust objects never share an address.
        Form::File(page_size) => os::shared::import(page_size, reach, pieces),
        #[cfg(feature = "cuda")]
        Form::CudaPages(uuid) | Form::CudaChunk(uuid, _) => {
            crate::cuda::sharing::import(uuid, form, reach, own_address, pieces)
        }
        #[cfg(not(feature = "cuda"))]
        _ => Err(left_out(ProviderKind::Cuda)),
    }
}
