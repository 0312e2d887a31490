//! Views, with real data on the OS and at scale on `sim`.

use crate::support::*;
use umpool::{Limit, Stream};

const ON: Stream = Stream::DEFAULT;

#[test]
fn a_stitched_block_holds_data_and_leaves_its_neighbours_alone() {
    let pool = on_os(stream_pool().page_size(2 * MIB));
    let teeth = comb(&pool, 4, 4 * MIB, ON);
    teeth.iter().for_each(|&tooth| unsafe { tooth.write_bytes(1, 4 * MIB) });
    // The tail is too large for small pages, so it shares the view's last one.
    let (size, rest) = (16 * MIB - 1200 * KIB, 1200 * KIB);
    let (stitched, tail) = (pool.alloc(size, 0).unwrap(), pool.alloc(rest, 0).unwrap());
    assert_eq!((figure(&pool, "views"), pool.stats().held_bytes), (1, 32 * MIB));
    unsafe { (stitched.write_bytes(2, size), tail.write_bytes(3, rest)) };
    assert_eq!(pool.block_at(stitched.addr().get() + size - 1).unwrap().address, stitched.addr().get());
    assert_eq!(pool.live_blocks().len(), 6);
    let heap_address = offset(teeth[0], 4 * MIB);
    assert!(pool.block_at(heap_address.addr().get()).is_none() && unsafe { pool.free(heap_address) }.is_err());
    for (block, size, byte) in
        teeth.iter().map(|&tooth| (tooth, 4 * MIB, 1)).chain([(stitched, size, 2), (tail, rest, 3)])
    {
        assert_filled(&pool, block, size, byte);
    }
}

#[test]
fn a_view_or_its_prefix_is_reused_and_trim_cuts_it_short() {
    let pool = on_os(stream_pool().page_size(2 * MIB));
    comb(&pool, 4, 4 * MIB, ON);
    let whole = pool.alloc(16 * MIB, 0).unwrap();
    unsafe { pool.free(whole) }.unwrap();
    let prefix = pool.alloc_zeroed(1, 7 * MIB, 0).unwrap();
    assert_eq!((prefix, figure(&pool, "views_made")), (whole, 1));
    pool.trim(0).unwrap();
    assert_eq!(pool.stats().held_bytes, 24 * MIB);
    assert_filled(&pool, prefix, 7 * MIB, 0);
    unsafe { pool.free(prefix) }.unwrap();
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().held_bytes, figure(&pool, "views")), (16 * MIB, 0));
}

#[test]
fn each_way_to_turn_stitching_off_grows_instead() {
    for params in
        [stream_pool().stitch(false), stream_pool().max_views(0), stream_pool().pages(false).chunk_size(4 * MIB)]
    {
        let pool = on_sim(params);
        comb(&pool, 4, 4 * MIB, ON);
        unsafe { pool.alloc_async(16 * MIB, 0, ON) }.unwrap();
        assert_eq!((figure(&pool, "views"), pool.stats().held_bytes), (0, 48 * MIB));
    }
}

#[test]
fn at_the_limit_free_pages_are_moved_even_without_views() {
    let pool = on_sim(stream_pool().stitch(false).limit(Limit::Bytes(32 * MIB)));
    comb(&pool, 4, 4 * MIB, ON);
    pool.alloc(16 * MIB, 0).unwrap();
    assert_eq!(pool.stats().peak_held_bytes, 32 * MIB);
}

#[test]
fn trim_keeps_what_it_is_asked_to() {
    let pool = on_sim(stream_pool().page_size(2 * MIB));
    unsafe { pool.free(pool.alloc(100 * MIB, 0).unwrap()) }.unwrap();
    pool.trim(41 * MIB).unwrap();
    assert_eq!(pool.stats().held_bytes, 40 * MIB);
}

#[test]
fn ever_new_sizes_leave_views_addresses_and_metadata_bounded() {
    let (pool, mut rng) = (on_sim(stream_pool().max_views(64)), fastrand::Rng::with_seed(3));
    unsafe { pool.attach(ON, None) }.unwrap();
    let mut live = vec![None; 100];
    let mut churn = |steps: usize| {
        for step in 0..steps {
            let (index, size) = (rng.usize(..live.len()), any_size(&mut rng, 30));
            live[index].take().inspect(|&block| unsafe { pool.free_async(block, ON) }.unwrap());
            live[index] = Some(unsafe { pool.alloc_async(size, 0, ON) }.unwrap());
            (step % 5000 == 0).then(|| pool.trim(0).unwrap());
        }
        ["reserved_address_bytes", "metadata_bytes"].map(|name| figure(&pool, name))
    };
    let (early, late) = (churn(50_000), churn(200_000));
    assert!(figure(&pool, "views_made") > 1000 && figure(&pool, "views") <= 64);
    assert!(late[0] <= 2 * early[0] && late[1] <= 2 * early[1], "{early:?} grew to {late:?}");
    assert!(pool.stats().peak_held_bytes < figure(&pool, "peak_live_bytes") * 12 / 10);
}
