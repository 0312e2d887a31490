//! A lock that becomes biased to a thread that keeps taking it. It allocates nothing, and is never held across a fork.

use super::platform::{self, AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, FIRST_PATIENCE, Seat};
use super::platform::{fence, light_fence, nobody, wait_until};
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

const MAX_PATIENCE: u32 = 1 << 16;

/// Who took the lock last and how often. Each lost bias doubles `patience`, so shared locks stay unbiased.
struct Streak {
    thread: usize,
    length: u32,
    patience: u32,
    /// How often it found the lock taken before it got it.
    tries: u32,
}

#[repr(C, align(64))]
pub(crate) struct Lock<T> {
    /// The seat that may enter without becoming the holder. Only the holder writes it, and sets it only as it leaves.
    bias: AtomicPtr<Seat>,
    /// The thread that holds the lock in the ordinary way, or 0.
    holder: AtomicUsize,
    /// Whether a thread has ever had to wait.
    contended: AtomicBool,
    /// 1 if a waiter may be asleep.
    sleepers: AtomicU32,
    /// The holder's.
    streak: UnsafeCell<Streak>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time reaches the cells.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// The seat, if the lock is held by bias.
    biased: Option<&'static Seat>,
    _stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            bias: AtomicPtr::new(ptr::from_ref(nobody()).cast_mut()),
            holder: AtomicUsize::new(0),
            contended: AtomicBool::new(false),
            sleepers: AtomicU32::new(0),
            streak: UnsafeCell::new(Streak { thread: 0, length: 0, patience: FIRST_PATIENCE, tries: 0 }),
            value: UnsafeCell::new(value),
        }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.contended.load(Relaxed)
    }

    #[inline(always)]
    fn favourite(&self) -> &'static Seat {
        // SAFETY: `bias` always points to a seat, and seats are never freed.
        unsafe { &*self.bias.load(Acquire) }
    }

    /// Takes the lock if that needs no atomic instruction. It calls nothing, so its caller need save no registers.
    #[inline(always)]
    pub(crate) fn lock_if_biased(&self) -> Option<Guard<'_, T>> {
        let seat = self.favourite();
        if seat.thread.load(Relaxed) == platform::thread() && seat.holding.load(Relaxed) == 0 {
            seat.holding.store(ptr::from_ref(self).addr(), Release);
            light_fence();
            if ptr::eq(self.favourite(), seat) && !platform::fork_is_under_way() {
                return Some(Guard { lock: self, biased: Some(seat), _stays_on_its_thread: PhantomData });
            }
            seat.holding.store(0, Release);
        }
        None
    }

    /// A hint that `lock` would wait.
    pub(crate) fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != 0
    }

    /// Whether the calling thread holds the lock.
    pub(crate) fn is_mine(&self) -> bool {
        self.holder.load(Relaxed) == platform::thread()
            || platform::seat().is_some_and(|seat| seat.holding.load(Relaxed) == ptr::from_ref(self).addr())
    }

    /// Takes the lock, unless the calling thread holds it already.
    #[inline(always)]
    pub(crate) fn lock_unless_mine(&self) -> Option<Guard<'_, T>> {
        self.lock_if_biased()
            .or_else(|| self.acquire().then(|| Guard { lock: self, biased: None, _stays_on_its_thread: PhantomData }))
    }

    /// Takes a lock that the calling thread does not hold.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.lock_unless_mine().expect("the shell refuses calls from within a pool")
    }

    /// Takes the lock for a thread that comes rarely, so that the usual one soon has its bias back.
    pub(crate) fn visit(&self) -> Guard<'_, T> {
        let guard = self.lock();
        if guard.biased.is_none() {
            // SAFETY: we are the holder.
            let streak = unsafe { &mut *self.streak.get() };
            streak.patience = (streak.patience / 2).max(FIRST_PATIENCE);
        }
        guard
    }

    /// Gives `false` if the lock is the caller's already.
    #[cold]
    fn acquire(&self) -> bool {
        if self.is_mine() {
            return false;
        }
        let (mine, mut tries) = (platform::seat(), 0u32);
        if !self.try_acquire(mine) {
            self.contended.store(true, Relaxed);
            platform::wait_on(&self.sleepers, || {
                tries = tries.saturating_add(1);
                self.holder.load(Relaxed) == 0 && self.try_acquire(mine)
            });
        }
        // SAFETY: we are the holder.
        let streak = unsafe { &mut *self.streak.get() };
        let (favourite, thread) = (self.favourite(), platform::thread());
        // The caller's own bias goes too, or it could enter a second time by that.
        self.bias.store(ptr::from_ref(nobody()).cast_mut(), Release);
        if !ptr::eq(favourite, nobody()) && favourite.thread.load(Relaxed) != thread {
            platform::heavy_fence();
            wait_until(|| favourite.holding.load(Acquire) != ptr::from_ref(self).addr());
            streak.patience = (streak.patience * 2).min(MAX_PATIENCE);
        }
        streak.length = if streak.thread == thread { streak.length.saturating_add(1) } else { 1 };
        (streak.thread, streak.tries) = (thread, tries);
        true
    }

    /// The count in the seat goes up first, so that a forking thread either waits for us or is seen.
    fn try_acquire(&self, mine: Option<&Seat>) -> bool {
        let take = || self.holder.compare_exchange(0, platform::thread(), Acquire, Relaxed).is_ok();
        let Some(seat) = mine else { return take() };
        let depth = seat.depth.load(Relaxed);
        seat.depth.store(depth + 1, Relaxed);
        if platform::is_asymmetric() {
            light_fence()
        } else {
            fence(SeqCst)
        }
        let is_nested = depth > 0 || seat.holding.load(Relaxed) != 0;
        let taken = (is_nested || !platform::fork_is_under_way()) && take();
        if !taken {
            seat.depth.store(depth, Release);
        }
        taken
    }

    #[cold]
    fn release(&self) {
        // SAFETY: we are the holder.
        let (mine, streak) = (platform::seat(), unsafe { &*self.streak.get() });
        if let Some(mine) = mine.filter(|_| streak.length >= streak.patience && platform::is_asymmetric()) {
            self.bias.store(ptr::from_ref(mine).cast_mut(), Release);
        }
        self.holder.store(0, Release);
        self.is_contended().then(|| platform::wake(&self.sleepers));
        if let Some(seat) = mine {
            seat.depth.store(seat.depth.load(Relaxed).saturating_sub(1), Release);
        }
    }
}

impl<T> Guard<'_, T> {
    /// How often the thread found the lock taken, at ever longer gaps, before it got this guard.
    pub(crate) fn tries(&self) -> u32 {
        // SAFETY: a guard that is not biased is the holder.
        if self.biased.is_none() { unsafe { (*self.lock.streak.get()).tries } } else { 0 }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.biased {
            Some(seat) => seat.holding.store(0, Release),
            None => self.lock.release(),
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}
