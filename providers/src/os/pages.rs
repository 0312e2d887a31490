//! OS pages: ranges of one file, which can be mapped at several addresses and in several processes.

use super::Os;
use super::page_file::PageFile;
use crate::sys::{self, HUGE_PAGE};
use crate::{Error, ErrorKind, HugePages, Page, Pages, Result, lock};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

impl Os {
    pub(super) fn with_file<T>(&self, work: impl FnOnce(&mut PageFile) -> Result<T>) -> Result<T> {
        match &mut *lock(&self.page_file) {
            Some(file) if !file.is_forked() => work(file),
            Some(_) => Err(Error::new(ErrorKind::Forked, "this provider's file is the parent's; open a new provider")),
            unopened => work(unopened.insert(PageFile::in_memory(self.huge_pages == HugePages::Reserved)?)),
        }
    }
}

// SAFETY: live pages are disjoint ranges of the file, and the kernel keeps reservations apart.
unsafe impl Pages for Os {
    fn granularity(&self) -> usize {
        HUGE_PAGE
    }

    fn reserve(&self, size: usize) -> Result<NonNull<u8>> {
        sys::reserve(size, HUGE_PAGE)
    }

    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()> {
        // SAFETY: the caller owns the reservation.
        unsafe { sys::unmap(at, size) }
    }

    fn create(&self, size: usize) -> Result<Page> {
        if size == 0 || !size.is_multiple_of(self.info.granularity) {
            return Err(Error::argument("a page's size is a multiple of the granularity"));
        }
        self.with_file(|file| file.create(size))
    }

    fn create_on_host(&self, size: usize) -> Result<Page> {
        self.create(size)
    }

    /// The resident size counts a page at each address where it has been touched.
    unsafe fn rest(&self, at: NonNull<u8>, len: usize) {
        let head = at.addr().get().wrapping_neg() % HUGE_PAGE;
        // SAFETY: these whole pages lie in the caller's range. They are shared mappings, whose contents are the file's.
        let _ = unsafe { sys::purge(at.add(head.min(len)), len.saturating_sub(head) / HUGE_PAGE * HUGE_PAGE, false) };
    }

    unsafe fn destroy(&self, page: Page) -> Result<()> {
        self.with_file(|file| file.destroy(page))
    }

    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        self.has_pages.store(true, std::sync::atomic::Ordering::Relaxed);
        let mut next = at;
        let mapped = pages.iter().try_for_each(|page| {
            let start = next;
            // SAFETY: the caller has reserved these addresses for the pages, and only `unmap` takes them away again.
            unsafe {
                next = start.add(page.size);
                self.with_file(|PageFile { private, file, .. }| {
                    sys::map_file(start, page.size, file.as_fd(), page.handle)?;
                    (!self.is_shared()).then(|| private.insert(start, *page, file.as_raw_fd()));
                    Ok(())
                })?;
            }
            self.place(start, page.size)
        });
        self.mappings.insert(at, pages);
        // SAFETY: nobody has seen the mapping.
        mapped.inspect_err(|_| drop(unsafe { Pages::unmap(self, at, pages) }))
    }

    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let (start, len) = (at.addr().get(), pages.iter().map(|page| page.size).sum());
        // SAFETY: the caller has finished with the addresses.
        unsafe { sys::decommit(at, len) }?;
        self.mappings.remove(at, pages);
        lock(&self.page_file).iter_mut().for_each(|file| file.private.remove(start..start + len));
        Ok(())
    }
}
