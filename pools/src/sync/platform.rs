//! All that locks and gates need of the machine and of `fork`.

use super::fork;
pub(super) use super::fork::is_under_way as fork_is_under_way;
pub use super::machine::*;
use std::sync::atomic::Ordering::Relaxed;

/// The calling thread's seat; `None` if the OS has no memory for one.
#[inline]
pub(crate) fn seat() -> Option<&'static Seat> {
    claimed_seat().or_else(|| {
        fork::watch();
        claim_seat()
    })
}

/// Whether the calling thread may hold a lock.
#[inline]
pub(crate) fn may_hold_a_lock() -> bool {
    seat().is_none_or(|seat| seat.holding.load(Relaxed) != 0 || seat.depth.load(Relaxed) != 0)
}
