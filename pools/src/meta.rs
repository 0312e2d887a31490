//! Memory for metadata, straight from the OS, so that a pool can serve as the global allocator.

use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use umpool_providers::{Error, ErrorKind, Result, sys};

/// Fails unless the heap has room for what one call may add to a pool's books.
pub(crate) fn check_heap() -> Result<()> {
    const CUSHION: usize = 64 << 10;
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(CUSHION);
    std::hint::black_box(probe.as_ptr());
    reserved.map_err(|_| no_heap())
}

pub(crate) fn no_heap() -> Error {
    Error::new(ErrorKind::OutOfMemory, "the process has no room for the pool's books")
}

/// A hash map that is apart from the heap. Grow it with `try_reserve`.
pub(crate) type MetaMap<K, V> = hashbrown::HashMap<K, V, rustc_hash::FxBuildHasher, Mappings>;

/// Makes each block a mapping of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mappings;

// SAFETY: a mapping stays until it is given back, whichever value of this type made it.
unsafe impl Allocator for Mappings {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let start = sys::map(layout.size().max(1), layout.align()).map_err(|_| AllocError)?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives up a mapping of that size.
        let _ = unsafe { sys::unmap(start, layout.size().max(1)) };
    }
}

/// A vector whose growth can fail.
pub(crate) struct MetaVec<T> {
    items: NonNull<T>,
    len: usize,
    bytes: usize,
}

// SAFETY: the vector owns its items.
unsafe impl<T: Send> Send for MetaVec<T> {}
// SAFETY: a shared vector gives only shared items.
unsafe impl<T: Sync> Sync for MetaVec<T> {}

impl<T> MetaVec<T> {
    pub(crate) const fn new() -> Self {
        Self { items: NonNull::dangling(), len: 0, bytes: 0 }
    }

    /// Makes sure that the next `more` pushes succeed.
    pub(crate) fn reserve(&mut self, more: usize) -> Result<()> {
        let needed = (self.len + more).checked_mul(size_of::<T>()).ok_or_else(Error::too_large)?;
        if needed > self.bytes {
            let bytes = needed.max(self.bytes * 2).next_multiple_of(sys::page_size());
            // A copy, because ThreadSanitizer does not follow `mremap`. The old mapping goes with the old value.
            let items = sys::map(bytes, align_of::<T>())?.cast();
            // SAFETY: the new mapping has room for the items, and they are no longer counted in the old one.
            unsafe { self.items.copy_to_nonoverlapping(items, self.len) };
            *self = Self { items, len: std::mem::take(&mut self.len), bytes };
        }
        Ok(())
    }

    pub(crate) fn push(&mut self, item: T) -> Result<()> {
        self.reserve(1)?;
        // SAFETY: there is room for one more item.
        unsafe { self.items.add(self.len).write(item) };
        self.len += 1;
        Ok(())
    }

    /// Removes an item and puts the last one in its place.
    pub(crate) fn swap_remove(&mut self, index: usize) -> T {
        let last = self.len - 1;
        self.swap(index, last);
        self.len = last;
        // SAFETY: the item is initialised, and no longer counted.
        unsafe { self.items.add(last).read() }
    }

    /// Removes every item, and keeps the memory.
    pub(crate) fn clear(&mut self)
    where
        T: Copy,
    {
        self.len = 0;
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes / size_of::<T>()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<T> Deref for MetaVec<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_ref() }
    }
}

impl<T> DerefMut for MetaVec<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_mut() }
    }
}

impl<T> Drop for MetaVec<T> {
    fn drop(&mut self) {
        // SAFETY: the items and the mapping are ours, and are not used again.
        unsafe {
            std::ptr::drop_in_place::<[T]>(&mut **self);
            if self.bytes > 0 {
                let _ = sys::unmap(self.items.cast(), self.bytes);
            }
        }
    }
}

/// Zeroed memory that never moves.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: it only owns addresses; whoever reads through them answers for that.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let start = sys::map(bytes, 1)?;
        // Metadata is touched sparsely, so one huge page would multiply what is resident.
        sys::advise_huge(start, bytes, false);
        Ok(Self { start, bytes })
    }

    /// For bulk data that no child needs. Without `is_backed`, it is addresses alone.
    pub(crate) fn bulk(bytes: usize, is_backed: bool) -> Result<Self> {
        Ok(Self { start: if is_backed { sys::map_bulk(bytes) } else { sys::reserve(bytes, 1) }?, bytes })
    }

    #[inline(always)]
    pub(crate) fn start<T>(&self) -> NonNull<T> {
        self.start.cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner keeps no pointer into it past this point.
        let _ = unsafe { sys::unmap(self.start, self.bytes) };
    }
}
