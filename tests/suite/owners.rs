//! The owner-stream contract, case by case, on `sim`.

use crate::capture::capture;
use crate::support::*;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::sim::{Sim, Work};
use umpool::{
    Client, Config, Contract, ErrorKind, Limit, OwnerStreamReuse, Pool, ProviderKind, Recorder, Scope, Stream,
};

/// A stream that the pool never hears of.
fn reader() -> Stream {
    sim_stream(99)
}

fn alloc(pool: &Arc<dyn Pool>, size: usize, stream: Stream, client: Client) -> NonNull<u8> {
    unsafe { pool.alloc_owned(size, 0, stream, client) }.unwrap()
}

fn free_under_a_reader(pool: &Arc<dyn Pool>, block: NonNull<u8>, size: usize) -> Work {
    let work = sim(pool).launch(reader(), block, size);
    unsafe { pool.free_owned(block) }.unwrap();
    work
}

/// Takes a block, and frees it while a third stream reads it.
fn leave_one(pool: &Arc<dyn Pool>, size: usize, stream: Stream, client: Client) -> (NonNull<u8>, Work) {
    let block = alloc(pool, size, stream, client);
    (block, free_under_a_reader(pool, block, size))
}

#[track_caller]
fn assert_empties(pool: &Arc<dyn Pool>) {
    pool.live_blocks().iter().for_each(|block| unsafe { pool.free_owned(at(block.address)) }.unwrap());
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().held_bytes, sim(pool).violations()), (0, vec![]), "{pool:?}");
}

#[test]
fn only_the_same_client_and_stream_get_a_block_back_and_nobody_waits() {
    for (params, size) in every_kind().flat_map(|params| [(params.clone(), 100), (params, 5 * MIB)]) {
        let (pool, [a, b], [one, other]) =
            (on_sim(params), [Stream::DEFAULT, sim_stream(2)], [(); 2].map(|()| Client::new()));
        let (block, work) = leave_one(&pool, size, a, one);
        let mut others = vec![alloc(&pool, size, b, one), alloc(&pool, size, a, other), pool.alloc(size, 0).unwrap()];
        others.push(unsafe { pool.alloc_async(size, 0, a) }.unwrap());
        Sim::set_context(1);
        others.push(alloc(&pool, size, a, one));
        Sim::set_context(0);
        others.into_iter().for_each(|other| sim(&pool).reuse(other, size, None));
        assert_eq!(alloc(&pool, size, a, one), block);
        let usage = sim(&pool).usage();
        assert_eq!((usage.waits, usage.host_waits, usage.context_events), (0, 0, 0));
        assert!(!sim(&pool).is_ordered(work, None));
        assert_empties(&pool);
    }
}

#[test]
fn an_attached_owner_reuses_its_block_with_no_driver_call() {
    let (pool, a, client) = (on_sim(stream_pool()), sim_stream(1), Client::new());
    unsafe { pool.attach(a, None) }.unwrap();
    for size in [100, 5 * MIB] {
        let (block, calls) = (leave_one(&pool, size, a, client).0, sim(&pool).usage().calls);
        assert_eq!((leave_one(&pool, size, a, client).0, sim(&pool).usage().calls), (block, calls));
    }
    assert!(figure(&pool, "owner_free_bytes") >= 5 * MIB);
}

#[test]
fn a_full_pool_waits_for_every_stream_instead_of_failing() {
    for params in every_kind() {
        let (pool, client) = (on_sim(params.limit(Limit::Bytes(16 * MIB))), Client::new());
        for stream in (1..10).map(sim_stream) {
            let block = alloc(&pool, 12 * MIB, stream, client);
            sim(&pool).reuse(block, 12 * MIB, None);
            free_under_a_reader(&pool, block, 12 * MIB);
        }
        assert_eq!((sim(&pool).usage().host_waits, pool.stats().out_of_memory_errors), (8, 0));
        assert_empties(&pool);
    }
}

#[test]
fn streams_that_fit_a_limit_together_stop_waiting() {
    let (pool, client) = (on_sim(stream_pool().limit(Limit::Bytes(64 * MIB))), Client::new());
    leave_one(&pool, 64 * MIB, sim_stream(1), client);
    (2..5).cycle().take(300).for_each(|stream| _ = leave_one(&pool, 20 * MIB, sim_stream(stream), client));
    assert_eq!(sim(&pool).usage().host_waits, 1);
}

