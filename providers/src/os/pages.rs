//! OS pages: ranges of one file, which can be mapped at several addresses and in several processes.

use super::Os;
use super::private::PrivatePages;
use crate::fork::Origin;
use crate::ranges::Ranges;
use crate::sys::{self, HUGE_PAGE};
use crate::{Error, ErrorKind, HugePages, Page, Pages, Result, lock};
use std::fs::{File, Permissions, TryLockError};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::{path::Path, ptr::NonNull};

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Memory,
    /// On disk, with no name.
    Scratch,
    /// On disk. What is written stays until those bytes are used again.
    Named,
}

/// A page's handle is its offset.
pub(super) struct PageFile {
    /// Dropped before the file is closed.
    private: PrivatePages,
    pub file: File,
    storage: Storage,
    free: Ranges,
    len: usize,
    origin: Origin,
}

impl PageFile {
    fn new(file: File, storage: Storage) -> Self {
        let (private, free) = (PrivatePages::default(), Ranges::new(0..isize::MAX as usize));
        Self { private, file, storage, free, len: 0, origin: Origin::here() }
    }

    /// Opens the file at `path` or, if that is a folder, a nameless one in it. Only its owner can read it.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (mut options, storage) = (File::options(), if path.is_dir() { Storage::Scratch } else { Storage::Named });
        options.read(true).write(true).mode(0o600);
        if storage == Storage::Scratch {
            options.custom_flags(libc::O_TMPFILE)
        } else {
            options.create(true)
        };
        let file = options.open(path).map_err(|error| sys::io_error("open", &error))?;
        if !file.metadata().is_ok_and(|about| about.is_file()) {
            return Err(Error::argument("it is neither a plain file nor a folder"));
        } else if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::new(ErrorKind::Unavailable, "another provider is using it"));
        }
        file.set_permissions(Permissions::from_mode(0o600)).map_err(|error| sys::io_error("fchmod", &error))?;
        Ok(Self::new(file, storage))
    }

    fn create(&mut self, size: usize) -> Result<Page> {
        let start = self.free.take(size, 1).ok_or_else(Error::too_large)?;
        let grown = match self.storage {
            Storage::Memory if start + size <= self.len => Ok(()),
            Storage::Memory => {
                self.file.set_len((start + size) as u64).map_err(|error| sys::io_error("ftruncate", &error))
            }
            // Space is claimed now, so that a full disk is an error here and not a signal later.
            _ => sys::claim(self.file.as_fd(), start as u64, size),
        };
        grown.inspect_err(|_| self.free.give(start, size))?;
        self.len = self.len.max(start + size);
        Ok(Page { handle: start as u64, size })
    }

    /// On disk this does nothing, since the space must stay claimed.
    pub(super) fn purge(&self, piece: Page) -> Result<()> {
        if self.storage == Storage::Memory { sys::punch(self.file.as_fd(), piece.handle, piece.size) } else { Ok(()) }
    }

    fn destroy(&mut self, page: Page) -> Result<()> {
        match self.storage {
            Storage::Memory => self.purge(page)?,
            // Not every file system can.
            Storage::Scratch => drop(sys::punch(self.file.as_fd(), page.handle, page.size)),
            Storage::Named => {}
        }
        self.free.give(page.handle as usize, page.size);
        Ok(())
    }
}

impl Os {
    pub(super) fn with_file<T>(&self, work: impl FnOnce(&mut PageFile) -> Result<T>) -> Result<T> {
        match &mut *lock(&self.page_file) {
            Some(file) if !file.origin.is_forked() => work(file),
            Some(_) => Err(Error::new(ErrorKind::Forked, "this provider's file is the parent's; open a new provider")),
            unopened => {
                let file = sys::memory_file(c"umpool", self.huge_pages == HugePages::Reserved)?;
                work(unopened.insert(PageFile::new(file.into(), Storage::Memory)))
            }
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

    unsafe fn destroy(&self, page: Page) -> Result<()> {
        self.with_file(|file| file.destroy(page))
    }

    unsafe fn map(&self, at: NonNull<u8>, pages: &[Page]) -> Result<()> {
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
