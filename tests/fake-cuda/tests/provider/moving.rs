//! Sleep and overflow, with peers and with a capture that nobody announced.

use crate::fake::*;
use umpool_providers::faults::with_fault;

#[test]
fn peers_reach_the_pages_after_a_sleep_that_has_waited_for_them() {
    on_fake(2, 2, || {
        let (far, pool) = (stream(primary(1), false), open(stream_pool(), 0));
        let block = pool.alloc(20 * MIB, 0).unwrap();
        assert!(launch(far, block, 20 * MIB));
        unsafe { pool.sleep(true) }.and_then(|()| pool.wake()).unwrap();
        assert!(!is_pending(block, 20 * MIB) && launch(far, block, 20 * MIB));
        assert!(pool.stats().get("saved_bytes") >= Some(20 << 20));
        assert_eq!(pool.trim(0).map(|()| pool.stats().get("saved_bytes")).unwrap(), Some(0));
        let blocking = stream(primary(0), true);
        assert!(capture(blocking, || assert!(unsafe { pool.sleep(true) }.is_err())).is_some());
        unsafe { pool.sleep(false) }.unwrap();
    });
}

#[test]
fn the_saved_copy_is_pinned_from_the_first_wake_to_a_trim() {
    on_fake(1, 1, || {
        let (pool, pinned) = (open(stream_pool(), 0), || -> usize { get!(|out| fakePinnedBytes(out)) });
        pool.alloc(200 * MIB, 0).unwrap();
        unsafe { pool.sleep(true) }.unwrap();
        let slots = pinned();
        assert!(slots <= 48 * MIB);
        // These copies pass the end of what is pinned, and then outgrow the mapping.
        for (more, expected) in [(10, 200), (50, 200), (2, 260)] {
            pool.wake().unwrap();
            assert_eq!(pinned(), slots + expected * MIB);
            pool.alloc(more * MIB, 0).unwrap();
            unsafe { pool.sleep(true) }.unwrap();
        }
        pool.wake().and_then(|()| pool.trim(0)).unwrap();
        assert_eq!(pinned(), slots);
    });
}

#[test]
fn overflow_warns_once_and_leaves_the_driver_room() {
    on_fake(1, 1, || {
        let (near, pool) = (stream(primary(0), false), open(stream_pool().overflow(8 << 30), 0));
        let blocks = [0; 20].map(|_| pool.alloc(1 << 30, 0).unwrap());
        assert!(blocks.iter().all(|&block| launch(near, block, 1 << 30)));
        assert!(pool.provider().pages().unwrap().available() >= Some(256 * MIB));
        assert!(matches!(&logged()[..], [warning] if warning.contains("1.00 GiB overflow to host pages")));
        unsafe { pool.sleep(false) }.unwrap();
    });
}

#[test]
fn any_one_driver_call_of_a_sleep_may_fail() {
    on_fake(1, 1, || {
        let near = stream(primary(0), false);
        for fail in 0.. {
            let pool = open(stream_pool(), 0);
            let block = pool.alloc(3 * MIB, 0).unwrap();
            let calls = with_fault(fail, 1, || {
                unsafe {
                    pool.sleep(true)
                        .inspect_err(|_| assert!(launch(near, block, 3 * MIB)))
                        .or_else(|_| pool.sleep(true))
                }
                .unwrap();
                pool.wake().or_else(|_| pool.wake()).unwrap();
            });
            assert!(launch(near, block, 3 * MIB));
            unsafe { pool.free_async(block, near) }.unwrap();
            assert_empties(&pool);
            if calls.len() <= fail {
                break;
            }
        }
    });
}
