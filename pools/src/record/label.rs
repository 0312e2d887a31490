//! Names that a program gives to its allocations.

use super::texts;
use crate::sync::platform::seat;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

/// While this lives, traces note its name with each block that its thread allocates. The report adds them up.
///
/// ```
/// # use umpool_pools::Label;
/// let _label = Label::new("decode");
/// ```
#[must_use = "the label ends when it is dropped"]
#[derive(Debug)]
pub struct Label {
    outer: u32,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Label {
    /// Inside another label, the name is `outer/name`.
    pub fn new(name: &str) -> Self {
        Self { outer: Self::enter(name.as_bytes()), _stays_on_its_thread: PhantomData }
    }

    /// Gives the number of the label that the thread had.
    #[doc(hidden)]
    pub fn enter(name: &[u8]) -> u32 {
        let Some(seat) = seat() else { return 0 };
        let outer = seat.label.load(Relaxed);
        let number = texts::number((outer, name), |draft| {
            texts::read(outer, |parts| parts.split(|&byte| byte == b'\t').for_each(|part| draft.field(part)));
            draft.field(name);
        });
        seat.label.swap(number, Relaxed)
    }

    /// Goes back to the label that `enter` gave.
    #[doc(hidden)]
    pub fn leave(outer: u32) {
        seat().inspect(|seat| seat.label.store(outer, Relaxed));
    }
}

impl Drop for Label {
    fn drop(&mut self) {
        Self::leave(self.outer);
    }
}
