//! Blocks that change their size without a copy.

use crate::support::*;
use umpool::{Buffer, ErrorKind, Limit};

#[test]
fn fifty_gib_grow_to_seventy_on_eighty() {
    for (has_neighbour, stream) in [(false, None), (true, None), (true, Some(sim_stream(1)))] {
        let pool = on_sim(stream_pool());
        let alloc = |size| {
            stream.map_or_else(|| pool.alloc(size, 0), |stream| unsafe { pool.alloc_async(size, 0, stream) }).unwrap()
        };
        let (_below, mut block, _above) =
            (alloc(3 * MIB), alloc(50 * GIB + 5 * MIB), has_neighbour.then(|| alloc(8 * GIB)));
        unsafe { pool.free(pool.alloc(GIB, 0).unwrap()) }.unwrap();
        let (old, pages) = (block, sim(&pool).physical(block, 49 * GIB));
        let work = stream.map(|stream| sim(&pool).launch(stream, block, 50 * GIB));
        let copies = sim(&pool).copies_during(|| unsafe {
            block = stream
                .map_or_else(
                    || pool.realloc(block, 70 * GIB, 0),
                    |stream| pool.realloc_async(block, 70 * GIB, 0, stream),
                )
                .unwrap();
        });
        assert!(copies.iter().map(|copy| copy[2]).sum::<usize>() <= 128 * MIB && (has_neighbour || block == old));
        assert!(sim(&pool).physical(block, 49 * GIB) == pages && sim(&pool).physical(block, 70 * GIB).is_some());
        assert!(work.is_none_or(|work| !sim(&pool).is_ordered(work, None)), "the host has waited");
        assert_eq!((pool.usable_size(block).unwrap(), pool.usable_size(old).is_ok()), (70 * GIB, block == old));
        assert_eq!(sim(&pool).violations(), [""; 0]);
    }
}

#[test]
fn the_old_range_stays_mapped_until_its_work_is_done() {
    let (pool, stream) = (on_sim(stream_pool()), sim_stream(1));
    let (mut block, mut olds) = (unsafe { pool.alloc_async(100 * MIB + 512, 0, stream) }.unwrap(), vec![]);
    unsafe { pool.alloc_async(2 * MIB, 0, stream) }.unwrap();
    for size in [200 * MIB + 512, 400 * MIB, 800 * MIB] {
        sim(&pool).launch(stream, block, size / 2);
        olds.push(block);
        block = unsafe { pool.realloc_async(block, size, 0, stream) }.unwrap();
    }
    assert!(olds.iter().all(|&old| old != block && sim(&pool).physical(old, 100 * MIB).is_some()));
    sim(&pool).finish_all();
    let (views, last) = (figure(&pool, "views"), block);
    pool.trim(0).unwrap();
    unsafe { pool.realloc(block, 2 * GIB, 0) }.unwrap();
    assert!(figure(&pool, "views") <= views && sim(&pool).physical(last, 1).is_none());
    assert_eq!(sim(&pool).violations(), [""; 0]);
}

#[test]
fn neighbours_on_its_edge_pages_keep_their_bytes() {
    let (pool, mut rng) = (on_os(stream_pool()), fastrand::Rng::with_seed(1));
    let mut blocks = [0; 6].map(|_| (pool.alloc(0, 0).unwrap(), 0));
    for _ in 0..60 {
        let (index, size) = (rng.usize(..blocks.len()), rng.usize(MIB..60 * MIB));
        let (block, old) = blocks[index];
        let block = unsafe { pool.realloc(block, size, 0) }.unwrap();
        assert_filled(&pool, block, old.min(size), index as u8 + 1);
        unsafe { block.write_bytes(index as u8 + 1, size) };
        blocks[index] = (block, size);
    }
    blocks.iter().zip(1..).for_each(|(&(block, size), byte)| assert_filled(&pool, block, size, byte));
    assert!(figure(&pool, "views_made") > 5 && pool.stats().peak_held_bytes < 2 * figure(&pool, "peak_live_bytes"));
}

#[test]
fn a_block_that_keeps_growing_again_uses_the_free_pages() {
    let pool = on_sim(stream_pool());
    for round in 0..50 {
        let [mut block, neighbour] = [40 + round, 3].map(|size| pool.alloc(size * MIB, 0).unwrap());
        (1..=10).for_each(|step| block = unsafe { pool.realloc(block, step * 100 * MIB, 0) }.unwrap());
        unsafe { pool.free(block).and(pool.free(neighbour)) }.unwrap();
    }
    assert!(pool.stats().peak_held_bytes < 1300 * MIB, "{:?}", pool.stats());
}

