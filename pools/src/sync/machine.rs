//! Threads, fences and waiting, as the real machine has them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence};
use std::sync::{LazyLock, OnceLock, atomic::compiler_fence};
use std::time::{Duration, Instant};
use umpool_providers::sys::{self, ExitHook};

/// How many times in a row a thread takes a lock before the lock is first biased to it.
pub(super) const FIRST_PATIENCE: u32 = 32;

/// Stands in for `membarrier` once a sandbox denies it. A store leaves its processor within microseconds, and at the
/// latest with the next timer interrupt, of which this spans two at the slowest rate that Linux offers.
const STORES_DRAIN: Duration = Duration::from_millis(20);

/// A number above 0 that no other running thread has.
///
/// It is the thread pointer, because in a shared library a thread-local variable costs a function call.
#[inline(always)]
pub fn thread() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        let pointer: usize;
        // SAFETY: the ABI keeps the thread pointer at fs:0, and it does not change while a thread runs.
        unsafe { std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags)) };
        pointer
    }
    #[cfg(not(target_arch = "x86_64"))]
    sys::thread_pointer()
}

/// The calling thread's place among `1 << bits`. The golden ratio spreads evenly spaced pointers almost perfectly.
#[inline(always)]
pub(crate) fn thread_hash(bits: u32) -> usize {
    thread().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - bits)
}

/// The number of each thread's seat, by the thread's hash.
static NUMBERS: [AtomicU8; 4096] = [const { AtomicU8::new(0) }; _];

/// A hint that spreads threads evenly: those that run together mostly have distinct, low numbers.
#[inline(always)]
pub(crate) fn thread_number() -> usize {
    NUMBERS[thread_hash(NUMBERS.len().ilog2())].load(Relaxed).into()
}

/// What one thread tells others about the locks it holds. Seats are reused and never freed.
#[repr(align(128))]
pub(crate) struct Seat {
    /// The thread that sits here, or 0. Only that thread writes the next two fields.
    pub thread: AtomicUsize,
    /// The address of the lock that it holds by bias, or 0.
    pub holding: AtomicUsize,
    /// How many locks it holds in the ordinary way.
    pub depth: AtomicU32,
    /// For traces: the kernel's number for the thread, or 0.
    pub kernel_id: AtomicU32,
    /// For traces: the number of its label, and whether it is taking its stack.
    pub label: AtomicU32,
    pub is_sampling: AtomicBool,
    next: AtomicPtr<Seat>,
}

static NOBODY: Seat = Seat {
    thread: AtomicUsize::new(0),
    holding: AtomicUsize::new(0),
    depth: AtomicU32::new(0),
    kernel_id: AtomicU32::new(0),
    label: AtomicU32::new(0),
    is_sampling: AtomicBool::new(false),
    next: AtomicPtr::new(std::ptr::null_mut()),
};
static SEATS: AtomicPtr<Seat> = AtomicPtr::new(std::ptr::null_mut());

/// What the owner of per-thread state must do as threads go.
pub(crate) struct Hooks {
    /// Runs on a thread that is ending, while it can still take locks.
    pub thread_exits: fn(),
    /// Runs in a child, once its locks work.
    pub process_forked: fn(),
}

pub(crate) static HOOKS: OnceLock<Hooks> = OnceLock::new();

struct Process {
    /// Whether `membarrier` worked at the start, so that some thread may rely on it.
    was_asymmetric: bool,
    is_asymmetric: AtomicBool,
    exit_hook: Option<ExitHook>,
}

static PROCESS: LazyLock<Process> = LazyLock::new(|| {
    extern "C" fn thread_exits(seat: *mut std::ffi::c_void) {
        PROCESS.exit_hook.map(|hook| hook.set(seat.expose_provenance()));
        HOOKS.get().inspect(|hooks| (hooks.thread_exits)());
        let seat = claimed_seat();
        PROCESS.exit_hook.map(|hook| hook.set(0));
        seat.inspect(|seat| seat.thread.store(0, Release));
    }
    let was_asymmetric = sys::enable_process_fence();
    Process { was_asymmetric, is_asymmetric: was_asymmetric.into(), exit_hook: ExitHook::new(thread_exits) }
});

/// The seat of no thread.
#[inline(always)]
pub(super) fn nobody() -> &'static Seat {
    &NOBODY
}

pub(super) fn seats() -> impl Iterator<Item = &'static Seat> {
    // SAFETY: the list holds only seats, which are never freed.
    let follow = |link: &AtomicPtr<Seat>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&SEATS), move |seat| follow(&seat.next))
}

