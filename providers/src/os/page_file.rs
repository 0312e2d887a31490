//! The file whose ranges are the OS provider's pages.

use super::private::PrivatePages;
use crate::fork::Origin;
use crate::ranges::Ranges;
use crate::{Error, ErrorKind, Page, Result, sys};
use std::fs::{File, Permissions, TryLockError};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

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
    pub private: PrivatePages,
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

    pub(super) fn in_memory(has_huge_pages: bool) -> Result<Self> {
        sys::memory_file(c"umpool", has_huge_pages).map(|file| Self::new(file.into(), Storage::Memory))
    }

    pub(super) fn is_forked(&self) -> bool {
        self.origin.is_forked()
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

    pub(super) fn create(&mut self, size: usize) -> Result<Page> {
        let start = self.free.take(size, 1).ok_or_else(Error::too_large)?;
        let grown = match self.storage {
            Storage::Memory if start + size <= self.len => Ok(()),
            Storage::Memory => sys::without_signals(|| self.file.set_len((start + size) as u64))
                .map_err(|error| sys::io_error("ftruncate", &error)),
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

    pub(super) fn destroy(&mut self, page: Page) -> Result<()> {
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

impl Drop for PageFile {
    /// A forked child, or a process that has mapped a block, would keep the lock.
    fn drop(&mut self) {
        if !self.is_forked() {
            let _ = self.file.unlock();
        }
    }
}
