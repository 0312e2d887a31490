//! The one way to tell that the process has forked. Nothing here uses the global allocator.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// For what every child gets a working copy of.
    pub const ANY: Self = Self(u32::MAX);

    /// This process.
    pub fn here() -> Self {
        count_forks();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this process descends from that one.
    #[inline(always)]
    pub fn is_forked(self) -> bool {
        GENERATION.load(Relaxed) > self.0
    }
}

fn count_forks() {
    static COUNTING: Once = Once::new();
    extern "C" fn count() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler is a safe function.
    COUNTING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
}

/// Registers handlers that run around every `fork`. By the time of `child`, each `Origin` knows of the fork.
pub fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    count_forks();
    // SAFETY: the handlers are safe functions.
    unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
}
