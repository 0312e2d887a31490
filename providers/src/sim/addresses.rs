//! Addresses for chunks. Returned ones are used again, since a system call for each would dominate a long replay.

use crate::{Result, sys};
use std::{collections::BTreeMap, ptr::NonNull};

/// Freed ranges, by their size.
#[derive(Default)]
pub(super) struct Addresses {
    spare: BTreeMap<usize, Vec<usize>>,
    all: Vec<(usize, usize)>,
}

fn class(size: usize) -> usize {
    size.max(4096).next_power_of_two()
}

impl Addresses {
    pub(super) fn take(&mut self, size: usize) -> Result<NonNull<u8>> {
        let class = class(size);
        if let Some(start) = self.spare.get_mut(&class).and_then(Vec::pop).and_then(|at| NonNull::new(at as *mut u8)) {
            return Ok(start);
        }
        // As in CUDA's driver, a large chunk starts on a device page.
        let start = sys::reserve(class, if class >= 1 << 20 { sys::HUGE_PAGE } else { 1 })?;
        self.all.push((start.addr().get(), class));
        Ok(start)
    }

    pub(super) fn give(&mut self, start: usize, size: usize) {
        self.spare.entry(class(size)).or_default().push(start);
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        for &(at, size) in &self.all {
            // SAFETY: the device is gone, and these addresses with it.
            let _ = NonNull::new(at as *mut u8).map(|at| unsafe { sys::unmap(at, size) });
        }
    }
}
