//! The order model: random programs that keep their contracts, on `sim`.
//!
//! No physical byte, under any address, may reach a new owner or be unmapped before the work that its contract names.
//! The programs mix both contracts, two clients, two contexts, streams that the pool never sees, trims, scopes, and
//! captures that are announced, bare, aborted and overlapping; some also resize blocks, sleep and overflow.
//! They know nothing of how a pool works.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each program owns the blocks and streams that it passes")]

mod graphs;
mod moves;
mod program;
mod world;
#[allow(dead_code, reason = "the suite uses the rest")]
#[path = "../suite/support/wrapped.rs"]
mod wrapped;

use program::Program;
use std::sync::Arc;
use std::time::Duration;
use umpool::{Limit, OwnerStreamReuse, PoolKind, PoolParams, Provider, ProviderKind, ProviderParams, Value};
use world::{Counts, Mix, World};

const MIB: usize = 1 << 20;
const STEPS: u64 = 8000;
/// Threads, and each one's streams.
const SHAPES: [(u64, usize); 4] = [(1, 1), (1, 4), (4, 3), (2, 40)];

const STREAM_ORDERED: Mix = Mix {
    owned: 0,
    captures: false,
    bare_captures: false,
    trims: true,
    moves: false,
    owners_wait: false,
    clears_unasked: false,
};
const ANNOUNCED: Mix = Mix { owned: 4, captures: true, ..STREAM_ORDERED };
const EVERYTHING: Mix = Mix { bare_captures: true, ..ANNOUNCED };
const OWNER_STREAM: Mix = Mix { owned: 8, ..ANNOUNCED };
const MIXES: [Mix; 5] = [STREAM_ORDERED, Mix { owned: 0, ..EVERYTHING }, ANNOUNCED, EVERYTHING, OWNER_STREAM];

fn stream_pool() -> PoolParams {
    PoolParams::new(PoolKind::Stream)
}

fn play(
    params: &PoolParams,
    wrap: fn(Arc<dyn Provider>) -> Arc<dyn Provider>,
    mix: Mix,
    shape: (u64, usize),
    seed: u64,
) -> World {
    let is = |key, text: &str| params.settings().contains(&(key, Value::Text(text.into())));
    let owners_wait = is("owner_stream_reuse", "wait");
    let clears_unasked = !is("limit", "none") || mix.owned > 0 && !is("owner_stream_reuse", "when_full");
    let device = ProviderParams::new(ProviderKind::Sim).size(1 << 40).build().unwrap();
    let world =
        World::new(params.build(wrap(device.clone())).unwrap(), device, Mix { owners_wait, clears_unasked, ..mix });
    std::thread::scope(|scope| {
        for (thread, world) in (0..shape.0).zip(std::iter::repeat(&world)) {
            scope.spawn(move || Program::new(world, seed * 100 + thread, shape.1, thread == 0).run(STEPS / shape.0));
        }
    });
    world
}

fn faults(world: &World) -> Vec<String> {
    world.books().breaches.iter().cloned().chain(world.sim().violations()).take(3).collect()
}

/// Plays each mix in each shape, for `UMPOOL_TEST_SEEDS` seeds.
fn holds_for(params: PoolParams) -> Counts {
    holds_behind(params, |device| device, false)
}

fn holds_behind(params: PoolParams, wrap: fn(Arc<dyn Provider>) -> Arc<dyn Provider>, moves: bool) -> Counts {
    let (seeds, mut counts) =
        (std::env::var("UMPOOL_TEST_SEEDS").map_or(1, |seeds| seeds.parse().unwrap()), Counts::default());
    for seed in 0..seeds {
        for (number, (mix, shape)) in MIXES.into_iter().flat_map(|mix| SHAPES.map(|shape| (mix, shape))).enumerate() {
            let world = play(&params, wrap, Mix { moves, ..mix }, shape, seed * 100 + number as u64);
            let figure = |name| world.pool.stats().get(name).unwrap_or(0);
            counts += Counts {
                stitched_blocks: figure("stitched_blocks"),
                runs_with_groups: (figure("stream_groups") == 2).into(),
                runs_with_domains: (figure("domains") > 1).into(),
                ..world.books().counts
            };
            // A graph keeps its scope until its launches are over.
            world.pool.trim(0).map(|()| world.sim().finish_all()).and_then(|()| world.pool.trim(0)).unwrap();
            let outcome = (faults(&world), world.pool.stats().held_bytes);
            assert_eq!(outcome, (vec![], 0), "seed {seed}, {shape:?}, {mix:?}, {params:?}");
        }
    }
    println!("{counts:?}");
    assert!(counts.graphs > 100 && counts.spoilt_captures > 0 && counts.reused_by_owner_under_work > 50);
    counts
}

