//! The one way to tell that the process has forked. Nothing here uses the global allocator.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Debug)]
pub struct Origin {
    /// The first generation that cannot use it.
    end: AtomicU32,
}

impl Origin {
    /// For what every child gets a working copy of.
    pub fn any() -> Self {
        Self { end: u32::MAX.into() }
    }

    /// This process.
    pub fn here() -> Self {
        count_forks();
        Self { end: (GENERATION.load(Relaxed) + 1).into() }
    }

    /// Makes this process count as a child too.
    pub fn end(&self) {
        self.end.store(0, Relaxed);
    }

    /// Whether this process descends from that one.
    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        GENERATION.load(Relaxed) >= self.end.load(Relaxed)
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
