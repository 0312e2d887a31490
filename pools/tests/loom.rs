//! Runs the gate and the biased lock through every interleaving, on a platform where `membarrier` is a fence in each thread.
#![allow(
    dead_code,
    clippy::undocumented_unsafe_blocks,
    reason = "only the protocols are used, and loom checks each access"
)]

#[path = "../src/sync/gate.rs"]
mod gate;
#[path = "../src/sync/lock.rs"]
mod lock;

mod platform {
    pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence};
    use std::sync::atomic::Ordering::SeqCst;

    pub const FIRST_PATIENCE: u32 = 1;

    #[derive(Default)]
    pub struct Seat {
        pub thread: AtomicUsize,
        pub holding: AtomicUsize,
        pub depth: AtomicU32,
    }

    loom::lazy_static! {
        static ref SEATS: [Seat; 3] = [0, 1, 2].map(|thread| Seat { thread: AtomicUsize::new(thread), ..Seat::default() });
    }
    loom::thread_local!(pub static THREAD: std::cell::Cell<usize> = std::cell::Cell::new(1));
    std::thread_local!(pub static ASYMMETRIC: std::cell::Cell<bool> = const { std::cell::Cell::new(true) });

    pub fn thread() -> usize {
        THREAD.with(std::cell::Cell::get)
    }
    pub fn nobody() -> &'static Seat {
        &SEATS[0]
    }
    pub fn seat() -> Option<&'static Seat> {
        Some(&SEATS[thread()])
    }
    pub fn is_asymmetric() -> bool {
        ASYMMETRIC.get()
    }
    pub fn fork_is_under_way() -> bool {
        false
    }
    pub fn light_fence() {
        is_asymmetric().then(heavy_fence);
    }
    pub fn heavy_fence() {
        fence(SeqCst);
    }
    pub fn wake(_sleepers: &AtomicU32) {}
    pub fn wait_on(_sleepers: &AtomicU32, done: impl FnMut() -> bool) {
        wait_until(done);
    }
    pub fn wait_until(mut done: impl FnMut() -> bool) {
        while !done() {
            loom::thread::yield_now();
        }
    }
}

use loom::cell::UnsafeCell;
use std::sync::Arc;

fn bump(count: &UnsafeCell<u32>) {
    count.with_mut(|count| unsafe { *count += 1 });
}

fn with_and_without_membarrier(test: fn()) {
    for asymmetric in [true, false] {
        platform::ASYMMETRIC.set(asymmetric);
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(test);
    }
}

#[test]
#[allow(clippy::arc_with_non_send_sync, reason = "loom's threads take turns on one real thread")]
fn a_visitor_and_the_owner_are_never_inside_together() {
    with_and_without_membarrier(|| {
        let shared = Arc::new((gate::Gate::new(), UnsafeCell::new(0)));
        let other = shared.clone();
        let owner = loom::thread::spawn(move || {
            let quick = other.0.enter_quickly().map(|_inside| bump(&other.1));
            quick.iter().count() + other.0.enter().map(|_inside| bump(&other.1)).iter().count()
        });
        shared.0.close().then(platform::heavy_fence);
        shared.0.wait_for_owner();
        bump(&shared.1);
        shared.0.open();
        let entries = owner.join().unwrap() as u32;
        assert_eq!(shared.1.with(|count| unsafe { *count }), entries + 1);
    });
}

#[test]
fn a_biased_lock_excludes_while_its_bias_is_taken_away() {
    with_and_without_membarrier(|| {
        let lock = Arc::new(lock::Lock::new(UnsafeCell::new(0)));
        bump(&lock.lock());
        let shared = lock.clone();
        let other = loom::thread::spawn(move || {
            platform::THREAD.with(|thread| thread.set(2));
            bump(&shared.lock());
        });
        (0..2).for_each(|_| bump(&lock.lock()));
        other.join().unwrap();
        assert_eq!(lock.lock().with(|count| unsafe { *count }), 4);
    });
}

#[test]
fn no_way_of_holding_a_lock_lets_its_thread_in_again() {
    with_and_without_membarrier(|| {
        let (lock, other) = (lock::Lock::new(()), lock::Lock::new(()));
        // The first round earns the bias, and the second uses it.
        for _ in 0..2 {
            let (_guard, _other) = (lock.lock(), other.lock());
            assert!(lock.lock_unless_mine().is_none() && other.lock_unless_mine().is_none());
        }
        // A seat holds one lock by bias, so the second is taken in the ordinary way although it has the bias.
        let (first, _second) = (other.lock(), lock.lock());
        drop(first);
        assert!(lock.lock_if_biased().is_none() && lock.is_mine() && !other.is_mine());
    });
}
