//! Keeps a `fork` from coming while a thread holds one of the standard library's locks, which the child could never take.

use super::platform::{Seat, fork_is_under_way, seat, wait_until};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::{Mutex, MutexGuard};

/// While this lives, a `fork` on another thread waits. So its thread must not wait for anything else that a fork stops.
pub struct NoFork(Option<&'static Seat>, PhantomData<*const ()>);

impl NoFork {
    /// Waits for any fork that is under way.
    pub fn begin() -> Self {
        let seat = seat().inspect(|seat| {
            let depth = seat.depth.load(Relaxed);
            // As in `Lock`: the count goes up first, so that a forking thread either waits for us or is seen.
            wait_until(|| {
                seat.depth.store(depth + 1, Relaxed);
                std::sync::atomic::fence(SeqCst);
                let may_go_on = depth > 0 || seat.holding.load(Relaxed) != 0 || !fork_is_under_way();
                (!may_go_on).then(|| seat.depth.store(depth, Release));
                may_go_on
            });
        });
        Self(seat, PhantomData)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        self.0.inspect(|seat| seat.depth.store(seat.depth.load(Relaxed).saturating_sub(1), Release));
    }
}

struct Guard<'a, T> {
    inner: MutexGuard<'a, T>,
    _no_fork: NoFork,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

/// Locks a mutex that a forked child may need too.
pub fn lock_briefly<T>(mutex: &Mutex<T>) -> impl DerefMut<Target = T> {
    let _no_fork = NoFork::begin();
    Guard { inner: umpool_providers::lock(mutex), _no_fork }
}