#[test]
fn a_stitched_block_shrinks_in_a_full_pool() {
    let pool = on_sim(stream_pool().limit(Limit::Bytes(GIB)));
    let [block, _neighbour] = [500, 24].map(|size| pool.alloc(size * MIB, 0).unwrap());
    let block = unsafe { pool.realloc(block, 990 * MIB, 0) }.unwrap();
    assert_eq!(unsafe { pool.realloc(block, 300 * MIB, 0) }.unwrap(), block);
    pool.alloc(690 * MIB, 0).unwrap();
}

#[test]
fn any_one_call_of_a_growth_may_fail() {
    for (skip, stream) in (0..60).flat_map(|skip| [(skip, None), (skip, Some(sim_stream(1)))]) {
        let pool = on_sim(stream_pool());
        let [block, neighbour] =
            [100 * MIB + 512, 2 * MIB].map(|size| unsafe { pool.alloc_async(size, 0, sim_stream(1)) }.unwrap());
        let grow = || unsafe {
            stream.map_or_else(
                || pool.realloc(block, 200 * MIB, 0),
                |stream| pool.realloc_async(block, 200 * MIB, 0, stream),
            )
        };
        sim(&pool).fail_call(skip, ErrorKind::Native);
        let grown =
            grow().inspect_err(|_| assert!(sim(&pool).physical(block, 100 * MIB).is_some())).or_else(|_| grow());
        sim(&pool).fail_call(u64::MAX, ErrorKind::Native);
        unsafe { pool.free_async(grown.unwrap(), sim_stream(1)).and(pool.free(neighbour)) }
            .and_then(|()| pool.trim(0))
            .unwrap();
        assert_eq!((pool.stats().held_bytes, sim(&pool).violations()), (0, vec![]), "call {skip}");
    }
}

#[test]
fn an_append_to_a_reserved_block_costs_only_its_pages() {
    let (pool, stream) = (on_sim(stream_pool()), sim_stream(1));
    let block = pool.alloc_reserved(2 * MIB, 1 << 40).unwrap();
    let before = sim(&pool).usage();
    for size in (2 * MIB..=200 * MIB).step_by(64 * KIB) {
        unsafe { pool.resize_reserved(block, size) }.unwrap();
        sim(&pool).launch(stream, block, size);
    }
    let after = sim(&pool).usage();
    assert_eq!(
        (after.page_maps - before.page_maps, after.calls - before.calls, after.used_bytes),
        (99, 2 * 99, 200 * MIB)
    );
    assert_eq!(
        (pool.stats().live_bytes, pool.block_at(block.addr().get() + 199 * MIB).unwrap().size),
        (200 * MIB, 200 * MIB)
    );
    unsafe {
        assert_eq!(kind_of(pool.resize_reserved(block, (1 << 40) + 1)), ErrorKind::InvalidArgument);
        assert_eq!(kind_of(pool.resize_reserved(block, 100 * GIB)), ErrorKind::OutOfMemory);
        assert_eq!(kind_of(pool.resize_reserved(pool.alloc(0, 0).unwrap(), 1)), ErrorKind::InvalidArgument);
        assert_eq!(pool.realloc_async(block, 5 * MIB, 0, stream).unwrap(), block);
        assert_eq!(pool.stats().held_bytes, (6 + 2) * MIB);
        sim(&pool).launch(stream, block, 5 * MIB);
        pool.free_async(block, stream).unwrap();
        assert_eq!(kind_of(pool.free(block)), ErrorKind::InvalidPointer);
    }
    assert_eq!((pool.trim(0).map(|()| pool.stats().held_bytes).unwrap(), sim(&pool).violations()), (2 * MIB, vec![]));
}

#[test]
fn buffers_keep_their_values_and_gain_zeros() {
    for pool in every_kind().map(on_os) {
        let reserved = Buffer::<u32>::reserved(&pool, GIB).inspect_err(|_| assert_ne!(pool.kind(), "stream"));
        for (mut buffer, is_reserved) in [(Buffer::zeroed_aligned(&pool, 0, 4096).unwrap(), false)]
            .into_iter()
            .chain(reserved.map(|buffer| (buffer, true)))
        {
            let (start, mut expected) = (buffer.as_ptr(), vec![]);
            for (len, value) in [3, 5 * MIB, 12 * MIB + 1, 100, 0, 6 * MIB].into_iter().zip(1..) {
                buffer.resize(len).unwrap();
                expected.resize(len, 0);
                assert!(*buffer.map().unwrap() == *expected && buffer.as_ptr().addr().get().is_multiple_of(4096));
                buffer.map().unwrap().fill(value);
                expected.fill(value);
                assert!(!is_reserved || buffer.as_ptr() == start);
            }
            assert!(buffer.resize(usize::MAX / 2).is_err() && buffer.to_vec().unwrap() == expected);
        }
    }
}
