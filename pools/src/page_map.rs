//! A two-level radix map from addresses to entries. Reading takes no lock.

use crate::meta::{Mapping, MetaVec};
use crate::sync::{Lock, rarely};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use umpool_providers::{Error, Result};

/// A leaf covers 4 GiB, and the root 256 TiB.
const LEAF_SHIFT: u32 = 32;
const LEAVES: usize = 1 << 16;

/// # Safety
/// All zeros is a valid value.
pub(crate) unsafe trait Entry: Sync {}

// SAFETY: zero is a number.
unsafe impl Entry for AtomicU64 {}

/// One entry for each `1 << SHIFT` bytes. Only the pages that hold written entries become resident.
#[repr(C)]
pub(crate) struct PageMap<E, const SHIFT: u32> {
    reader: Reader<E, SHIFT>,
    _root: Mapping,
    leaves: Box<Lock<MetaVec<Mapping>>>,
}

/// The way to a map's entries.
pub(crate) struct Reader<E, const SHIFT: u32>(NonNull<[AtomicPtr<E>; LEAVES]>);

// SAFETY: it only gives shared entries.
unsafe impl<E: Entry, const SHIFT: u32> Send for Reader<E, SHIFT> {}
// SAFETY: as above.
unsafe impl<E: Entry, const SHIFT: u32> Sync for Reader<E, SHIFT> {}

/// One thread's reader. It remembers its last leaf, which saves a dependent load.
pub(crate) struct Finger<E, const SHIFT: u32> {
    reader: Reader<E, SHIFT>,
    /// The leaf's index in the root, or `usize::MAX`.
    index: AtomicUsize,
    leaf: AtomicPtr<E>,
}

impl<E: Entry, const SHIFT: u32> Finger<E, SHIFT> {
    #[inline(always)]
    pub(crate) fn reader(&self) -> &Reader<E, SHIFT> {
        &self.reader
    }

    /// As `Reader::get`.
    ///
    /// # Safety
    /// No other thread has used it since it was made, or since `lift`.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, address: usize) -> Option<&E> {
        if address >> LEAF_SHIFT != self.index.load(Relaxed) {
            rarely();
            self.leaf.store(self.reader.leaf(address)?.as_ptr(), Relaxed);
            self.index.store(address >> LEAF_SHIFT, Relaxed);
        }
        // SAFETY: that is the address's leaf.
        Some(unsafe { self.reader.entry(NonNull::new_unchecked(self.leaf.load(Relaxed)), address) })
    }

    /// Forgets the leaf.
    pub(crate) fn lift(&self) {
        self.index.store(usize::MAX, Relaxed);
    }
}

impl<E: Entry, const SHIFT: u32> Reader<E, SHIFT> {
    /// # Safety
    /// The result is not used once the map is dropped.
    pub(crate) unsafe fn finger(&self) -> Finger<E, SHIFT> {
        Finger { reader: Self(self.0), index: usize::MAX.into(), leaf: AtomicPtr::default() }
    }

    #[inline(always)]
    fn root(&self) -> &[AtomicPtr<E>; LEAVES] {
        // SAFETY: the map is alive, and its root has that size and starts as null pointers.
        unsafe { self.0.as_ref() }
    }

    /// The entry for `address`; always there once `prepare` has covered it.
    #[inline(always)]
    pub(crate) fn get(&self, address: usize) -> Option<&E> {
        // SAFETY: the leaf is this map's.
        Some(unsafe { self.entry(self.leaf(address)?, address) })
    }

    #[inline(always)]
    fn leaf(&self, address: usize) -> Option<NonNull<E>> {
        NonNull::new(self.root().get(address >> LEAF_SHIFT)?.load(Acquire))
    }

    /// # Safety
    /// `leaf` is one of this map's.
    #[inline(always)]
    unsafe fn entry(&self, leaf: NonNull<E>, address: usize) -> &E {
        // SAFETY: a leaf has an entry for each index of 32 - SHIFT bits, and lives as long as the map.
        unsafe { leaf.add(address as u32 as usize >> SHIFT).as_ref() }
    }
}

impl<E, const SHIFT: u32> std::ops::Deref for PageMap<E, SHIFT> {
    type Target = Reader<E, SHIFT>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.reader
    }
}

impl<E: Entry, const SHIFT: u32> PageMap<E, SHIFT> {
    pub(crate) fn new() -> Result<Self> {
        let root = Mapping::new(LEAVES * size_of::<usize>())?;
        Ok(Self { reader: Reader(root.start()), _root: root, leaves: Box::new(Lock::new(MetaVec::new())) })
    }

    /// The entries for `size` bytes from `address`.
    pub(crate) fn range(&self, address: usize, size: usize) -> impl DoubleEndedIterator<Item = &E> {
        (address >> SHIFT..((address + size - 1) >> SHIFT) + 1).filter_map(|index| self.get(index << SHIFT))
    }

    /// Makes entries exist for `size` bytes from `address`.
    pub(crate) fn prepare(&self, address: usize, size: usize) -> Result<()> {
        let slots = self.root().get(address >> LEAF_SHIFT..=(address + size - 1) >> LEAF_SHIFT);
        for slot in slots.ok_or_else(|| Error::unsupported("the provider gave an address above 48 bits"))? {
            if slot.load(Acquire).is_null() {
                let mut leaves = self.leaves.lock();
                if slot.load(Acquire).is_null() {
                    let leaf = Mapping::new(size_of::<E>() << (LEAF_SHIFT - SHIFT))?;
                    let start = leaf.start().as_ptr();
                    leaves.push(leaf)?;
                    slot.store(start, Release);
                }
            }
        }
        Ok(())
    }
}
