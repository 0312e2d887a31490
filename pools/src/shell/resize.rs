//! Zeroed blocks, and blocks that change their size.

use super::Shell;
use crate::pool::{is_aligned, keeps_its_place, move_block, move_block_on, with_headroom};
use crate::source::{or_if_short, pointer};
use crate::strategy::{Request, Strategy};
use crate::{Contract, Pool};
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::{Result, Stream};

/// A tail of this size is worth giving back, if it is a quarter of its block.
const LEAST_TAIL: usize = 1 << 20;
/// A large block moves in slices of this size, each purged once it is copied. So there are never two of it.
const SLICE: usize = 8 << 20;

impl<S: Strategy> Shell<S> {
    pub(super) fn take_zeroed(&self, size: usize, align: usize) -> Result<NonNull<u8>> {
        let is_zero = Cell::new(false);
        let block = match self.take(size, align) {
            Some(block) => block,
            None => self.insist(self.request(size, align)?, true, |request| {
                self.strategy.alloc_noting_zeros(request).inspect(|new| is_zero.set(new.1)).map(|new| new.0)
            })?,
        };
        if !is_zero.get() {
            // SAFETY: the block is new, and nobody else has it.
            unsafe { self.provider().zero(block, size).inspect_err(|_| drop(self.free(block))) }?;
        }
        Ok(block)
    }

    /// # Safety
    /// As for `Pool::realloc_async`.
    pub(super) unsafe fn resize_on(
        &self,
        ptr: NonNull<u8>,
        size: usize,
        align: usize,
        stream: Stream,
    ) -> Result<NonNull<u8>> {
        let (usable, stream) = (self.usable_size(ptr)?, self.resolve(stream)?);
        // SAFETY: the caller's promise, and the new block has at least that many bytes.
        unsafe {
            let Some(streams) = self.streams() else { return self.resize(ptr, size, align, None) };
            let is_ordered = self.strategy.ordered().is_some() && self.contract == Contract::StreamOrdered;
            if is_ordered && streams.capture(stream)?.is_none() {
                return self.resize(ptr, size, align, Some(stream));
            }
            move_block_on(self, [self.alloc_async(size, align, stream)?, ptr], size.min(usable), stream)
        }
    }

    /// # Safety
    /// As for `Pool::realloc` or `realloc_async`. A stream is resolved and not capturing, and the strategy follows its order.
    pub(super) unsafe fn resize(
        &self,
        ptr: NonNull<u8>,
        size: usize,
        align: usize,
        stream: Option<Stream>,
    ) -> Result<NonNull<u8>> {
        let (usable, address, is_aligned) = (self.usable_size(ptr)?, ptr.addr().get(), is_aligned(ptr, align));
        if is_aligned && self.strategy.paged().is_some_and(|paged| paged.is_reserved(address)) {
            // SAFETY: the caller's promise, and the work on what is cut off is done.
            return unsafe {
                if let Some((streams, stream)) = self.streams().zip(stream).filter(|_| size < usable) {
                    streams.record(stream)?.synchronize()?;
                }
                self.resize_reserved(ptr, size).map(|()| ptr)
            };
        }
        let has_long_tail = usable.saturating_sub(size) > LEAST_TAIL.max(usable / 4);
        if keeps_its_place(ptr, usable, size, align) && !has_long_tail {
            return Ok(ptr);
        }
        let (ordered, needs_copy) = (self.strategy.ordered().zip(stream), Cell::new(false));
        let without_copy = |request: Request| match ordered {
            _ if !is_aligned || request.may_overflow => Ok(None),
            Some((ordered, stream)) => ordered.resize_on(address, request, stream),
            None => self.strategy.resize(address, request),
        };
        let in_any_way = |request| match or_if_short(without_copy(request), |_| Ok(None))? {
            Some(resized) => Ok(resized),
            None if keeps_its_place(ptr, usable, size, align) => Ok(address),
            None => ordered
                .map_or_else(
                    || self.strategy.alloc(request),
                    |(ordered, stream)| ordered.alloc_on(request, stream, None, None),
                )
                .inspect(|_| needs_copy.set(true)),
        };
        // Headroom is taken only from what is at hand: it must not run handlers, or count as a failure.
        let new = with_headroom(if size > S::ROUNDS_UP_TO { usable } else { 0 }, size, |wanted| {
            match self.request(wanted, align)? {
                request if wanted == size => self.insist(request, true, in_any_way),
                request => in_any_way(request).map(pointer),
            }
        });
        // A block can always stay as large as it is.
        let to = or_if_short(new, |error| if size <= usable && is_aligned { Ok(ptr) } else { Err(error) })?;
        // SAFETY: the caller's promise, and the new block has at least that many bytes.
        unsafe {
            match stream {
                _ if !needs_copy.get() => Ok(to),
                Some(stream) => move_block_on(self, [to, ptr], size.min(usable), stream),
                None => self.move_in_slices(to, ptr, size.min(usable)),
            }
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
