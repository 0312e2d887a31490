//! The one way to tell that the process has forked. Nothing here uses the global allocator.

use crate::{Error, ErrorKind, Result};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

/// It rises with each fork that lies between the first process and this one.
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

/// Functions to run around every `fork`. Threads that race may each register them, so they must bear running twice:
/// a `Once` would hang a child that was forked in the middle of it.
pub struct Handlers {
    are_registered: AtomicBool,
    /// Before, in the parent, and in the child.
    calls: [Option<unsafe extern "C" fn()>; 3],
}

impl Handlers {
    /// By the time of `child`, each `Origin` knows of the fork.
    pub const fn new(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) -> Self {
        Self { are_registered: AtomicBool::new(false), calls: [Some(before), Some(parent), Some(child)] }
    }

    /// For the child alone.
    pub const fn in_child(child: extern "C" fn()) -> Self {
        Self { are_registered: AtomicBool::new(false), calls: [None, None, Some(child)] }
    }

    /// Does nothing after the first time.
    pub fn register(&self) {
        count_forks();
        self.register_alone();
    }

    fn register_alone(&self) {
        if !self.are_registered.load(Acquire) {
            // SAFETY: the handlers are safe functions.
            unsafe { libc::pthread_atfork(self.calls[0], self.calls[1], self.calls[2]) };
            self.are_registered.store(true, Release);
        }
    }
}

fn count_forks() {
    extern "C" fn count() {
        GENERATION.fetch_add(1, Relaxed);
    }
    static COUNTING: Handlers = Handlers::in_child(count);
    COUNTING.register_alone();
}

/// Locks a mutex that is held across slow calls, and so cannot hold a fork up. A child gives up on it in the end, since
/// its holder may have stayed in the parent.
pub fn lock_or_give_up<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    const TRIES: u32 = 20_000;
    count_forks();
    if GENERATION.load(Relaxed) == 0 {
        return Ok(crate::lock(mutex));
    }
    for _ in 0..TRIES {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(guard)) => return Ok(guard.into_inner()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(Error::new(ErrorKind::Forked, "the process was forked while another thread was opening a device"))
}
