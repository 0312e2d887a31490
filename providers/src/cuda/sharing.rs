//! Device memory across processes: pages go as file descriptors, and chunks as the driver's own handles.

use super::Cuda;
use super::api::{Api, Handle, IpcMemHandle, created, cu};
use crate::import::{Import, mismatch};
use crate::sharing::{Form, Layout, Pieces, Sharing};
use crate::{Error, ErrorKind, Page, Pages, ProviderKind, ProviderParams, Result};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};

const FILE_DESCRIPTOR: u32 = 1;
const ENABLE_PEER_ACCESS: u32 = 1;

/// Two processes may number their devices differently.
fn uuid(api: &Api, device: i32) -> Result<[u8; 16]> {
    let mut uuid = [0; 16];
    // SAFETY: the driver writes 16 bytes.
    unsafe { cu!(api, cuDeviceGetUuid(&mut uuid, device)) }.map(|()| uuid)
}

impl Sharing for Cuda {
    fn locate(&self, address: usize, len: usize) -> Result<Layout> {
        let (api, _entered) = (self.context.api, self.context.enter()?);
        let device = uuid(api, self.context.device)?;
        if let Some((offset, pieces)) = self.peers.mappings.under(address, len) {
            return Ok(Layout { form: Form::CudaPages(device), offset, pieces });
        }
        let (mut base, mut size, mut handle) = (null_mut(), 0, IpcMemHandle([0; 64]));
        // SAFETY: the driver checks the address, and writes only to these locals.
        unsafe {
            cu!(api, cuMemGetAddressRange(&mut base, &mut size, address as Handle))?;
            cu!(api, cuIpcGetMemHandle(&mut handle, base))?;
        }
        let pieces = vec![Page { handle: 0, size }];
        Ok(Layout { form: Form::CudaChunk(device, handle.0), offset: address - base as usize, pieces })
    }

    unsafe fn descriptor(&self, form: Form, piece: Page) -> Result<Option<OwnedFd>> {
        let Form::CudaPages(_) = form else { return Ok(None) };
        let (mut fd, _entered) = (-1, self.context.enter()?);
        // SAFETY: the page is live, and the descriptor that the driver makes is ours.
        unsafe {
            cu!(self.context.api, cuMemExportToShareableHandle(&mut fd, piece.handle, FILE_DESCRIPTOR, 0))?;
            if fd < 0 { Err(Error::null("cuMemExportToShareableHandle")) } else { Ok(Some(OwnedFd::from_raw_fd(fd))) }
        }
    }
}

/// Imported memory, released when this is dropped, however far the import got.
struct Mapping {
    cuda: Arc<Cuda>,
    address: usize,
    /// 0 for a chunk.
    reserved: usize,
    pages: Vec<Page>,
    is_mapped: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Some(at) = NonNull::new(self.address as *mut u8) else { return };
        // SAFETY: all of it is this value's, and whoever used it has finished.
        unsafe {
            let Some(pages) = self.cuda.pages.as_ref().filter(|_| self.reserved > 0) else {
                let close = |_entered| cu!(self.cuda.context.api, cuIpcCloseMemHandle(at.as_ptr().cast()));
                return drop(self.cuda.context.enter().and_then(close));
            };
            let _ = self.is_mapped.then(|| pages.unmap(at, &self.pages));
            self.pages.iter().for_each(|&page| drop(pages.destroy(page)));
            let _ = pages.unreserve(at, self.reserved);
        }
    }
}

/// The provider of the device with this UUID. It is kept, since making a context takes far longer than an import.
fn importer(wanted: [u8; 16]) -> Result<Arc<Cuda>> {
    static KNOWN: Mutex<Vec<([u8; 16], Arc<Cuda>)>> = Mutex::new(Vec::new());
    let (api, mut known) = (Api::get()?, crate::fork::lock_or_give_up(&KNOWN)?);
    if let Some((_, cuda)) = known.iter().find(|(uuid, _)| *uuid == wanted) {
        return Ok(cuda.clone());
    }
    let device = (0..api.device_count()?).find(|&device| uuid(api, device).is_ok_and(|found| found == wanted));
    let hidden =
        || Error::new(ErrorKind::Unavailable, "the block's device is not visible here; check CUDA_VISIBLE_DEVICES");
    let cuda = Arc::new(Cuda::new(&ProviderParams::new(ProviderKind::Cuda).device(device.ok_or_else(hidden)? as u32))?);
    known.push((wanted, cuda.clone()));
    Ok(cuda)
}

pub(crate) fn import(
    uuid: [u8; 16],
    form: Form,
    reach: usize,
    own: Option<usize>,
    pieces: Pieces<'_>,
) -> Result<Import> {
    let cuda = importer(uuid)?;
    // The driver refuses a process's own handles.
    if let Some(address) = own {
        return Ok(Import { address, provider: cuda, mapping: None });
    }
    let (api, _entered) = (cuda.context.api, cuda.context.enter()?);
    let mut mapping = Mapping { cuda: cuda.clone(), address: 0, reserved: 0, pages: Vec::new(), is_mapped: false };
    if let Form::CudaChunk(_, handle) = form {
        // SAFETY: the driver checks the handle.
        let open = |out| unsafe { cu!(api, cuIpcOpenMemHandle(out, IpcMemHandle(handle), ENABLE_PEER_ACCESS)) };
        mapping.address = created("cuIpcOpenMemHandle", open)?.addr().get();
    } else {
        let pages = cuda.pages.as_ref().ok_or_else(|| Error::unsupported("this device has no pages"))?;
        let at = pages.reserve(reach)?;
        (mapping.address, mapping.reserved) = (at.addr().get(), reach);
        for piece in pieces {
            let (mut page, Some(fd)) = piece? else { return Err(mismatch()) };
            // SAFETY: the descriptor is open, and the driver checks what it names.
            unsafe {
                cu!(api, cuMemImportFromShareableHandle(&mut page.handle, fd.as_raw_fd() as Handle, FILE_DESCRIPTOR))
            }?;
            mapping.pages.push(page);
        }
        if mapping.pages.iter().try_fold(0, |sum, page| page.size.checked_add(sum)) != Some(reach) {
            return Err(mismatch());
        }
        // SAFETY: the pages are live, and fill the new reservation exactly.
        unsafe { pages.map(at, &mapping.pages) }?;
        mapping.is_mapped = true;
    }
    Ok(Import { address: mapping.address, provider: cuda.clone(), mapping: Some(Arc::new(mapping)) })
}
