//! OS pages: ranges of one file in memory, which can be mapped at several addresses.

use super::Os;
use crate::sys::{self, HUGE_PAGE};
use crate::{Error, HugePages, Page, Pages, Result, lock};
use std::{fs::File, os::fd::AsFd, ptr::NonNull};

/// A page's handle is its offset. Offsets are never reused: the file is sparse.
#[derive(Default)]
pub(super) struct PageFile {
    file: Option<File>,
    end: u64,
}

impl PageFile {
    fn file(&self) -> Result<&File> {
        self.file.as_ref().ok_or_else(|| Error::argument("the page is not this provider's"))
    }
}

// SAFETY: each page is a range of the file that no other page has, and each reservation is a mapping of its own.
unsafe impl Pages for Os {
    fn granularity(&self) -> usize {
        HUGE_PAGE
    }

    fn reserve(&self, size: usize) -> Result<NonNull<u8>> {
        sys::reserve(size, HUGE_PAGE)
    }

    unsafe fn unreserve(&self, at: NonNull<u8>, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::unmap(at, size) }
    }

    fn create(&self, size: usize) -> Result<Page> {
        let mut pages = lock(&self.page_file);
        if pages.file.is_none() {
            pages.file = Some(sys::memory_file(c"umpool", self.huge_pages == HugePages::Reserved)?.into());
        }
        let end = pages.end.checked_add(size as u64).ok_or_else(Error::too_large)?;
        pages.file()?.set_len(end).map_err(|error| sys::io_error("ftruncate", &error))?;
        Ok(Page { handle: std::mem::replace(&mut pages.end, end), size })
    }

    unsafe fn destroy(&self, page: Page) -> Result<()> {
        sys::punch(lock(&self.page_file).file()?.as_fd(), page.handle, page.size)
    }

    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        let page_file = lock(&self.page_file);
        let file = page_file.file()?.as_fd();
        let mut next = at;
        let mapped = pages.iter().try_for_each(|page| {
            let start = next;
            // SAFETY: the caller reserved addresses for all of the pages.
            unsafe {
                next = start.add(page.size);
                sys::map_file(start, page.size, file, page.handle)?;
            }
            self.place(start, page.size)
        });
        // SAFETY: nobody has seen these mappings.
        mapped.inspect_err(|_| drop(unsafe { self.unmap(at, pages) }))
    }

    unsafe fn unmap(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::decommit(at, pages.iter().map(|page| page.size).sum()) }
    }
}
