//! Chunks that other processes can map, and the mapping of theirs.

use super::Os;
use crate::import::{Import, mismatch};
use crate::sharing::{Form, Layout, Pieces, Sharing};
use crate::{Error, ErrorKind, Page, Pages, ProviderKind, ProviderParams, Result, sys};
use std::os::fd::{AsFd, OwnedFd};
use std::{ptr::NonNull, sync::Arc};

/// Addresses that are unmapped when this is dropped.
struct Reservation(NonNull<u8>, usize);

// SAFETY: it only ever unmaps the addresses.
unsafe impl Send for Reservation {}
// SAFETY: it has no methods.
unsafe impl Sync for Reservation {}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: whoever used the addresses kept this alive.
        let _ = unsafe { sys::unmap(self.0, self.1) };
    }
}

impl Os {
    /// A shared chunk is one page of its own size.
    pub(super) fn alloc_shared(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let size = size.next_multiple_of(self.info.granularity);
        if self.info.capacity.is_some_and(|capacity| size > capacity) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the memory or disk is not that large"));
        }
        let addresses = Reservation(sys::reserve(size, align.max(self.info.granularity))?, size);
        let (start, page) = (addresses.0, self.create(size)?);
        // SAFETY: the page and the addresses are new, and a failed `map` leaves the page mapped nowhere.
        unsafe { Pages::map(self, start, &[page]).inspect_err(|_| drop(self.destroy(page))) }?;
        std::mem::forget(addresses);
        Ok(start)
    }

    pub(super) fn purge_shared(&self, address: usize, len: usize) -> Result<()> {
        self.locate(address, len)?.pieces.into_iter().try_for_each(|piece| self.with_file(|file| file.purge(piece)))
    }

    /// # Safety
    /// As for `Provider::free`.
    pub(super) unsafe fn free_shared(&self, ptr: NonNull<u8>) -> Result<()> {
        let Some((0, pages)) = self.mappings.under(ptr.addr().get(), 1) else {
            return Err(Error::pointer(ptr.addr().get(), "is not a chunk of this provider"));
        };
        // SAFETY: nothing uses the chunk, and its addresses go just below.
        unsafe { self.destroy(pages[0]) }?;
        self.mappings.remove(ptr, &pages);
        drop(Reservation(ptr, pages[0].size));
        Ok(())
    }
}

impl Sharing for Os {
    /// The pieces are cut down to the system pages that the range touches.
    fn locate(&self, address: usize, len: usize) -> Result<Layout> {
        let under = self.mappings.under(address, len).ok_or_else(|| Error::pointer(address, "is not shared memory"));
        let ((start, pages), unit) = (under?, self.info.granularity);
        let (mut skip, mut pieces) = (start / unit * unit, Vec::<Page>::new());
        let mut rest = (start + len.max(1)).next_multiple_of(unit) - skip;
        for page in pages {
            let piece = Page { handle: page.handle + skip as u64, size: rest.min(page.size - skip) };
            (skip, rest) = (0, rest - piece.size);
            match pieces.last_mut() {
                Some(last) if last.handle + last.size as u64 == piece.handle => last.size += piece.size,
                _ => pieces.push(piece),
            }
        }
        Ok(Layout { form: Form::File(unit), offset: start % unit, pieces })
    }

    unsafe fn descriptor(&self, _form: Form, _piece: Page) -> Result<Option<OwnedFd>> {
        self.with_file(|file| {
            file.file.as_fd().try_clone_to_owned().map(Some).map_err(|error| sys::io_error("dup", &error))
        })
    }
}

pub(crate) fn import(page_size: usize, reach: usize, pieces: Pieces<'_>) -> Result<Import> {
    if !page_size.is_power_of_two() {
        return Err(mismatch());
    }
    let (addresses, mut mapped) = (Reservation(sys::reserve(reach, page_size)?, reach), 0);
    for piece in pieces {
        let (piece, Some(file)) = piece? else { return Err(mismatch()) };
        if piece.size > reach - mapped {
            return Err(mismatch());
        }
        // SAFETY: the addresses were reserved just above, and this part is unused.
        unsafe { sys::map_file(addresses.0.add(mapped), piece.size, file.as_fd(), piece.handle) }?;
        mapped += piece.size;
    }
    let (address, provider) = (
        addresses.0.as_ptr().expose_provenance(),
        Arc::new(Os::new(&ProviderParams::new(ProviderKind::Os).shared(true).values)?),
    );
    if mapped == reach { Ok(Import { address, provider, mapping: Some(Arc::new(addresses)) }) } else { Err(mismatch()) }
}
