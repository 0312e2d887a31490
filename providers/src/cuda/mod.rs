//! CUDA device, pinned host and managed memory.

mod api;
mod clearing;
mod context;
mod events;
mod guards;
mod known;
mod nccl;
mod owned;
mod pages;
mod peers;
pub(crate) mod sharing;
mod staging;
mod streams;

use crate::{Access, Advice, Device, Error, Location, MemoryKind, OwnedStream, Pages, Provider, ProviderInfo};
use crate::{Direction, ProviderKind, ProviderParams, Result, Stream, Streams, Transfer, lock, sys};
use api::{Api, Handle, created, cu};
use context::Context;
pub use context::current_cuda_context;
use peers::Peers;
use std::sync::atomic::AtomicU64;
use std::{
    ffi::CStr,
    ptr::NonNull,
    sync::{Arc, Mutex},
};

const ATTRIBUTE_MANAGED: u32 = 83;
const ATTRIBUTE_CONCURRENT_MANAGED: u32 = 89;
const ATTACH_GLOBAL: u32 = 1;

pub(crate) fn devices() -> Result<Vec<Device>> {
    let api = Api::get()?;
    let describe = |device: i32| {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most the 255 bytes that it is told of.
        unsafe { cu!(api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
        let mut memory = vec![MemoryKind::Device, MemoryKind::Host];
        memory.extend(api.has(device, ATTRIBUTE_MANAGED)?.then_some(MemoryKind::Managed));
        Ok(Device {
            kind: ProviderKind::Cuda,
            index: device as u32,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            total_bytes: api.total_memory(device)?,
            memory,
        })
    };
    (0..api.device_count()?).map(describe).collect()
}

pub(crate) struct Cuda {
    info: ProviderInfo,
    host_flags: u32,
    pages: Option<pages::DevicePages>,
    peers: Arc<Peers>,
    /// The ids of some streams whose contexts are known already.
    met: [AtomicU64; 64],
    /// Carries fills and copies, so that they wait for no other work.
    transfers: owned::CudaStream,
    lanes: Mutex<Vec<staging::Lane>>,
    context: Arc<Context>,
}

impl Cuda {
    pub(crate) fn new(params: &ProviderParams) -> Result<Self> {
        let (context, values) = (Context::open(params)?, &params.values);
        let (api, device, memory) = (context.api, context.device, values.memory);
        // Without concurrent access, touching managed memory while any kernel runs is a fault.
        let direct = memory == MemoryKind::Host
            || memory == MemoryKind::Managed && api.has(device, ATTRIBUTE_CONCURRENT_MANAGED)?;
        let info = ProviderInfo {
            device: Some(device as u32),
            alignment: 256,
            max_alignment: 256,
            capacity: Some(if memory == MemoryKind::Host { sys::total_memory() } else { api.total_memory(device)? }),
            context: context.handle() as usize,
            ..ProviderInfo::new("cuda", memory, if direct { Access::Direct } else { Access::Copied })
        };
        let peers = Peers::new(api, device);
        if memory == MemoryKind::Device {
            peers.welcome_devices_in_use()?;
        }
        Ok(Self {
            info,
            host_flags: values.portable as u32 | (values.mapped as u32) << 1 | (values.write_combined as u32) << 2,
            pages: if memory == MemoryKind::Device { pages::DevicePages::new(&context, &peers)? } else { None },
            peers,
            met: [const { AtomicU64::new(u64::MAX) }; _],
            transfers: owned::CudaStream::new(&context)?,
            lanes: Mutex::default(),
            context,
        })
    }

    /// Queues one transfer and waits for it.
    fn run(&self, queue: impl FnOnce(&Api, Handle) -> Result<()>) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, self.transfers.stream().as_raw());
        queue(self.context.api, stream)?;
        // SAFETY: the stream is this provider's own.
        unsafe { cu!(self.context.api, cuStreamSynchronize(stream)) }
    }

    fn require_managed(&self) -> Result<()> {
        match self.info.memory {
            MemoryKind::Managed => Ok(()),
            _ => Err(Error::unsupported("prefetch and advice need memory = \"managed\"")),
        }
    }
}

fn processor(location: Location) -> i32 {
    match location {
        Location::Host => -1,
        Location::Device(index) => index.min(i32::MAX as u32) as i32,
    }
}

// SAFETY: the driver gives distinct chunks aligned to at least 256 bytes, and every call enters the context first.
unsafe impl Provider for Cuda {
    fn info(&self) -> &ProviderInfo {
        &self.info
    }

