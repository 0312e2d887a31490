//! Chooses the allocations whose stacks a trace keeps, and takes those stacks.
//!
//! A block is sampled with the chance `size / interval`, and then stands for `max(size, interval)` bytes, so sums are
//! right on average. The interval follows the time that sampling has lately taken: a job that waits for its device has
//! every stack kept, and one that does little but allocate has few.

use super::texts::{self, Draft};
use crate::sync::platform::Seat;
use std::io::{Cursor, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use umpool_providers::stack;

/// Sampling may take one part in this many of the time on the clock.
const SHARE: u32 = 64;
/// It may run this far ahead of its share with every block sampled,
const FREE_NS: u64 = 1_000_000;
/// and the interval then doubles with each further step of this, from 64 KiB.
const DOUBLING_NS: u64 = 300_000;
const FIRST_SHIFT: u64 = 16;
const LARGEST_SHIFT: u64 = 40;
/// What a sample takes beyond this is put down to the scheduler.
const SLOWEST: Duration = Duration::from_micros(500);
const MOST_FRAMES: usize = 64;

/// The calling thread's stack in another language, innermost first: each frame's file, line and function, each ended by
/// a null byte. Without one, the native stack is kept.
#[doc(hidden)]
pub static FOREIGN_STACK: OnceLock<fn() -> Option<Vec<u8>>> = OnceLock::new();

#[derive(Default)]
pub(super) struct Sampler {
    /// How far it is ahead of its share.
    debt_ns: AtomicU64,
}

fn native_frame(code: usize, draft: &mut Draft) {
    let (mut path, mut digits) = ([0; 512], Cursor::new([0; 20]));
    let Some((path, address)) = stack::locate(code, &mut path) else { return };
    let _ = write!(digits, "{address:#x}");
    [path, &digits.get_ref()[..digits.position() as usize], b""].into_iter().for_each(|field| draft.field(field));
}

#[inline(never)]
fn take_stack() -> u32 {
    if let Some(text) = FOREIGN_STACK.get().and_then(|take| take()) {
        return texts::number(&text, |draft| text.split(|&byte| byte == 0).for_each(|field| draft.field(field)));
    }
    let mut room = [0; MOST_FRAMES];
    let calls = stack::calls(&mut room);
    texts::number(calls, |draft| calls.iter().for_each(|&code| native_frame(code, draft)))
}

impl Sampler {
    /// The number of the block's stack, or 0, and the interval's logarithm. `seed` differs from call to call.
    #[inline]
    pub(super) fn sample(&self, seat: &Seat, size: usize, seed: u64) -> (u32, u8) {
        let excess = self.debt_ns.load(Relaxed).checked_sub(FREE_NS);
        let shift = excess.map_or(0, |excess| (FIRST_SHIFT + excess / DOUBLING_NS).min(LARGEST_SHIFT));
        let random = (seed ^ seed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let random = (random ^ random >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        // Taking a stack may allocate.
        if random >> 1 >> (63 - shift) >= size as u64 || seat.is_sampling.swap(true, Relaxed) {
            return (0, 0);
        }
        let (began, stack) = (Instant::now(), take_stack());
        self.debt_ns.fetch_add(began.elapsed().min(SLOWEST).as_nanos() as u64, Relaxed);
        seat.is_sampling.store(false, Relaxed);
        (stack, shift as u8)
    }

    /// Earns the share of some time that has passed.
    pub(super) fn rest(&self, time: Duration) {
        let (most, earned) = (FREE_NS + (LARGEST_SHIFT - FIRST_SHIFT) * DOUBLING_NS, (time / SHARE).as_nanos() as u64);
        let _ = self.debt_ns.fetch_update(Relaxed, Relaxed, |debt| Some(debt.min(most).saturating_sub(earned)));
    }
}

#[test]
fn the_weights_of_the_samples_add_up_to_the_bytes() {
    let (sampler, seat) = (Sampler::default(), crate::sync::platform::seat().unwrap());
    let (mut estimate, mut samples) = (0, 0);
    for call in 0..400_000 {
        sampler.debt_ns.store(FREE_NS, Relaxed);
        if let (1.., shift) = sampler.sample(seat, 1000, call * 48) {
            (estimate, samples) = (estimate + (1 << shift), samples + 1);
        }
    }
    assert!((380_000_000..420_000_000).contains(&estimate) && samples < 7000, "{estimate} from {samples}");
    sampler.rest(Duration::from_secs(1));
    assert!(matches!(sampler.sample(seat, 1, 0), (1.., 0)));
}
