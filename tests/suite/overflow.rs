//! Host pages in place of a failure.

use crate::support::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use umpool::{Client, ErrorKind, Limit, Pool, ProviderKind, ProviderParams, Scope};

fn small_device() -> Arc<dyn Pool> {
    stream_pool().overflow(512 * MIB).build(ProviderParams::new(ProviderKind::Sim).size(GIB).build().unwrap()).unwrap()
}

#[test]
fn it_comes_after_everything_else_and_takes_only_what_the_device_lacks() {
    let (pool, handled) = (small_device(), Arc::new(AtomicUsize::new(0)));
    let (sibling, count) = (stream_pool().build(pool.provider().clone()).unwrap(), handled.clone());
    pool.on_out_of_memory(Arc::new(move |_| _ = count.fetch_add(1, Relaxed))).unwrap();
    unsafe { sibling.free(sibling.alloc(500 * MIB, 0).unwrap()) }.unwrap();
    let block = unsafe { pool.alloc_owned(900 * MIB, 0, sim_stream(1), Client::new()) }.unwrap();
    sim(&pool).launch(sim_stream(1), block, 900 * MIB);
    unsafe { pool.free_owned(block) }.and_then(|()| pool.alloc(768 * MIB, 0)).unwrap();
    assert_eq!((figure(&pool, "overflow_bytes"), handled.load(Relaxed)), (0, 0));
    let large = pool.alloc(640 * MIB, 0).unwrap();
    assert_eq!((pool.stats().out_of_memory_errors, handled.load(Relaxed)), (0, 1));
    assert!(
        (384 * MIB..=416 * MIB).contains(&figure(&pool, "overflow_bytes"))
            && sim(&pool).physical(large, 640 * MIB).is_some()
    );
    assert!(pool.alloc(300 * MIB, 0).unwrap_err().to_string().contains("its overflow has none either"));
    assert!(sim(&pool).usage().host_bytes <= 416 * MIB && sim(&pool).violations().is_empty());
}

#[test]
fn freed_host_pages_serve_only_the_next_overflow() {
    let (pool, stream) = (small_device(), sim_stream(1));
    let alloc = |size| unsafe { pool.alloc_async(size, 0, stream) }.unwrap();
    let (filler, mut pages) = (alloc(GIB), vec![]);
    for _ in 0..5 {
        let blocks = [100, 128 * MIB].map(alloc);
        pages.extend(sim(&pool).physical(blocks[1], 128 * MIB).unwrap());
        blocks.iter().for_each(|&block| unsafe { pool.free_async(block, stream) }.unwrap());
        assert_eq!(figure(&pool, "overflow_bytes"), 130 * MIB);
    }
    unsafe { pool.free_async(filler, stream) }.unwrap();
    for size in [100, 128 * MIB] {
        let bytes = sim(&pool).physical(alloc(size), size).unwrap();
        assert!(bytes.iter().all(|bytes| pages.iter().all(|page| !page.contains(&bytes.start))));
    }
    assert_eq!(pool.trim(0).map(|()| sim(&pool).usage().host_bytes).unwrap(), 0);
}

#[test]
fn live_blocks_move_back_with_their_contents_and_only_when_asked() {
    let pool = stream_pool().limit(Limit::Bytes(64 * MIB)).overflow(GIB);
    let pool = pool.build(ProviderParams::new(ProviderKind::Os).shared(true).build().unwrap()).unwrap();
    let filler = pool.alloc(64 * MIB, 0).unwrap();
    let blocks = [(pool.alloc(100, 0), 100), (pool.alloc(40 * MIB, 0), 40 * MIB), (pool.alloc_reserved(MIB, GIB), MIB)]
        .map(|(block, size)| (block.unwrap(), size));
    blocks.iter().zip(1..).for_each(|(&(block, size), byte)| unsafe { block.write_bytes(byte, size) });
    assert_eq!(kind_of(pool.hold(blocks[0].0)), ErrorKind::Unsupported);
    unsafe { pool.move_back().and(pool.sleep(true)).and(pool.wake()).and(pool.free(filler)) }
        .and(pool.trim(0))
        .unwrap();
    assert_eq!((pool.stats().held_bytes, figure(&pool, "overflow_bytes")), (0, 44 * MIB));
    unsafe { pool.move_back() }.unwrap();
    assert_eq!((pool.stats().held_bytes, figure(&pool, "overflow_bytes")), (44 * MIB, 0));
    blocks.iter().zip(1..).for_each(|(&(block, size), byte)| assert_filled(&pool, block, size, byte));
    pool.hold(blocks[0].0).unwrap();
}

#[test]
fn any_one_call_of_a_move_may_fail() {
    for skip in 0..40 {
        let pool = small_device();
        let [filler, block] = [GIB, 66 * MIB].map(|size| pool.alloc(size, 0).unwrap());
        unsafe { pool.free(filler) }.and(pool.trim(0)).unwrap();
        sim(&pool).launch(sim_stream(1), block, 66 * MIB);
        sim(&pool).fail_call(skip, ErrorKind::Native);
        if unsafe { pool.move_back() }.is_err() {
            assert!(sim(&pool).physical(block, 66 * MIB).is_some());
            unsafe { pool.move_back() }.unwrap();
        }
        let usage = sim(&pool).usage();
        assert_eq!((usage.used_bytes, usage.host_bytes, sim(&pool).violations()), (66 * MIB, 0, vec![]));
    }
}

#[test]
fn it_never_happens_in_a_capture_or_by_default() {
    let (pool, stream) = (small_device(), sim_stream(1));
    pool.alloc(GIB, 0).unwrap();
    for is_announced in [false, true] {
        is_announced.then(|| unsafe { pool.begin_capture(stream, &Scope::new()) }.unwrap());
        sim(&pool).begin_capture(&[stream]);
        assert_eq!(kind_of(unsafe { pool.alloc_async(MIB, 0, stream) }), ErrorKind::OutOfMemory);
        assert!(sim(&pool).end_capture(stream).is_some() && sim(&pool).usage().host_bytes == 0);
    }
    assert_eq!(kind_of(on_sim(stream_pool()).alloc(81 * GIB, 0)), ErrorKind::OutOfMemory);
    let fixed = ProviderParams::new(ProviderKind::Fixed).size(GIB).build().unwrap();
    assert!(stream_pool().overflow(GIB).build(fixed).unwrap_err().to_string().contains("needs memory that has pages"));
}
