//! The parameters of the `disjoint` pool.

use crate::support::*;
use std::sync::Arc;
use umpool::{Pool, PoolKind, PoolParams, SharedLimit};

fn disjoint() -> PoolParams {
    PoolParams::new(PoolKind::Disjoint)
}

/// The bytes held after `count` blocks have been live together and freed.
fn kept_after(pool: &Arc<dyn Pool>, count: usize, size: usize) -> usize {
    let blocks: Vec<_> = (0..count).map(|_| pool.alloc(size, 0).unwrap()).collect();
    blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
    pool.stats().held_bytes
}

#[test]
fn buckets_are_powers_of_two_and_midpoints() {
    let pool = on_os(disjoint().min_bucket_size(32));
    for (size, bucket) in [(1, 32), (33, 48), (49, 64), (65, 96), (97, 128), (3000, 3072), (MIB + 1, 3 * MIB / 2)] {
        assert_eq!(pool.usable_size(pool.alloc(size, 0).unwrap()).unwrap(), bucket);
    }
}

#[test]
fn each_parameter_decides_what_is_kept() {
    for (params, count, size, kept) in [
        (disjoint(), 10, MIB, 4 * MIB),
        (disjoint(), 10_000, 256, 64 * KIB),
        (disjoint(), 10, 2 * MIB + 1, 0),
        (disjoint().capacity(0), 10, 256, 0),
        (disjoint().capacity(1), 10, MIB, MIB),
        (disjoint().capacity(u32::MAX), 10, MIB, 10 * MIB),
        (disjoint().max_poolable_size(0), 10, 256, 0),
        (disjoint().max_poolable_size(1 << 47), 1, 3 * GIB, 3 * GIB),
        (disjoint().slab_min_size(1), 100, 256, 4 * KIB),
        (disjoint().slab_min_size(8 * MIB), 10, MIB, 8 * MIB),
        (disjoint().min_bucket_size(MIB), 2, 1, 2 * MIB),
    ] {
        assert_eq!(kept_after(&on_sim(params.clone()), count, size), kept, "{params:?}");
    }
}

#[test]
fn a_large_class_is_as_large_as_asked() {
    for params in every_kind().chain([disjoint().max_poolable_size(8 * GIB)]) {
        let pool = on_sim(params);
        let block = pool.alloc(3 * GIB, 0).unwrap();
        assert!(pool.usable_size(block).unwrap() >= 3 * GIB && sim(&pool).physical(block, 3 * GIB).is_some());
    }
}

#[test]
fn a_shared_limit_caps_what_two_pools_keep_and_a_dropped_pool_returns_its_share() {
    let limit = SharedLimit::new(3 * MIB);
    let [first, second] = [(); 2].map(|()| on_sim(disjoint().shared_limit(limit.clone())));
    assert_eq!((kept_after(&first, 2, MIB), kept_after(&second, 4, MIB)), (2 * MIB, MIB));
    drop(first);
    assert_eq!((limit.kept_bytes(), kept_after(&second, 4, MIB)), (MIB, 3 * MIB));
}

#[test]
fn each_used_bucket_has_statistics() {
    let pool = on_sim(disjoint());
    kept_after(&pool, 6, MIB);
    pool.alloc(MIB, 0).unwrap();
    let [bucket] = pool.stats().buckets[..] else { panic!("one bucket was used") };
    assert_eq!((bucket.block_bytes, bucket.allocations, bucket.frees, bucket.misses), (MIB, 7, 6, 6));
    assert_eq!((bucket.slabs_in_use, bucket.slabs_kept), (1, 3));
}
