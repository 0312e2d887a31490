//! The few blocks that the process's first pool consists of. They are never used again.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const BYTES: usize = 64 << 10;

struct Room(UnsafeCell<[u8; BYTES]>);

// SAFETY: each byte is given out once.
unsafe impl Sync for Room {}

static ROOM: Room = Room(UnsafeCell::new([0; BYTES]));
static USED: AtomicUsize = AtomicUsize::new(0);

/// Zeroed bytes, or null. One thread at a time may call it.
pub(super) fn alloc(size: usize, align: usize) -> *mut u8 {
    let start = ROOM.0.get().cast::<u8>();
    let offset = (start.addr() + USED.load(Relaxed)).next_multiple_of(align.max(16)) - start.addr();
    let end = offset.checked_add(size.max(1)).filter(|&end| end <= BYTES);
    end.inspect(|&end| USED.store(end, Relaxed)).map_or(std::ptr::null_mut(), |_| start.wrapping_add(offset))
}

/// For one of its blocks, the bytes from there to the end of all, which is at least the block's size.
pub(super) fn reach(ptr: *mut u8) -> Option<usize> {
    USED.load(Relaxed).checked_sub(ptr.addr().wrapping_sub(ROOM.0.get().addr())).filter(|&reach| reach > 0)
}
