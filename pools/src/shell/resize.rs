//! Zeroed blocks, and blocks that change their size.

use super::Shell;
use crate::Pool;
use crate::pool::{is_aligned, keeps_its_place, move_block, with_headroom};
use crate::source::{or_if_short, pointer};
use crate::strategy::Strategy;
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::Result;

/// A tail of this size is worth giving back, if it is a quarter of its block.
const LEAST_TAIL: usize = 1 << 20;
/// A large block moves in slices of this size, each purged once it is copied. So there are never two of it.
const SLICE: usize = 8 << 20;

impl<S: Strategy> Shell<S> {
    pub(super) fn take_zeroed(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let is_zero = Cell::new(false);
        let block = match self.take(size, align) {
            Some(block) => block,
            None => {
                let request = self.request(size, align)?;
                self.insist(size, true, || {
                    self.strategy.alloc_noting_zeros(request).inspect(|new| is_zero.set(new.1)).map(|new| new.0)
                })?
            }
        };
        if !is_zero.get() {
            // SAFETY: the block is new, and nobody else has it.
            unsafe { self.provider().zero(block, size).inspect_err(|_| drop(self.free(block))) }?;
        }
        Ok(block)
    }

    /// # Safety
    /// As for `Pool::realloc`.
    pub(super) unsafe fn resize(&self, ptr: NonNull<u8>, size: usize, align: usize) -> Result<NonNull<u8>> {
        let usable = self.usable_size(ptr)?;
        let has_long_tail = usable.saturating_sub(size) > LEAST_TAIL.max(usable / 4);
        if keeps_its_place(ptr, usable, size, align) && !has_long_tail {
            return Ok(ptr);
        }
        let (address, is_aligned) = (ptr.addr().get(), is_aligned(ptr, align));
        let without_copy = |size| {
            let request = self.request(size, align)?;
            let resized = is_aligned.then(|| self.strategy.resize(address, request)).transpose();
            Ok(or_if_short(resized.map(Option::flatten), |_| Ok(None))?.map(pointer))
        };
        // Headroom is taken only from what is at hand: it must not run handlers, or count as a failure.
        let new = with_headroom(if size > S::ROUNDS_UP_TO { usable } else { 0 }, size, |wanted| {
            match without_copy(wanted)? {
                Some(resized) => Ok((resized, false)),
                None if keeps_its_place(ptr, usable, size, align) => Ok((ptr, false)),
                None if wanted != size => {
                    self.strategy.alloc(self.request(wanted, align)?).map(|to| (pointer(to), true))
                }
                None => self.alloc(size, align).map(|to| (to, true)),
            }
        });
        // A block can always stay as large as it is.
        match or_if_short(new, |error| if size <= usable && is_aligned { Ok((ptr, false)) } else { Err(error) })? {
            // SAFETY: the caller's promise, and the new block has at least that many bytes.
            (to, true) => unsafe { self.move_in_slices(to, ptr, size.min(usable)) },
            (resized, false) => Ok(resized),
        }
    }

    /// # Safety
    /// As for `move_block`.
    unsafe fn move_in_slices(&self, to: NonNull<u8>, from: NonNull<u8>, len: usize) -> Result<NonNull<u8>> {
        let provider = self.provider();
        // Nothing may fail once a slice is purged, and nobody else may be reading the old block.
        let is_plain = len > 2 * SLICE
            && provider.is_elastic()
            && !(self.has_marks.load(Relaxed) && self.ledger.lock().knows(from.addr().get()));
        // SAFETY: the caller's promise, and each slice lies in both blocks.
        unsafe {
            if !is_plain {
                return move_block(self, to, from, len);
            }
            for (offset, size) in (0..len).step_by(SLICE).map(|offset| (offset, SLICE.min(len - offset))) {
                to.add(offset).copy_from_nonoverlapping(from.add(offset), size);
                let _ = provider.purge(from.add(offset), size);
            }
            let _ = self.free(from);
        }
        Ok(to)
    }
}
