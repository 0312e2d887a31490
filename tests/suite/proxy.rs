//! The `proxy` pool's cache, and pools that share a limit.

use crate::support::*;
use umpool::{ErrorKind, Limit, PoolKind, PoolParams};

fn caching(bytes: usize) -> PoolParams {
    PoolParams::new(PoolKind::Proxy).cache(bytes)
}

#[test]
fn a_cached_chunk_serves_about_its_own_size() {
    let pool = on_sim(caching(GIB));
    let first = pool.alloc(63 * MIB + 1, 0).unwrap();
    unsafe { pool.free(first) }.unwrap();
    assert_eq!(kind_of(unsafe { pool.free(first) }), ErrorKind::InvalidPointer);
    for (size, is_reused) in [(64 * MIB, true), (58 * MIB, true), (64 * MIB + 1, false), (50 * MIB, false)] {
        let block = pool.alloc(size, 0).unwrap();
        assert_eq!(block == first, is_reused, "{size}");
        unsafe { pool.free(block) }.unwrap();
    }
    assert_eq!((pool.stats().provider_calls, pool.stats().largest_free_bytes), (3, 66 * MIB));
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
}

#[test]
fn the_oldest_chunks_leave_a_full_cache_and_larger_ones_never_enter() {
    let pool = on_sim(caching(10 * MIB));
    for (size, held) in [(4 * MIB, 4), (2 * MIB, 6), (6 * MIB, 8), (10 * MIB + 1, 8)] {
        unsafe { pool.free(pool.alloc(size, 0).unwrap()) }.unwrap();
        assert_eq!(pool.stats().held_bytes, held * MIB);
    }
}

#[test]
fn rounding_gives_way_to_a_limit() {
    let pool = on_sim(caching(GIB).limit(Limit::Bytes(9 * MIB)));
    unsafe { pool.free(pool.alloc(MIB, 0).unwrap()) }.unwrap();
    pool.alloc(9 * MIB, 0).unwrap();
    assert_eq!(pool.stats().held_bytes, 9 * MIB);
}

#[test]
fn pools_beside_each_other_pass_memory_under_one_limit() {
    let first = on_sim(stream_pool().limit(Limit::Bytes(100 * MIB)));
    let second = caching(GIB).build_beside(first.provider().clone(), &*first).unwrap();
    for (taker, other) in [(&first, &second), (&second, &first), (&first, &second)] {
        let block = taker.alloc(80 * MIB, 0).unwrap();
        assert_eq!(kind_of(other.alloc(30 * MIB, 0)), ErrorKind::OutOfMemory);
        unsafe { taker.free(block) }.unwrap();
        assert_eq!((taker.stats().held_bytes, other.stats().held_bytes), (80 * MIB, 0));
    }
}
