//! A clock that is cheap to read, and is scaled to real time later.

use std::time::Instant;

pub(super) struct Clock {
    started: Instant,
    first_tick: u64,
}

impl Clock {
    pub(super) fn start() -> Self {
        let clock = Self { started: Instant::now(), first_tick: 0 };
        Self { first_tick: clock.ticks(), ..clock }
    }

    /// The processor's own counter where there is one: the OS's clock costs more than an allocation.
    #[inline(always)]
    pub(super) fn ticks(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        return unsafe { std::arch::x86_64::_rdtsc() };
        #[cfg(not(target_arch = "x86_64"))]
        return self.started.elapsed().as_nanos() as u64;
    }

    /// Turns earlier ticks into microseconds since the start.
    pub(super) fn scale(&self) -> impl Fn(u64) -> u64 {
        let (now_us, ticks) =
            (self.started.elapsed().as_secs_f64() * 1e6, self.ticks().saturating_sub(self.first_tick));
        let tick_us = now_us / ticks.max(1) as f64;
        move |tick| (tick.saturating_sub(self.first_tick).min(ticks) as f64 * tick_us) as u64
    }
}
