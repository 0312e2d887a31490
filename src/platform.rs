//! Ready pools for runtimes that have no config file.

use crate::{
    Device, DriverContext, Error, MemoryKind, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Result,
};
use dashmap::DashMap;
use std::sync::Arc;

/// What a ready pool is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Device,
    Managed,
    Host,
}

/// Builds each pool on first use, with the defaults that a config file has.
#[derive(Clone)]
struct Ready {
    base: ProviderParams,
    pools: Arc<DashMap<(Role, u32), Arc<dyn Pool>>>,
}

impl Ready {
    fn new(base: ProviderParams) -> Self {
        Self { base, pools: Arc::default() }
    }

    fn pool(&self, role: Role, device: u32) -> Result<Arc<dyn Pool>> {
        if let Some(pool) = self.pools.get(&(role, device)) {
            return Ok(pool.clone());
        }
        let base = self.base.clone();
        let params = match (base.kind(), role) {
            (ProviderKind::Cuda | ProviderKind::OpenCl | ProviderKind::Sim, Role::Device) => base.device(device),
            (ProviderKind::Cuda, Role::Managed) => base.device(device).memory(MemoryKind::Managed),
            (ProviderKind::Cuda, Role::Host) => base.device(device).memory(MemoryKind::Host),
            (ProviderKind::OpenCl, _) => base.device(device).memory(MemoryKind::Fine),
            _ => ProviderParams::new(ProviderKind::Os),
        };
        let pool = PoolParams::new(PoolKind::default_for(params.memory_kind())).build(params.build()?)?;
        Ok(self.pools.entry((role, device)).or_insert(pool).clone())
    }
}

/// A backend's devices, with a device pool and a managed pool for each. Clones share the pools.
///
/// For OpenCL those are coarse-grain and fine-grain SVM. For `sim`, OS memory stands for managed and pinned memory.
///
/// ```
/// # use umpool::{Platform, ProviderKind};
/// let platform = Platform::new(ProviderKind::Sim)?;
/// assert_eq!(platform.device_pool(0)?.kind(), "stream");
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Platform {
    devices: Vec<Device>,
    ready: Ready,
}

impl Platform {
    /// Finds the backend's devices.
    pub fn new(kind: ProviderKind) -> Result<Self> {
        Ok(Self { devices: Device::list(kind)?, ready: Ready::new(ProviderParams::new(kind)) })
    }

    /// The devices, in the order of their indexes.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn check(&self, device: u32) -> Result<u32> {
        let known = self.devices.get(device as usize).map(|_| device);
        known.ok_or_else(|| {
            Error::argument(format!("there is no device {device}; the platform has {}", self.devices.len()))
        })
    }

    /// The pool of a device's own memory.
    pub fn device_pool(&self, device: u32) -> Result<Arc<dyn Pool>> {
        self.ready.pool(Role::Device, self.check(device)?)
    }

    /// The pool of memory that both the host and this device use.
    pub fn managed_pool(&self, device: u32) -> Result<Arc<dyn Pool>> {
        self.ready.pool(Role::Managed, self.check(device)?)
    }
}

/// Chosen devices, or a caller's own driver context, with a pool of pinned host memory. Clones share the pools.
///
/// ```
/// # use umpool::{Context, Platform, ProviderKind};
/// let context = Context::new(&Platform::new(ProviderKind::Sim)?, &[0])?;
/// assert_eq!(context.host_pool()?.kind(), "jemalloc");
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Context {
    /// The value of `device` for each member, if that differs from its place.
    members: Option<Vec<u32>>,
    /// The platform's, unless the memory must belong to a driver context of its own.
    of_devices: Ready,
    of_host: Ready,
}

impl Context {
    /// A context over some of a platform's devices.
    pub fn new(platform: &Platform, devices: &[u32]) -> Result<Self> {
        let members = devices.iter().map(|&device| platform.check(device)).collect::<Result<Vec<_>>>()?;
        let base = &platform.ready.base;
        match members.len() {
            0 => Err(Error::argument("a context needs at least one device")),
            2.. if base.kind() == ProviderKind::OpenCl => Ok(Self::from_driver(DriverContext::opencl(devices)?)),
            _ => Ok(Self {
                members: Some(members),
                of_devices: platform.ready.clone(),
                of_host: Ready::new(base.clone()),
            }),
        }
    }

    /// A context over the caller's own CUDA or OpenCL context.
    pub fn from_driver(context: DriverContext) -> Self {
        let ready = Ready::new(ProviderParams::new(context.kind()).context(context));
        Self { members: None, of_devices: ready.clone(), of_host: ready }
    }

    fn device(&self, member: u32) -> Result<u32> {
        let device = self.members.as_ref().map_or(Some(member), |members| members.get(member as usize).copied());
        device.ok_or_else(|| Error::argument(format!("the context has no device at place {member}")))
    }

    /// The pool of pinned host memory; for OpenCL, of fine-grain SVM.
    pub fn host_pool(&self) -> Result<Arc<dyn Pool>> {
        self.of_host.pool(Role::Host, self.device(0)?)
    }

    /// The device pool of the device at this place in the context.
    pub fn device_pool(&self, member: u32) -> Result<Arc<dyn Pool>> {
        self.of_devices.pool(Role::Device, self.device(member)?)
    }

    /// The managed pool of the device at this place in the context.
    pub fn managed_pool(&self, member: u32) -> Result<Arc<dyn Pool>> {
        self.of_devices.pool(Role::Managed, self.device(member)?)
    }
}
