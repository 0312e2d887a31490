//! OpenCL devices and contexts. Devices are numbered across all platforms.

use super::handles::{CONTEXT, Owned, cl};
use crate::device::no_such_device;
use crate::{Device, DriverContext, Error, ErrorKind, MemoryKind, ProviderKind, ProviderParams, Result, lock};
use opencl3::context::context as raw;
use opencl3::device::{self, Device as ClDevice};
use opencl3::platform::platform;
use opencl3::types::cl_device_id;
use std::collections::BTreeMap;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, Weak};

fn device_ids() -> Result<Vec<cl_device_id>> {
    // Some loaders and drivers are not safe against two threads' first calls.
    static FIRST_CALLS: Mutex<()> = Mutex::new(());
    let _alone = lock(&FIRST_CALLS);
    let advice = "no OpenCL driver was found; install your device's, or PoCL (pocl-opencl-icd)";
    let platforms = cl("clGetPlatformIDs", platform::get_platform_ids).map_err(|error| error.context(advice))?;
    if platforms.is_empty() {
        return Err(Error::new(ErrorKind::Unavailable, advice));
    }
    let of_platform = |id| cl("clGetDeviceIDs", || device::get_device_ids(id, device::CL_DEVICE_TYPE_ALL));
    Ok(platforms.into_iter().map(of_platform).collect::<Result<Vec<_>>>()?.concat())
}

/// Reads one property of a device.
pub(super) fn property<T: Default>(id: cl_device_id, get: fn(&ClDevice) -> opencl3::Result<T>) -> Result<T> {
    cl("clGetDeviceInfo", || get(&ClDevice::new(id)).map_err(|error| error.0))
}

/// The kinds of SVM on a device. One that predates SVM refuses the question, and has none.
pub(super) fn svm_kinds(id: cl_device_id) -> Vec<MemoryKind> {
    let offered = ClDevice::new(id).svm_mem_capability();
    [
        (device::CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, MemoryKind::Coarse),
        (device::CL_DEVICE_SVM_FINE_GRAIN_BUFFER, MemoryKind::Fine),
    ]
    .into_iter()
    .filter_map(|(bit, kind)| (offered & bit != 0).then_some(kind))
    .collect()
}

pub(crate) fn devices() -> Result<Vec<Device>> {
    let describe = |(id, index)| {
        Ok(Device {
            kind: ProviderKind::OpenCl,
            index,
            name: property(id, ClDevice::name)?,
            total_bytes: property(id, ClDevice::global_mem_size)? as usize,
            memory: svm_kinds(id),
        })
    };
    device_ids()?.into_iter().zip(0..).map(describe).collect()
}

fn pick(ids: &[cl_device_id], index: u32) -> Result<cl_device_id> {
    ids.get(index as usize).copied().ok_or_else(|| no_such_device(ProviderKind::OpenCl, index, ids.len()))
}

/// The context over these devices. All who ask for the same devices share it, so their pointers work together.
pub(crate) fn create_context(indexes: &[u32]) -> Result<DriverContext> {
    static SHARED: Mutex<BTreeMap<Vec<u32>, Weak<Owned>>> = Mutex::new(BTreeMap::new());
    let all = device_ids()?;
    let ids = indexes.iter().map(|&index| pick(&all, index)).collect::<Result<Vec<_>>>()?;
    let mut shared = lock(&SHARED);
    let context = match shared.get(indexes).and_then(Weak::upgrade) {
        Some(context) => context,
        None => {
            Arc::new(Owned::new("clCreateContext", CONTEXT, || raw::create_context(&ids, null(), None, null_mut()))?)
        }
    };
    shared.insert(indexes.to_vec(), Arc::downgrade(&context));
    // SAFETY: the owner holds a reference to the context.
    unsafe { DriverContext::from_raw(ProviderKind::OpenCl, context.raw(), Some(context)) }
}

/// The context and device that `params` name.
pub(super) fn open(params: &ProviderParams) -> Result<(DriverContext, cl_device_id)> {
    let (context, index) = match &params.context {
        Some(given) => (given.clone(), params.values.device),
        None => (create_context(&[params.values.device])?, 0),
    };
    let members = || raw::get_context_info(context.as_raw(), raw::CL_CONTEXT_DEVICES).map(Vec::<isize>::from);
    let ids: Vec<_> = cl("clGetContextInfo", members)?.into_iter().map(|id| id as cl_device_id).collect();
    let id = pick(&ids, index)?;
    Ok((context, id))
}