fn with_each_reuse(params: PoolParams) -> impl Iterator<Item = Counts> {
    OwnerStreamReuse::ALL.iter().map(move |&reuse| holds_for(params.clone().owner_stream_reuse(reuse)))
}

#[test]
fn the_stream_pool_keeps_order() {
    assert!(with_each_reuse(stream_pool()).all(|counts| counts.stitched_blocks > 100 && counts.runs_with_groups > 0));
}

#[test]
fn the_other_kinds_keep_order() {
    for kind in [PoolKind::Jemalloc, PoolKind::Disjoint, PoolKind::Proxy] {
        holds_for(PoolParams::new(kind));
    }
    holds_for(PoolParams::new(PoolKind::Jemalloc).owner_stream_reuse(OwnerStreamReuse::WhenDone));
    holds_for(PoolParams::new(PoolKind::Disjoint).limit(Limit::Bytes(400 * MIB)));
    holds_for(PoolParams::new(PoolKind::Proxy).cache(100 * MIB).reuse_on_stream(true));
}

#[test]
fn order_holds_without_waits_groups_or_pages() {
    assert!(holds_for(stream_pool().cross_stream_wait(false)).stitched_blocks > 20);
    assert_eq!(holds_for(stream_pool().overlap_streams(false)).runs_with_groups, 0);
    assert_eq!(holds_for(stream_pool().pages(false)).stitched_blocks, 0);
}

#[test]
fn order_holds_under_a_limit() {
    assert!(with_each_reuse(stream_pool().limit(Limit::Bytes(300 * MIB))).all(|counts| counts.stitched_blocks > 100));
}

#[test]
fn order_holds_while_views_are_evicted() {
    assert!(with_each_reuse(stream_pool().max_views(4).page_size(2 * MIB)).all(|counts| counts.stitched_blocks > 20));
}

#[test]
fn order_holds_across_domains() {
    // Threads get domains of their own when they call during each other's growth.
    let pause = |device| {
        wrapped::hooked(device, |call, _| _ = (call == "map").then(|| std::thread::sleep(Duration::from_micros(200))))
    };
    for limit in [Limit::None, Limit::Bytes(1000 * MIB)] {
        assert!(holds_behind(stream_pool().limit(limit), pause, false).runs_with_domains > 2);
    }
}

#[test]
fn order_holds_while_memory_moves() {
    let counts = holds_behind(stream_pool(), |device| device, true);
    assert!(counts.sleeps > 50 && counts.remaps > 100);
    let counts = holds_behind(stream_pool().limit(Limit::Bytes(300 * MIB)).overflow(1 << 30), |device| device, true);
    assert!(counts.sleeps > 50 && counts.remaps > 10 && counts.overflows > 10 && counts.moved_back > 10);
}

#[test]
fn by_default_clients_cost_no_wait_and_no_context_event() {
    for (params, shape) in PoolKind::ALL.iter().flat_map(|&kind| SHAPES.map(|shape| (PoolParams::new(kind), shape))) {
        let mix = Mix { owned: 8, trims: false, ..EVERYTHING };
        let world = play(&params, |device| device, mix, shape, 1);
        let (usage, waits) = (world.sim().usage(), world.pool.stats().get("cross_stream_waits").unwrap_or(0));
        assert_eq!((faults(&world), usage.host_waits, usage.context_events, waits), (vec![], 0, 0, 0), "{params:?}");
    }
}

#[test]
fn the_model_catches_a_missing_wait() {
    let world = play(&stream_pool(), wrapped::without_waits, STREAM_ORDERED, (1, 4), 0);
    assert!(faults(&world)[0].contains("under pending work"));
}