#[test]
fn when_done_shares_memory_once_an_event_has_cleared_it() {
    for params in every_kind() {
        let (pool, client) = (on_sim(params.owner_stream_reuse(OwnerStreamReuse::WhenDone)), Client::new());
        for stream in (0..200).map(sim_stream) {
            let block = alloc(&pool, 16 * MIB, stream, client);
            sim(&pool).reuse(block, 16 * MIB, None);
            sim(&pool).finish_all();
            free_under_a_reader(&pool, block, 16 * MIB);
        }
        let usage = sim(&pool).usage();
        // Each stream's own peak would add up to 3,200 MiB. The pool grows only while an event is not yet done.
        assert!(pool.stats().peak_held_bytes <= 400 * MIB && usage.waits + usage.host_waits == 0, "{:?}", pool.stats());
        assert_empties(&pool);
    }
}

#[test]
fn wait_shares_memory_behind_a_wait_for_every_stream() {
    let (pool, client) = (on_sim(stream_pool().owner_stream_reuse(OwnerStreamReuse::Wait)), Client::new());
    let (block, work) = leave_one(&pool, 16 * MIB, sim_stream(1), client);
    assert_eq!(alloc(&pool, 16 * MIB, sim_stream(2), client), block);
    assert!(sim(&pool).is_ordered(work, Some(sim_stream(2))) && !sim(&pool).is_ordered(work, None));
    assert_empties(&pool);
}

#[test]
fn the_memory_of_a_dead_graph_waits_for_its_readers() {
    for (params, frees_first) in every_kind().flat_map(|params| [(params.clone(), true), (params, false)]) {
        let (pool, a, client, mut blocks) = (on_sim(params), sim_stream(1), Client::new(), Vec::new());
        let graph = capture(&pool, a, Some(&Scope::new()), || {
            blocks.extend([100, 8 * MIB, 8 * MIB].map(|size| (alloc(&pool, size, a, client), size)));
            unsafe { pool.free_owned(blocks[2].0) }.unwrap();
        });
        pool.trim(0).unwrap();
        // A program may keep the bare address of what it freed in the capture, and read that after a replay.
        blocks.iter().for_each(|&(block, size)| _ = sim(&pool).launch(reader(), block, size));
        let graph = Some(graph).filter(|_| frees_first);
        assert_eq!(pool.stats().live_blocks, 2);
        blocks[..2].iter().for_each(|&(block, _)| unsafe { pool.free_owned(block) }.unwrap());
        drop(graph);
        for (&(_, size), stream) in blocks.iter().cycle().zip([a, a, a, sim_stream(2), sim_stream(2)]) {
            sim(&pool).reuse(alloc(&pool, size, stream, client), size, None);
        }
        assert_empties(&pool);
    }
}

#[test]
fn an_announced_capture_keeps_every_pool_of_the_device_from_clearing() {
    let (device, client) = (provider(ProviderKind::Sim), Client::new());
    for (params, &reuse) in
        every_kind().flat_map(|params| OwnerStreamReuse::ALL.iter().map(move |reuse| (params.clone(), reuse)))
    {
        let pool = params.owner_stream_reuse(reuse).limit(Limit::Bytes(16 * MIB)).build(device.clone()).unwrap();
        leave_one(&pool, 12 * MIB, sim_stream(1), client);
        capture(&stream_pool().build(device.clone()).unwrap(), sim_stream(3), Some(&Scope::new()), || {
            pool.trim(0).unwrap();
            assert_eq!(
                kind_of(unsafe { pool.alloc_owned(12 * MIB, 0, sim_stream(2), client) }),
                ErrorKind::OutOfMemory
            );
        });
        alloc(&pool, 12 * MIB, sim_stream(2), client);
        assert_empties(&pool);
    }
}

#[test]
fn a_pool_that_is_dropped_during_a_capture_leaves_uncleared_memory_mapped() {
    for params in every_kind() {
        let device = provider(ProviderKind::Sim);
        let [pool, other] = [(); 2].map(|()| params.build(device.clone()).unwrap());
        let (block, _) = leave_one(&pool, MIB, sim_stream(1), Client::new());
        capture(&other, sim_stream(3), Some(&Scope::new()), || drop(pool));
        assert!(sim(&other).physical(block, MIB).is_some());
    }
}

#[test]
fn a_pool_that_is_dropped_under_a_dead_graphs_launch_gives_everything_back() {
    for params in every_kind() {
        let (device, a, client) = (provider(ProviderKind::Sim), sim_stream(1), Client::new());
        let pool = params.build(device.clone()).unwrap();
        let graph = capture(&pool, a, None, || unsafe { pool.free_owned(alloc(&pool, MIB, a, client)) }.unwrap());
        leave_one(&pool, MIB, a, client);
        sim(&pool).launch_graph(a, &graph);
        drop((graph, pool));
        let sim = Sim::of(&*device).unwrap();
        assert_eq!((sim.usage().used_bytes, sim.violations()), (0, vec![]), "{params:?}");
    }
}

