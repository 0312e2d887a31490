//! What the pools hold, map and reserve on programs that are hard on them.

use crate::support::*;
use std::sync::Arc;
use umpool::{Client, Contract, ErrorKind, Limit, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Stream};

const ON: Stream = Stream::DEFAULT;

fn under_each_contract(params: PoolParams) -> impl Iterator<Item = PoolParams> {
    Contract::ALL.iter().map(move |&contract| params.clone().contract(contract))
}

#[test]
fn small_survivors_do_not_pin_the_memory_of_large_temporaries() {
    let pools = under_each_contract(stream_pool()).chain([stream_pool().pages(false)]);
    for (params, sizes) in
        pools.flat_map(|params| [1..32 * KIB, 256 * KIB..512 * KIB, MIB..MIB + 1].map(|sizes| (params.clone(), sizes)))
    {
        let (pool, mut rng) = (on_sim(params), fastrand::Rng::with_seed(1));
        let alloc = |size| unsafe { pool.alloc_async(size, 0, ON) }.unwrap();
        let pairs: Vec<_> =
            (0..700).map(|_| [rng.usize(8 * MIB..32 * MIB), rng.usize(sizes.clone())].map(alloc)).collect();
        pairs.iter().for_each(|&[large, _]| unsafe { pool.free_async(large, ON) }.unwrap());
        pool.trim(0).unwrap();
        let stats = pool.stats();
        assert!(stats.held_bytes <= stats.live_bytes * 3 / 2 + 64 * MIB, "{sizes:?}: {stats:?}");
    }
}

#[test]
fn a_tiny_block_does_not_pin_a_huge_chunk() {
    let pool = on_sim(stream_pool().pages(false));
    unsafe { pool.free(pool.alloc(GIB, 0).unwrap()) }.unwrap();
    pool.alloc(32, 0).and_then(|_| pool.trim(0)).unwrap();
    assert!(pool.stats().held_bytes <= 64 * MIB);
}

#[test]
fn a_growing_array_leaves_no_trail_of_chunks() {
    for params in [stream_pool(), stream_pool().pages(false), PoolParams::new(PoolKind::Jemalloc)] {
        for is_async in [false, true] {
            let pool = on_sim(params.clone());
            let alloc = |size| if is_async { unsafe { pool.alloc_async(size, 0, ON) } } else { pool.alloc(size, 0) };
            (1..=400).map(|step| alloc(step * 2 * MIB).unwrap()).reduce(|old, new| {
                unsafe { if is_async { pool.free_async(old, ON) } else { pool.free(old) } }.unwrap();
                new
            });
            // Two copies are live at the peak.
            assert!(pool.stats().peak_held_bytes <= 2 * 1600 * MIB, "{params:?}: {:?}", pool.stats());
        }
    }
}

#[test]
fn an_owners_growing_array_takes_few_chunks_and_gives_none_back() {
    let pool = on_sim(stream_pool().pages(false).contract(Contract::OwnerStream));
    (1..=400).for_each(|step| unsafe { pool.free(pool.alloc(step * 2 * MIB, 0).unwrap()) }.unwrap());
    let stats = pool.stats();
    assert!(stats.held_bytes == stats.peak_held_bytes && stats.held_bytes <= 3 * 800 * MIB, "{stats:?}");
}

#[test]
fn chunks_fit_a_whole_number_of_equal_blocks() {
    for size in [3 * MIB, 5 * MIB + 512, 9 * MIB, 17 * MIB, 33 * MIB, 1126 * MIB] {
        let pool = on_sim(stream_pool().pages(false).chunk_size(32 * MIB));
        (0..1126 * MIB / size).for_each(|_| _ = pool.alloc(size, 0).unwrap());
        assert!(pool.stats().held_bytes <= 1200 * MIB, "{size}: {:?}", pool.stats());
    }
}

