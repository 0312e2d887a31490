//! A gate in front of one thread's data, which a visitor can close.

use super::platform::{AtomicBool, AtomicU8, fence, is_asymmetric, light_fence, wait_until};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const OPEN: u8 = 0;
/// Open, to an owner that uses a real fence.
const FENCED: u8 = 1;
const CLOSED: u8 = 2;

/// Calling this marks a branch as unlikely.
#[cold]
#[inline]
pub(crate) fn rarely() {}

/// Only the owner enters, and inside it waits for nothing that a visitor holds. One visitor at a time closes.
#[repr(C)]
pub(crate) struct Gate {
    busy: AtomicBool,
    /// Some processors make a load wait for a store to the same word.
    _gap: [u8; 15],
    state: AtomicU8,
}

/// The owner's proof that no visitor is at work.
pub(crate) struct Inside<'a>(&'a Gate);

impl Gate {
    pub(crate) fn new() -> Self {
        let gate = Self { busy: AtomicBool::new(false), _gap: [0; _], state: AtomicU8::new(CLOSED) };
        gate.open();
        gate
    }

    /// Enters with no fence instruction. It always fails where `membarrier` is missing.
    #[inline(always)]
    pub(crate) fn enter_quickly(&self) -> Option<Inside<'_>> {
        self.busy.store(true, Relaxed);
        light_fence();
        let inside = Inside(self);
        (self.state.load(Acquire) == OPEN).then_some(inside).or_else(|| (rarely(), None).1)
    }

    /// Enters unless the gate is closed.
    #[inline]
    pub(crate) fn enter(&self) -> Option<Inside<'_>> {
        self.enter_quickly().or_else(|| {
            self.busy.store(true, Relaxed);
            fence(SeqCst);
            let inside = Inside(self);
            (self.state.load(Acquire) != CLOSED).then_some(inside)
        })
    }

    /// A visitor's first step. It says whether a `heavy_fence` must follow, which may serve many gates.
    pub(crate) fn close(&self) -> bool {
        let was_open = self.state.swap(CLOSED, Relaxed) == OPEN;
        fence(SeqCst);
        was_open
    }

    /// For the visitor.
    pub(crate) fn is_closed(&self) -> bool {
        self.state.load(Relaxed) == CLOSED
    }

    /// After the fence: when this returns, the data is the visitor's until `open`.
    pub(crate) fn wait_for_owner(&self) {
        wait_until(|| !self.busy.load(Acquire));
    }

    /// The same, for a visitor who will not wait.
    pub(crate) fn is_owner_out(&self) -> bool {
        !self.busy.load(Acquire)
    }

    pub(crate) fn open(&self) {
        self.state.store(if is_asymmetric() { OPEN } else { FENCED }, Release);
    }

    /// Lets out an owner that a fork left behind.
    pub(crate) fn evict_owner(&self) {
        drop(Inside(self));
    }
}

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.busy.store(false, Release);
    }
}