#[test]
fn a_block_from_before_a_capture_comes_back_when_it_ends() {
    for (params, is_recorded) in every_kind().flat_map(|params| [(params.clone(), true), (params, false)]) {
        let (pool, a, client) = (on_sim(params.limit(Limit::Bytes(32 * MIB))), sim_stream(1), Client::new());
        let block = alloc(&pool, 20 * MIB, if is_recorded { sim_stream(2) } else { a }, client);
        unsafe { pool.attach(a, None).and(is_recorded.then(|| pool.record_use(block, a)).transpose()) }.unwrap();
        sim(&pool).launch(a, block, 20 * MIB);
        let _graph = capture(&pool, a, Some(&Scope::new()), || unsafe { pool.free_owned(block) }.unwrap());
        sim(&pool).reuse(alloc(&pool, 20 * MIB, sim_stream(3), client), 20 * MIB, None);
        assert_empties(&pool);
    }
}

#[test]
fn an_output_that_its_stream_still_uses_is_not_reused_in_the_next_capture() {
    for is_done in [false, true] {
        let (pool, a, client, scope, mut output) =
            (on_sim(stream_pool()), sim_stream(1), Client::new(), Scope::new(), None);
        let _first = capture(&pool, a, Some(&scope), || output = Some(alloc(&pool, 4 * MIB, a, client)));
        sim(&pool).launch(a, output.unwrap(), 4 * MIB);
        is_done.then(|| sim(&pool).finish(a));
        capture(&pool, a, Some(&scope), || {
            unsafe { pool.free_owned(output.unwrap()) }.unwrap();
            assert_eq!(Some(alloc(&pool, 4 * MIB, a, client)) == output, is_done);
        });
    }
}

#[test]
fn the_config_puts_the_stream_calls_under_the_contract() {
    let config = Config::parse("providers.gpu.kind = 'sim'\n[pools.main]\ncontract = 'owner_stream'").unwrap();
    let configured = every_kind().map(|params| on_sim(params.contract(Contract::OwnerStream)));
    for pool in configured.chain([config.open_pool("main").unwrap()]) {
        let [a, b] = [1, 2].map(sim_stream);
        for block in [pool.alloc(MIB, 0), unsafe { pool.alloc_async(MIB, 0, a) }].map(Result::unwrap) {
            sim(&pool).launch(reader(), block, MIB);
            unsafe { pool.free_async(block, a) }.unwrap();
            sim(&pool).reuse(unsafe { pool.alloc_async(MIB, 0, b) }.unwrap(), MIB, None);
        }
        assert_empties(&pool);
    }
}

#[test]
fn bad_frees_are_errors_and_memory_without_streams_is_reused_at_once() {
    for pool in every_kind().flat_map(|params| [on_sim(params.clone()), on_os(params)]) {
        let block = alloc(&pool, MIB, Stream::DEFAULT, Client::new());
        assert_eq!(kind_of(unsafe { pool.free_owned(offset(block, 512)) }), ErrorKind::InvalidPointer);
        unsafe { pool.free_owned(block) }.unwrap();
        assert_eq!(
            [unsafe { pool.free_owned(block) }, unsafe { pool.free(block) }].map(kind_of),
            [ErrorKind::InvalidPointer; 2]
        );
        assert_eq!((pool.stats().live_blocks, pool.block_at(block.addr().get())), (0, None));
        assert!(pool.provider().streams().is_some() || pool.stats().pending_bytes == 0);
    }
}

#[test]
fn the_lanes_of_dead_streams_are_used_again() {
    let (pool, client) = (on_sim(stream_pool().limit(Limit::Bytes(64 * MIB))), Client::new());
    let [first, .., last] = [(); 4].map(|()| {
        for _ in 0..1000 {
            let stream = pool.provider().streams().unwrap().create().unwrap();
            [100, MIB].into_iter().for_each(|size| _ = leave_one(&pool, size, stream.stream(), client));
        }
        figure(&pool, "metadata_bytes")
    });
    assert!(last < 2 * first);
    assert_empties(&pool);
}

#[test]
fn a_trace_shows_each_free_on_the_owners_stream() {
    let folder = tempfile::tempdir().unwrap();
    let pool = Recorder::new(folder.path().join("trace.csv")).record(on_sim(stream_pool())).unwrap();
    let (block, _) = leave_one(&pool, 4096, sim_stream(1), Client::new());
    drop(pool);
    let trace = std::fs::read_to_string(folder.path().join("trace.csv")).unwrap();
    assert!(trace.ends_with(&format!(",free,{block:p},4096,{:p}\n", sim_stream(1).as_raw())), "{trace}");
}