#[test]
fn a_pool_gives_its_cache_back_before_its_sibling_fails() {
    for (one, other) in every_kind().flat_map(|one| every_kind().map(move |other| (one.clone(), other))) {
        let device = ProviderParams::new(ProviderKind::Sim).size(GIB).build().unwrap();
        let (hoarder, needy) = (one.build(device.clone()).unwrap(), other.build(device.clone()).unwrap());
        let block = unsafe { hoarder.alloc_owned(900 * MIB, 0, ON, Client::new()) }.unwrap();
        sim(&hoarder).launch(sim_stream(1), block, 900 * MIB);
        unsafe { hoarder.free_owned(block) }.unwrap();

        let limited = other.limit(Limit::Bytes(MIB)).build(device).unwrap();
        assert!(kind_of(limited.alloc(2 * MIB, 0)) == ErrorKind::OutOfMemory && hoarder.stats().held_bytes > 0);
        needy.alloc(900 * MIB, 0).unwrap();
        assert_eq!((hoarder.stats().held_bytes, sim(&needy).violations()), (0, vec![]));
    }
}

/// The bytes of the pages that hold any part of a live block. Each small one counts for all that its slab may span.
fn pinned_bytes(pool: &Arc<dyn Pool>) -> usize {
    let live =
        pool.live_blocks().into_iter().map(|block| (sim(pool).physical(at(block.address), block.size), block.size));
    let reach = |size| if size <= 32 * KIB { 256 * KIB as u64 } else { 0 };
    let bytes: Vec<_> =
        live.flat_map(|(ranges, size)| ranges.unwrap().into_iter().map(move |range| (range, reach(size)))).collect();
    let is_pinned = |page: &std::ops::Range<u64>| {
        bytes.iter().any(|(range, reach)| range.start < page.end + reach && page.start < range.end + reach)
    };
    sim(pool).pieces().iter().filter(|page| is_pinned(page)).map(|page| (page.end - page.start) as usize).sum()
}

#[test]
fn running_out_means_that_the_live_pages_and_the_request_do_not_fit() {
    const ROOM: usize = 600 * MIB;
    let pools = [stream_pool(), stream_pool().stitch(false), stream_pool().cross_stream_wait(false)];
    for (params, by_limit) in
        pools.into_iter().flat_map(under_each_contract).flat_map(|params| [(params.clone(), true), (params, false)])
    {
        let device =
            ProviderParams::new(ProviderKind::Sim).size(if by_limit { 80 * GIB } else { ROOM }).build().unwrap();
        let pool = params.limit(if by_limit { Limit::Bytes(ROOM) } else { Limit::None }).build(device).unwrap();
        let (mut rng, mut live) = (fastrand::Rng::with_seed(2), Vec::new());
        for _ in 0..3000 {
            let (size, stream) = (any_size(&mut rng, 28).max(1), sim_stream(rng.usize(..5)));
            match unsafe { pool.alloc_async(size, 0, stream) } {
                Ok(block) => live.push((block, stream, sim(&pool).launch(stream, block, size))),
                Err(_) => {
                    assert!(pinned_bytes(&pool) + size.next_multiple_of(2 * MIB) > ROOM, "{size}: {:?}", pool.stats())
                }
            }
            while rng.usize(..400) < live.len() {
                let (block, stream, _) = live.swap_remove(rng.usize(..live.len()));
                unsafe { pool.free_async(block, stream) }.unwrap();
            }
        }
        assert!(pool.stats().out_of_memory_errors > 20 && sim(&pool).violations().is_empty());
    }
}

#[test]
fn the_last_bytes_under_a_limit_serve_a_block_of_either_size() {
    for sizes in [[512 * KIB, 200 * MIB - 512 * KIB], [200 * MIB - 512 * KIB, 512 * KIB]] {
        let pool = on_sim(stream_pool().limit(Limit::Bytes(200 * MIB)));
        sizes
            .map(|size| pool.alloc(size, 0).unwrap())
            .into_iter()
            .for_each(|block| unsafe { pool.free(block) }.unwrap());
        pool.trim(0).unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    }
}