    fn alloc(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        self.info.check_request(size, align)?;
        let (api, _entered) = (self.context.api, self.context.enter()?);
        // SAFETY: `out` is writable.
        unsafe {
            match self.info.memory {
                MemoryKind::Host => {
                    created("cuMemHostAlloc", |out| cu!(api, cuMemHostAlloc(out, size, self.host_flags)))
                }
                MemoryKind::Managed => {
                    created("cuMemAllocManaged", |out| cu!(api, cuMemAllocManaged(out, size, ATTACH_GLOBAL)))
                }
                _ => created("cuMemAlloc", |out| cu!(api, cuMemAlloc(out, size))),
            }
        }
    }

    unsafe fn free(&self, ptr: NonNull<u8>, _size: usize) -> Result<()> {
        let (api, _entered) = (self.context.api, self.context.enter()?);
        // SAFETY: the chunk came from the matching call in `alloc`.
        unsafe {
            match self.info.memory {
                MemoryKind::Host => cu!(api, cuMemFreeHost(ptr.as_ptr().cast())),
                _ => cu!(api, cuMemFree(ptr.as_ptr().cast())),
            }
        }
    }

    unsafe fn fill(&self, ptr: NonNull<u8>, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the host may write pinned memory.
        unsafe {
            if self.info.memory == MemoryKind::Host {
                ptr.write_bytes(byte, len);
                return Ok(());
            }
            self.run(|api, stream| cu!(api, cuMemsetD8Async(ptr.as_ptr().cast(), byte, len, stream)))
        }
    }

    unsafe fn copy(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<()> {
        if self.info.memory == MemoryKind::Host {
            // SAFETY: the caller vouches for both sides, and the host may touch pinned memory.
            unsafe { to.copy_from_nonoverlapping(from, len) };
            return Ok(());
        }
        // SAFETY: the caller vouches for both sides; with unified addresses the driver tells host from device.
        self.run(|api, stream| unsafe {
            cu!(api, cuMemcpyAsync(to.as_ptr().cast(), from.as_ptr().cast(), len, stream))
        })
    }

    unsafe fn copy_on(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize, stream: Stream) -> Result<()> {
        let (stream, _entered) = self.context.enter_for(stream)?;
        // SAFETY: the caller vouches for both ranges and the stream.
        unsafe { cu!(self.context.api, cuMemcpyAsync(to.as_ptr().cast(), from.as_ptr().cast(), len, stream)) }
    }

    unsafe fn pin(&self, host: NonNull<u8>, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { staging::pin(&self.context, host, len) }
    }

    unsafe fn unpin(&self, host: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { staging::unpin(&self.context, host) }
    }

    unsafe fn transfer(&self, pieces: &[Transfer], direction: Direction, are_pinned: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match are_pinned {
                true => staging::copy_pinned(&self.context, &self.transfers, pieces.iter().copied(), direction),
                false => staging::transfer(&self.context, &mut lock(&self.lanes), pieces, direction),
            }
        }
    }

    unsafe fn prefetch(&self, ptr: NonNull<u8>, len: usize, to: Location, stream: Stream) -> Result<()> {
        let (stream, _entered) = self.require_managed().and_then(|()| self.context.enter_for(stream))?;
        // SAFETY: the caller vouches for the range and the stream.
        unsafe { cu!(self.context.api, cuMemPrefetchAsync(ptr.as_ptr().cast(), len, processor(to), stream)) }
    }

    unsafe fn advise(&self, ptr: NonNull<u8>, len: usize, advice: Advice, on: bool) -> Result<()> {
        let _entered = self.require_managed().and_then(|()| self.context.enter())?;
        // In `CUmem_advise`, each "unset" follows its "set".
        let (set, location) = match advice {
            Advice::ReadMostly => (1, Location::Host),
            Advice::Prefer(location) => (3, location),
            Advice::AccessedBy(location) => (5, location),
        };
        // SAFETY: the caller vouches for the range.
        unsafe { cu!(self.context.api, cuMemAdvise(ptr.as_ptr().cast(), len, set + !on as u32, processor(location))) }
    }

    fn allow_peer(&self, device: u32) -> Result<()> {
        let _entered = self.context.enter()?;
        // Every device can reach pinned and managed memory.
        if self.info.memory == MemoryKind::Device { self.peers.allow(device) } else { Ok(()) }
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        (self.info.memory == MemoryKind::Device).then_some(self)
    }
}
