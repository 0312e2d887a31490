//! Makes `fork` wait for a moment when no other thread holds a lock.

use super::machine::{HOOKS, heavy_fence, seats, thread, wait_until};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use umpool_providers::fork::Handlers;

/// The thread that is forking, or 0.
static FORKER: AtomicUsize = AtomicUsize::new(0);

/// Whether another thread is forking, so that this one must not take a first lock.
#[inline(always)]
pub(super) fn is_under_way() -> bool {
    let forker = FORKER.load(Relaxed);
    forker != 0 && forker != thread()
}

#[cold]
pub(super) fn watch() {
    static HANDLERS: Handlers = Handlers::new(before, in_parent, in_child);
    HANDLERS.register();
}

extern "C" fn before() {
    wait_until(|| FORKER.load(Relaxed) == thread() || FORKER.compare_exchange(0, thread(), SeqCst, Relaxed).is_ok());
    heavy_fence();
    for seat in seats().filter(|seat| seat.thread.load(Relaxed) != thread()) {
        // A thread may go from one way of holding to the other, so `holding` is read on both sides of `depth`.
        wait_until(|| {
            seat.holding.load(Acquire) == 0 && seat.depth.load(Acquire) == 0 && seat.holding.load(Acquire) == 0
        });
    }
}

extern "C" fn in_parent() {
    let _ = FORKER.compare_exchange(thread(), 0, Release, Relaxed);
}

extern "C" fn in_child() {
    if FORKER.load(Relaxed) == 0 {
        return;
    }
    for seat in seats().filter(|seat| seat.thread.load(Relaxed) != thread()) {
        seat.holding.store(0, Relaxed);
        seat.depth.store(0, Relaxed);
        seat.thread.store(0, Relaxed);
    }
    seats().for_each(|seat| seat.kernel_id.store(0, Relaxed));
    FORKER.store(0, Release);
    HOOKS.get().inspect(|hooks| (hooks.process_forked)());
}
