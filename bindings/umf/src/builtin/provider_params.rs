//! The parameters of the built-in providers.

use super::{Mode, Partition, Placement, create, destroyers, name, setters, string};
use crate::abi::{Code, Out, Outcome, array, given, pointer, require, status};
use std::ffi::{CStr, CString, c_char, c_int};
use umpool::{DriverContext, MemoryKind, ProviderKind, ProviderParams, Region};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Os,
    File,
    Fixed,
    Cuda,
}

const PRIVATE: u32 = 1;
const SHARED: u32 = 2;
/// UMF's flags are those of `mprotect`, one bit up.
pub const READ_WRITE: u32 = 6;

#[derive(Clone, Default)]
pub struct Params {
    pub name: Option<CString>,
    pub protection: u32,
    visibility: u32,
    pub placement: Placement,
    pub path: String,
    /// The start and size of a fixed provider's memory.
    region: (usize, usize),
    pub context: usize,
    pub device: c_int,
    pub memory_type: u32,
    flags: u32,
}

impl Kind {
    pub fn name(self) -> &'static CStr {
        [c"OS", c"FILE", c"FIXED", c"CUDA"][self as usize]
    }
}

impl Params {
    pub fn new() -> Self {
        Self { protection: READ_WRITE, visibility: PRIVATE, ..Self::default() }
    }

    pub fn is_shared(&self) -> bool {
        self.visibility == SHARED
    }

    /// # Safety
    /// The region or context outlives all that is built from the result.
    pub unsafe fn translate(&self, kind: Kind) -> Outcome<ProviderParams> {
        require(self.protection < 16 && [PRIVATE, SHARED].contains(&self.visibility))?;
        Ok(match kind {
            Kind::Os => self.placement.translate(ProviderParams::new(ProviderKind::Os).shared(self.is_shared()))?,
            Kind::File if self.is_shared() => ProviderParams::new(ProviderKind::File).path(self.path.clone()),
            // Nothing that is written to a private mapping reaches its file, which only has to exist.
            Kind::File => {
                let mut options = std::fs::File::options();
                given(
                    std::os::unix::fs::OpenOptionsExt::mode(options.append(true).create(true), 0o600)
                        .open(&self.path)
                        .ok(),
                )?;
                ProviderParams::new(ProviderKind::Os)
            }
            Kind::Fixed => {
                // SAFETY: the caller's promise.
                let region = unsafe { Region::from_raw(pointer(self.region.0)?, self.region.1, None) }?;
                ProviderParams::new(ProviderKind::Fixed).region(region)
            }
            Kind::Cuda => {
                let kinds = [MemoryKind::Host, MemoryKind::Device, MemoryKind::Managed];
                let memory = *given(kinds.get(self.memory_type.wrapping_sub(1) as usize))?;
                let mut params = ProviderParams::new(ProviderKind::Cuda).memory(memory);
                if memory == MemoryKind::Host {
                    let flag = |bit: u32| self.flags & bit != 0;
                    params = params.portable(flag(1)).mapped(flag(2)).write_combined(flag(4));
                }
                if self.context == 0 {
                    params.device(given(self.device.try_into().ok())?)
                } else {
                    let context = pointer(self.context)?.as_ptr().cast();
                    // SAFETY: the caller's promise.
                    params.context(unsafe { DriverContext::from_raw(ProviderKind::Cuda, context, None) }?)
                }
            }
        })
    }
}

/// # Safety
/// `text` is null or a string.
unsafe fn path(text: *const c_char) -> Outcome<String> {
    // SAFETY: the caller's promise.
    given(unsafe { string(text) }?.into_string().ok().filter(|path| !path.is_empty()))
}

fn region(start: usize, size: usize) -> Outcome<(usize, usize)> {
    require(start != 0 && size != 0).map(|()| (start, size))
}

#[unsafe(no_mangle)]
extern "C" fn umfOsMemoryProviderParamsCreate(out: Out<usize>) -> Code {
    create(out, || Ok(Params::new()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfFileMemoryProviderParamsCreate(text: *const c_char, out: Out<usize>) -> Code {
    // SAFETY: the caller's promise.
    create(out, || Ok(Params { path: unsafe { path(text) }?, ..Params::new() }))
}

#[unsafe(no_mangle)]
extern "C" fn umfFixedMemoryProviderParamsCreate(start: usize, size: usize, out: Out<usize>) -> Code {
    create(out, || Ok(Params { region: region(start, size)?, ..Params::new() }))
}

#[unsafe(no_mangle)]
extern "C" fn umfCUDAMemoryProviderParamsCreate(out: Out<usize>) -> Code {
    create(out, || {
        let (context, device) = umpool_providers::current_cuda_context()?;
        Ok(Params { context, device, ..Params::new() })
    })
}

destroyers!(Params, Code::SUCCESS;
    umfOsMemoryProviderParamsDestroy umfFileMemoryProviderParamsDestroy umfFixedMemoryProviderParamsDestroy
    umfCUDAMemoryProviderParamsDestroy);

setters! { Params:
    umfOsMemoryProviderParamsSetName | umfFileMemoryProviderParamsSetName | umfFixedMemoryProviderParamsSetName
        | umfCUDAMemoryProviderParamsSetName(text: *const c_char) name = Some(name(text)?);
    umfOsMemoryProviderParamsSetProtection | umfFileMemoryProviderParamsSetProtection(flags: u32) protection = flags;
    umfOsMemoryProviderParamsSetVisibility | umfFileMemoryProviderParamsSetVisibility(value: u32) visibility = value;
    umfOsMemoryProviderParamsSetNumaMode(mode: Mode) placement.mode = mode;
    umfOsMemoryProviderParamsSetNumaList(nodes: *const u32, count: u32) placement.nodes = array(nodes, count as usize)?;
    umfOsMemoryProviderParamsSetPartSize(size: usize) placement.part_size = size;
    umfOsMemoryProviderParamsSetPartitions(partitions: *const Partition, count: u32)
        placement.partitions = array(partitions, count as usize)?;
    umfFileMemoryProviderParamsSetPath(text: *const c_char) path = path(text)?;
    umfFixedMemoryProviderParamsSetMemory(start: usize, size: usize) region = region(start, size)?;
    umfCUDAMemoryProviderParamsSetContext(context: usize) context = context;
    umfCUDAMemoryProviderParamsSetDevice(device: c_int) device = device;
    umfCUDAMemoryProviderParamsSetMemoryType(value: u32) memory_type = value;
    umfCUDAMemoryProviderParamsSetAllocFlags(flags: u32) flags = flags;
}

/// Shared memory here has no name, so that nothing is left behind. Handles work without one.
#[unsafe(no_mangle)]
extern "C" fn umfOsMemoryProviderParamsSetShmName(params: Option<&Params>, _name: usize) -> Code {
    status(|| given(params).map(drop))
}
