//! Device pages, through the driver's virtual memory calls.

use super::api::{AllocationProp, MemLocation, created, cu};
use super::context::Context;
use super::peers::Peers;
use crate::{Error, Page, Pages, Result};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

const ATTRIBUTE_VIRTUAL_MEMORY: u32 = 102;
const ATTRIBUTE_FILE_DESCRIPTORS: u32 = 103;
const ATTRIBUTE_RDMA_ON_PAGES: u32 = 110;
const ATTRIBUTE_HOST_NUMA_NODE: u32 = 134;

pub(super) struct DevicePages {
    context: Arc<Context>,
    properties: AllocationProp,
    peers: Arc<Peers>,
    granularity: usize,
}

impl DevicePages {
    pub(super) fn new(context: &Arc<Context>, peers: &Arc<Peers>) -> Result<Option<Self>> {
        let (api, device) = (context.api, context.device);
        if !api.has(device, ATTRIBUTE_VIRTUAL_MEMORY)? {
            return Ok(None);
        }
        let properties = AllocationProp {
            kind: 1,
            handle_types: api.has(device, ATTRIBUTE_FILE_DESCRIPTORS)? as u32,
            location: MemLocation::device(device),
            win32_metadata: 0,
            compression: 0,
            rdma: api.has(device, ATTRIBUTE_RDMA_ON_PAGES)? as u8,
            reserved: [0; 6],
        };
        let mut granularity = 0;
        // SAFETY: both pointers are valid.
        unsafe { cu!(api, cuMemGetAllocationGranularity(&mut granularity, &properties, 0)) }?;
        Ok(Some(Self {
            context: context.clone(),
            properties,
            peers: peers.clone(),
            granularity: granularity.max(64 << 10),
        }))
    }

    fn create_with(&self, size: usize, properties: &AllocationProp) -> Result<Page> {
        let (mut handle, _entered) = (0, self.context.enter()?);
        // SAFETY: both pointers are valid.
        unsafe { cu!(self.context.api, cuMemCreate(&mut handle, size, properties, 0)) }?;
        if handle == 0 { Err(Error::null("cuMemCreate")) } else { Ok(Page { handle, size }) }
    }
}

// SAFETY: the driver keeps pages and reservations distinct, and `map` undoes itself when it fails.
unsafe impl Pages for DevicePages {
    fn granularity(&self) -> usize {
        self.granularity
    }

    fn available(&self) -> Option<usize> {
        let (mut free, mut total, _entered) = (0, 0, self.context.enter().ok()?);
        // SAFETY: the outputs are writable.
        unsafe { cu!(self.context.api, cuMemGetInfo(&mut free, &mut total)) }.ok().map(|()| free)
    }

    fn reserve(&self, size: usize) -> Result<NonNull<u8>> {
        let (api, _entered) = (self.context.api, self.context.enter()?);
        // SAFETY: `out` is writable.
        created("cuMemAddressReserve", |out| unsafe { cu!(api, cuMemAddressReserve(out, size, 0, null_mut(), 0)) })
    }

    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(self.context.api, cuMemAddressFree(at.as_ptr().cast(), size)) }
    }

    fn create(&self, size: usize) -> Result<Page> {
        self.create_with(size, &self.properties)
    }

    fn create_on_host(&self, size: usize) -> Result<Page> {
        let node = self.context.api.attribute(self.context.device, ATTRIBUTE_HOST_NUMA_NODE);
        // It is -1 on a machine without NUMA.
        let location = MemLocation::host(node.map_err(|error| error.context("host pages need CUDA 12.2"))?.max(0));
        self.create_with(size, &AllocationProp { handle_types: 0, location, rdma: 0, ..self.properties })
    }

    unsafe fn destroy(&self, page: Page) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(self.context.api, cuMemRelease(page.handle)) }
    }

    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let (api, _entered) = (self.context.api, self.context.enter()?);
        let (start, at, mut len) = (at, at.as_ptr(), 0);
        // SAFETY: the caller reserved the addresses, and only what was mapped here is unmapped again.
        unsafe {
            let mapped = pages.iter().try_for_each(|page| {
                cu!(api, cuMemMap(at.wrapping_add(len).cast(), page.size, 0, page.handle, 0)).map(|()| len += page.size)
            });
            let granted = mapped.and_then(|()| self.peers.open(start, pages));
            if granted.is_err() && len > 0 {
                let _ = cu!(api, cuMemUnmap(at.cast(), len));
            }
            granted
        }
    }

    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let _entered = self.context.enter()?;
        let len = pages.iter().map(|page| page.size).sum();
        // SAFETY: the caller's promise.
        self.peers.close(at, pages, || unsafe { cu!(self.context.api, cuMemUnmap(at.as_ptr().cast(), len)) })
    }
}