/// The calling thread's seat, if it has claimed one.
#[inline]
pub(super) fn claimed_seat() -> Option<&'static Seat> {
    // SAFETY: the word is null or a seat, and seats are never freed.
    unsafe { PROCESS.exit_hook?.get().cast::<Seat>().as_ref() }
}

/// Adds a page of vacant seats.
fn add_seats() -> Option<()> {
    const COUNT: usize = 4096 / size_of::<Seat>();
    // SAFETY: the mapping is never freed, and zeros are valid seats.
    let new = unsafe { sys::map(4096, 1).ok()?.cast::<[Seat; COUNT]>().as_ref() };
    new.windows(2).for_each(|pair| pair[0].next.store(std::ptr::from_ref(&pair[1]).cast_mut(), Relaxed));
    // They go last, so that the first threads keep low numbers.
    let append = |link: &AtomicPtr<Seat>| {
        link.compare_exchange(std::ptr::null_mut(), new.as_ptr().cast_mut(), SeqCst, Relaxed).is_ok()
    };
    while !append(seats().last().map_or(&SEATS, |last| &last.next)) {}
    Some(())
}

/// `None` if the OS has no memory for a seat.
#[cold]
pub(super) fn claim_seat() -> Option<&'static Seat> {
    let hook = PROCESS.exit_hook?;
    // One that has this number was left by a thread that called after its hook had run. Its caches pass on too.
    let own = seats().enumerate().find(|(_, seat)| seat.thread.load(Relaxed) == thread());
    let take = |seat: &Seat| {
        seat.thread.load(Relaxed) == 0 && seat.thread.compare_exchange(0, thread(), SeqCst, Relaxed).is_ok()
    };
    let (number, seat) = own.or_else(|| {
        loop {
            match seats().enumerate().find(|(_, seat)| take(seat)) {
                None => add_seats()?,
                found => break found,
            }
        }
    })?;
    seat.kernel_id.store(0, Relaxed);
    seat.label.store(0, Relaxed);
    seat.is_sampling.store(false, Relaxed);
    NUMBERS[thread_hash(NUMBERS.len().ilog2())].store(number as u8, Relaxed);
    hook.set(std::ptr::from_ref(seat).expose_provenance()).then_some(seat)
}

/// Whether [`heavy_fence`] is cheap, so that threads should use [`light_fence`].
#[inline]
pub(super) fn is_asymmetric() -> bool {
    PROCESS.is_asymmetric.load(Relaxed)
}

#[inline(always)]
pub(super) fn light_fence() {
    compiler_fence(SeqCst);
}

pub(crate) fn heavy_fence() {
    fence(SeqCst);
    // A child must register again.
    if PROCESS.was_asymmetric && !(sys::fence_all_threads() || sys::enable_process_fence()) {
        // From now on, each lock and gate goes over to real fences at its next visit.
        PROCESS.is_asymmetric.store(false, Relaxed);
        let started = Instant::now();
        wait_until(|| started.elapsed() > STORES_DRAIN);
        fence(SeqCst);
    }
}

/// Spins with growing gaps, and says whether that was enough.
fn spin(done: &mut impl FnMut() -> bool) -> bool {
    (0..8).any(|round| {
        done() || {
            (0..4 << round).for_each(|_| std::hint::spin_loop());
            false
        }
    })
}

/// Spins, then yields, then sleeps: the other thread may be inside a slow driver call.
pub(super) fn wait_until(mut done: impl FnMut() -> bool) {
    if !spin(&mut done)
        && !(0..8).any(|_| {
            std::thread::yield_now();
            done()
        })
    {
        while !done() {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

/// Spins, and then sleeps until `wake`. Thousands of waiters that kept looking would starve the one that they wait for.
pub(super) fn wait_on(sleepers: &AtomicU32, mut done: impl FnMut() -> bool) {
    /// Nobody wakes a thread that waits for a fork, or the very first that sleeps on a word. So each looks now and then.
    const NAPS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(100)];
    if spin(&mut done) {
        return;
    }
    // One that was woken marks the word again, for the others that sleep.
    let mut nap = NAPS[0];
    loop {
        sleepers.swap(1, SeqCst);
        if done() {
            return;
        }
        sys::sleep_while(sleepers, 1, nap);
        nap = NAPS[1].min(nap * 8);
    }
}

/// For after the change that a thread in `wait_on` may be waiting for.
#[inline]
pub(super) fn wake(sleepers: &AtomicU32) {
    fence(SeqCst);
    if sleepers.load(Relaxed) != 0 && sleepers.swap(0, Relaxed) != 0 {
        sys::wake_one(sleepers);
    }
}
