//! A page through which an exporter's openers see, with no system call, that it lives and has freed nothing that is open.

use crate::{Error, Result};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use umpool_providers::sys;

#[repr(C)]
struct Words {
    /// A thread of the exporter's, until the kernel marks its end.
    thread: AtomicU32,
    /// How many blocks were open at their free.
    frees: AtomicU64,
}

pub(super) struct Pulse(NonNull<Words>);

// SAFETY: it only shares atomics.
unsafe impl Send for Pulse {}
// SAFETY: as above.
unsafe impl Sync for Pulse {}

impl Pulse {
    /// A new one, and the file that openers map.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let file = std::fs::File::from(sys::memory_file(c"umpool-pulse", false)?);
        sys::without_signals(|| file.set_len(size_of::<Words>() as u64))
            .map_err(|error| sys::io_error("ftruncate", &error))?;
        let file = OwnedFd::from(file);
        Ok((Self::map(file.try_clone().map_err(|error| sys::io_error("dup", &error))?)?, file))
    }

    pub(super) fn map(file: OwnedFd) -> Result<Self> {
        let file = std::fs::File::from(file);
        if !file.metadata().is_ok_and(|about| about.len() >= size_of::<Words>() as u64) {
            return Err(Error::argument("the exporter's page is too short"));
        }
        let pulse = Self(sys::reserve(size_of::<Words>(), 1)?.cast());
        // SAFETY: the addresses were reserved just above.
        unsafe { sys::map_file(pulse.0.cast(), size_of::<Words>(), file.as_fd(), 0) }.map(|()| pulse)
    }

    fn words(&self) -> &Words {
        // SAFETY: the file is mapped there, and any bits are valid.
        unsafe { self.0.as_ref() }
    }

    /// Makes it beat for as long as the calling thread lives, which must use no robust mutex.
    pub(super) fn follow_this_thread(self: std::sync::Arc<Self>) {
        sys::mark_at_thread_exit(&Box::leak(Box::new(self)).words().thread);
    }

    pub(super) fn count_free(&self) {
        self.words().frees.fetch_add(1, SeqCst);
    }

    /// The count of frees, if the exporter is known to live.
    pub(super) fn read(&self) -> Option<u64> {
        sys::is_thread_alive(&self.words().thread).then(|| self.words().frees.load(SeqCst))
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the words any more.
        let _ = unsafe { sys::unmap(self.0.cast(), size_of::<Words>()) };
    }
}
