//! A two-level radix map from addresses to entries. Reading takes no lock.

use crate::meta::{Mapping, MetaVec};
use crate::sync::Lock;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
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
pub(crate) struct PageMap<E, const SHIFT: u32> {
    root: Mapping,
    leaves: Box<Lock<MetaVec<Mapping>>>,
    _entries: PhantomData<E>,
}

impl<E: Entry, const SHIFT: u32> PageMap<E, SHIFT> {
    pub(crate) fn new() -> Result<Self> {
        let root = Mapping::new(LEAVES * size_of::<usize>())?;
        Ok(Self { root, leaves: Box::new(Lock::new(MetaVec::new())), _entries: PhantomData })
    }

    #[inline(always)]
    fn root(&self) -> &[AtomicPtr<E>; LEAVES] {
        // SAFETY: the mapping has that size, and starts as null pointers.
        unsafe { self.root.start().as_ref() }
    }

    /// The entry for `address`; always there once `prepare` has covered it.
    #[inline(always)]
    pub(crate) fn get(&self, address: usize) -> Option<&E> {
        let leaf = std::ptr::NonNull::new(self.root().get(address >> LEAF_SHIFT)?.load(Acquire))?;
        // SAFETY: a leaf has an entry for each index of 32 - SHIFT bits, and lives as long as the map.
        Some(unsafe { leaf.add(address as u32 as usize >> SHIFT).as_ref() })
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