#[test]
fn the_driver_calls_of_a_pair_do_not_depend_on_the_number_of_streams() {
    for (attach, keeps_up) in [(false, false), (false, true), (true, false), (true, true)] {
        let [few, many] = [65, 1000].map(|count| {
            let (pool, streams): (_, Vec<_>) = (on_sim(stream_pool()), (0..count).map(sim_stream).collect());
            streams.iter().filter(|_| attach).for_each(|&stream| unsafe { pool.attach(stream, None) }.unwrap());
            let turns = |count| {
                let before = sim(&pool).usage().calls;
                for (&stream, size) in
                    streams.iter().cycle().take(count).flat_map(|stream| [(stream, 100), (stream, 4 * MIB)])
                {
                    let block = unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
                    (!keeps_up && size > 100).then(|| sim(&pool).launch(stream, block, 1));
                    unsafe { pool.free_async(block, stream) }.unwrap();
                }
                (sim(&pool).usage().calls - before) as f64 / (2 * count) as f64
            };
            let calls = [2 * count, count].map(turns)[1];
            assert!(pool.stats().held_bytes < 128 * MIB, "{:?}", pool.stats());
            sim(&pool).finish_all();
            calls
        });
        assert!(few < 16.0 && many < 1.25 * few + 1.0, "{few} and {many} calls a pair");
    }
}

#[test]
fn a_program_that_trims_on_every_step_gets_large_pages() {
    let pool = on_sim(stream_pool());
    let [first, .., last] = [(); 4].map(|()| {
        let before = sim(&pool).usage().page_maps;
        let blocks: Vec<_> = (0..400).map(|_| pool.alloc(20 * MIB, 0).unwrap()).collect();
        blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
        pool.trim(0).unwrap();
        sim(&pool).usage().page_maps - before
    });
    assert!(last <= 40 && first > 400 && pool.stats().peak_held_bytes < 8400 * MIB, "{first}, {last}");
}

/// Replaces one of `count` blocks by one of a new size, over and over.
fn churn(pool: &Arc<dyn Pool>, count: usize, most: usize, steps: usize, mut after_step: impl FnMut(usize)) {
    let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
    for step in 0..steps {
        let size = if rng.u8(..3) == 0 { rng.usize(..4096) } else { rng.usize(..most) };
        live.push(pool.alloc(size, 0).unwrap_or_else(|error| panic!("step {step}: {error}")));
        if live.len() > count {
            unsafe { pool.free(live.swap_remove(rng.usize(..count))) }.unwrap();
        }
        after_step(step);
    }
}

#[test]
fn ever_new_sizes_run_for_ever_under_a_limit_on_addresses() {
    if !is_alone("bounds::ever_new_sizes_run_for_ever_under_a_limit_on_addresses") {
        return;
    }
    let used =
        std::fs::read_to_string("/proc/self/statm").unwrap().split(' ').next().unwrap().parse::<usize>().unwrap();
    for (spare, count, most) in [(40 * GIB, 100, 100 * MIB), (4 * GIB, 20, 100 * MIB), (900 * MIB, 20, 10 * MIB)] {
        let limit = (used * 4096 + spare) as u64;
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: limit, rlim_max: limit }) }, 0);
        for pool in [on_sim, on_os].map(|open| move || open(stream_pool())) {
            let pool = pool();
            churn(&pool, count, most, 30_000, |step| _ = (step % 1000 == 0).then(|| pool.trim(0).unwrap()));
            assert!(figure(&pool, "views_made") > 100 && figure(&pool, "reserved_address_bytes") < spare * 7 / 8);
        }
    }
}

#[test]
fn views_of_small_host_pages_stay_far_from_the_limit_on_mappings() {
    let device = provider(ProviderKind::Os);
    let pool = stream_pool().page_size(2 * MIB).max_views(65_536).build(device).unwrap();
    // Holes of one page each, so that no two pages of a view make one mapping.
    comb(&pool, 1000, 2 * MIB, ON);
    let mut rng = fastrand::Rng::with_seed(1);
    for pages in 400..600 {
        let plugs: Vec<_> = (0..rng.usize(..300)).map(|_| pool.alloc(2 * MIB, 0).unwrap()).collect();
        let stitched = pool.alloc(pages * 2 * MIB, 0).unwrap();
        plugs.into_iter().chain([stitched]).for_each(|block| unsafe { pool.free(block) }.unwrap());
    }
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    assert!(figure(&pool, "views_made") == 200 && mappings < 20_000, "{mappings} mappings: {:?}", pool.stats());
    assert!(pool.stats().held_bytes == 4000 * MIB);
}
