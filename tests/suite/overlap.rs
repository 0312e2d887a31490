//! Streams that take turns at batches of work, on `sim`.

use crate::support::*;
use std::sync::Arc;
use umpool::sim::Work;
use umpool::{Limit, Pool, PoolParams, Stream};

const BATCHES: usize = 200;

fn with_streams(params: PoolParams) -> (Arc<dyn Pool>, [Stream; 4]) {
    let (pool, streams) = (on_sim(params), [1, 2, 3, 4].map(sim_stream));
    streams.iter().for_each(|&stream| unsafe { pool.attach(stream, None) }.unwrap());
    (pool, streams)
}

/// Uses up to eight times `scale` bytes and several slabs, and leaves its work pending.
fn batch(pool: &Arc<dyn Pool>, stream: Stream, scale: usize) -> Work {
    let sizes = [scale, 4 * scale, scale, 2 * scale].into_iter().chain([20 * KIB; 200]);
    let blocks: Vec<_> = sizes.map(|size| unsafe { pool.alloc_async(size, 0, stream) }.unwrap()).collect();
    let work = sim(pool).launch(stream, blocks[0], scale);
    blocks.into_iter().for_each(|block| unsafe { pool.free_async(block, stream) }.unwrap());
    work
}

/// Gives the number of batches that may run beside the one before.
fn serve(pool: &Arc<dyn Pool>, streams: &[Stream], keeps_up: bool) -> usize {
    let (mut rng, mut last, mut overlaps) = (fastrand::Rng::with_seed(1), None, 0);
    for &stream in streams.iter().cycle().take(BATCHES) {
        let work = batch(pool, stream, rng.usize(MIB..100 * MIB));
        overlaps += last.replace(work).is_some_and(|last| !sim(pool).is_ordered(last, Some(stream))) as usize;
        keeps_up.then(|| sim(pool).finish_all());
    }
    sim(pool).finish_all();
    overlaps
}

fn held_over_live(pool: &Arc<dyn Pool>) -> f64 {
    pool.stats().peak_held_bytes as f64 / figure(pool, "peak_live_bytes") as f64
}

#[test]
fn busy_streams_overlap_in_about_twice_the_memory() {
    for count in [2, 4] {
        let (pool, streams) = with_streams(stream_pool());
        let overlaps = serve(&pool, &streams[..count], false);
        assert!(overlaps > BATCHES * 9 / 10 && held_over_live(&pool) < 2.2, "{overlaps}, {:?}", pool.stats());
        assert_eq!(figure(&pool, "stream_groups"), 2);
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    }
}

#[test]
fn streams_share_all_memory_if_the_device_keeps_up_or_overlap_is_off() {
    for (params, keeps_up) in [(stream_pool(), true), (stream_pool().overlap_streams(false), false)] {
        let (pool, streams) = with_streams(params);
        serve(&pool, &streams, keeps_up);
        assert!(figure(&pool, "stream_groups") == 1 && held_over_live(&pool) < 1.1, "{:?}", pool.stats());
    }
}

#[test]
fn overlap_gives_way_to_a_limit() {
    let (pool, streams) = with_streams(stream_pool().limit(Limit::Bytes(850 * MIB)));
    assert!(serve(&pool, &streams, false) < BATCHES / 4);
    assert_eq!(figure(&pool, "out_of_memory_errors"), 0);
}

#[test]
fn a_light_stream_beside_a_heavy_one_costs_only_its_own_memory() {
    let (pool, [heavy, light @ ..]) = with_streams(stream_pool());
    for &stream in light.iter().cycle().take(BATCHES) {
        batch(&pool, heavy, 200 * MIB);
        batch(&pool, stream, 2 * MIB);
    }
    assert!(figure(&pool, "stream_groups") == 2 && held_over_live(&pool) < 1.1, "{:?}", pool.stats());
    sim(&pool).finish_all();
}

#[test]
fn blocks_that_one_group_allocates_and_the_other_frees_are_reused() {
    let (pool, [a, b, ..]) = with_streams(stream_pool());
    serve(&pool, &[a, b], false);
    let held = pool.stats().held_bytes;
    for _ in 0..1000 {
        let block = unsafe { pool.alloc_async(50 * MIB, 0, a) }.unwrap();
        sim(&pool).launch(b, block, 50 * MIB);
        unsafe { pool.free_async(block, b) }.unwrap();
    }
    assert_eq!((figure(&pool, "stream_groups"), pool.stats().held_bytes), (2, held));
    sim(&pool).finish_all();
}
