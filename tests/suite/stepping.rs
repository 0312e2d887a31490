//! Stops a thread between two instructions of a call, as a scheduler may, and trims the pool meanwhile.
#![cfg(target_arch = "x86_64")]

use crate::support::*;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use umpool::Pool;

/// With this flag, the processor raises `SIGTRAP` after each instruction.
const TRAP: i64 = 0x100;
/// Stops are this many instructions apart, and each round starts them one later.
const PERIOD: usize = 128;
/// Then the calls go on by themselves, since trims without end could keep a pool from growing.
const MOST_STEPS: usize = 1500;
static STEPS: AtomicUsize = AtomicUsize::new(0);
static WANTS_TRIM: AtomicBool = AtomicBool::new(false);
static POOL: Mutex<Option<Arc<dyn Pool>>> = Mutex::new(None);

extern "C" fn on_step(_: libc::c_int, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    let steps = STEPS.fetch_add(1, SeqCst);
    if steps >= MOST_STEPS {
        context.uc_mcontext.gregs[libc::REG_EFL as usize] &= !TRAP;
    } else if steps.is_multiple_of(PERIOD) {
        WANTS_TRIM.store(true, SeqCst);
        // The trim may be waiting for this thread.
        let began = Instant::now();
        while WANTS_TRIM.load(SeqCst) && began.elapsed() < Duration::from_micros(500) {
            std::thread::yield_now();
        }
    }
}

fn trim_when_asked() {
    loop {
        if WANTS_TRIM.load(SeqCst) {
            POOL.lock().unwrap().iter().for_each(|pool| pool.trim(0).unwrap());
            WANTS_TRIM.store(false, SeqCst);
        }
        std::thread::yield_now();
    }
}

fn with_stops<T>(round: usize, work: impl FnOnce() -> T) -> T {
    STEPS.store(round, SeqCst);
    unsafe { std::arch::asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP) };
    let result = work();
    unsafe { std::arch::asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP) };
    assert!(STEPS.load(SeqCst) > round);
    assert!(eventually(|| !WANTS_TRIM.load(SeqCst)));
    result
}

#[test]
fn a_trim_may_come_in_the_middle_of_a_call() {
    if !is_alone("stepping::a_trim_may_come_in_the_middle_of_a_call") {
        return;
    }
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) = (on_step as *const () as usize, libc::SA_SIGINFO);
    assert_eq!(unsafe { libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut()) }, 0);
    std::thread::spawn(trim_when_asked);
    for pool in every_kind().map(on_os) {
        *POOL.lock().unwrap() = Some(pool.clone());
        // It keeps a slab that has more free blocks than a cache can take.
        let kept = pool.alloc(16, 0).unwrap();
        for round in 0..PERIOD {
            pool.trim(0).unwrap();
            let blocks = [with_stops(round, || pool.alloc(16, 0)), pool.alloc(16, 0)].map(Result::unwrap);
            blocks.iter().zip([1, 2]).for_each(|(block, byte)| unsafe { block.write(byte) });
            with_stops(round, || unsafe { pool.free(blocks[0]) }).unwrap();
            assert!(blocks[0] != blocks[1] && !blocks.contains(&kept) && unsafe { blocks[1].read() } == 2);
            unsafe { pool.free(blocks[1]) }.unwrap();
            assert_eq!(pool.stats().live_blocks, 1, "{pool:?}, in round {round}");
        }
        unsafe { pool.free(kept) }.unwrap();
        assert_eq!(pool.trim(0).map(|()| pool.stats().held_bytes).unwrap(), 0);
    }
}
