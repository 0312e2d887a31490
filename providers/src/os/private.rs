//! Keeps a forked child from writing to its parent's private pages.
//!
//! Pages are shared mappings of a file, since only those can have several addresses. So the child maps each again,
//! copy-on-write. It finds them in a list that needs no lock, because any thread may be changing it at the fork.

use crate::{Page, fork, sys};
use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};

/// One mapped page. Entries are reused and never freed.
#[derive(Default)]
struct Entry {
    /// Null while nothing is mapped. It is written last.
    at: AtomicPtr<u8>,
    size: AtomicUsize,
    file: AtomicI32,
    offset: AtomicU64,
    next: AtomicPtr<Entry>,
}

static ENTRIES: AtomicPtr<Entry> = AtomicPtr::new(std::ptr::null_mut());
/// The spare entries of providers that are gone. Nobody waits for its lock, which a fork may leave taken.
static LEFT_OVER: Mutex<Vec<&'static Entry>> = Mutex::new(Vec::new());

/// The mapped pages of one private file.
#[derive(Default)]
pub(super) struct PrivatePages {
    mapped: BTreeMap<usize, &'static Entry>,
    spare: Vec<&'static Entry>,
}

fn new_entry() -> &'static Entry {
    static HANDLERS: fork::Handlers = fork::Handlers::in_child(in_child);
    HANDLERS.register();
    let entry: &Entry = Box::leak(Box::default());
    let _ = ENTRIES.fetch_update(Release, Acquire, |first| {
        entry.next.store(first, Relaxed);
        Some(std::ptr::from_ref(entry).cast_mut())
    });
    entry
}

extern "C" fn in_child() {
    // SAFETY: the list holds only entries, which are never freed.
    let follow = |link: &AtomicPtr<Entry>| unsafe { link.load(Acquire).as_ref() };
    for entry in std::iter::successors(follow(&ENTRIES), |entry| follow(&entry.next)) {
        // The entry is emptied, since the child's own children must inherit what it has written.
        if let Some(at) = NonNull::new(entry.at.swap(std::ptr::null_mut(), Acquire)) {
            let (size, file, offset) = (entry.size.load(Relaxed), entry.file.load(Relaxed), entry.offset.load(Relaxed));
            // SAFETY: the file is open, the addresses are this page's, and the contents stay. If that fails, a fault in the child
            // is better than a change in the parent.
            let _ = unsafe {
                sys::map_file_privately(at, size, BorrowedFd::borrow_raw(file), offset)
                    .or_else(|_| sys::protect(at, size, libc::PROT_READ))
            };
        }
    }
}

impl PrivatePages {
    /// Notes a page that has just been mapped.
    ///
    /// # Safety
    /// The addresses stay reserved for it, and the file open, until it is removed or `self` is dropped.
    pub(super) unsafe fn insert(&mut self, at: NonNull<u8>, page: Page, file: RawFd) {
        let entry = self.spare.pop().or_else(|| LEFT_OVER.try_lock().ok()?.pop()).unwrap_or_else(new_entry);
        entry.size.store(page.size, Relaxed);
        entry.file.store(file, Relaxed);
        entry.offset.store(page.handle, Relaxed);
        entry.at.store(at.as_ptr(), Release);
        self.mapped.insert(at.addr().get(), entry);
    }

    /// Forgets the pages in a range.
    pub(super) fn remove(&mut self, range: std::ops::Range<usize>) {
        while let Some((&address, &entry)) = self.mapped.range(range.clone()).next() {
            entry.at.store(std::ptr::null_mut(), Release);
            self.mapped.remove(&address);
            self.spare.push(entry);
        }
    }
}

impl Drop for PrivatePages {
    fn drop(&mut self) {
        self.remove(0..usize::MAX);
        if let Ok(mut left_over) = LEFT_OVER.try_lock() {
            left_over.append(&mut self.spare);
        }
    }
}
