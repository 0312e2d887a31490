//! What the bindings see of a pool's inside.

use crate::support::*;
use umpool::Client;

#[test]
fn holdings_are_the_bytes_held() {
    for params in every_kind().chain([stream_pool().pages(false)]) {
        let pool = on_sim(params.clone());
        let blocks = [100, MIB, 30 * MIB, 200 * MIB].map(|size| pool.alloc(size, 0).unwrap());
        unsafe { pool.free(blocks[2]) }.and_then(|()| pool.trim(0)).unwrap();
        let holdings = pool.inside().unwrap().holdings();
        assert_eq!(holdings.iter().map(|held| held.size).sum::<usize>(), pool.stats().held_bytes, "{params:?}");
        assert!(holdings.is_sorted());
        for block in pool.live_blocks() {
            let around = holdings.iter().rfind(|held| held.address <= block.address).unwrap();
            assert!(block.address + block.size <= around.address + around.size, "{params:?}");
        }
    }
}

#[test]
fn a_stitched_block_names_the_holes_under_it() {
    let pool = on_sim(stream_pool().page_size(2 * MIB));
    let blocks = [0; 4].map(|_| pool.alloc(8 * MIB, 0).unwrap());
    [0, 2].iter().for_each(|&index| unsafe { pool.free(blocks[index]) }.unwrap());
    let (stitched, inside) = (pool.alloc(16 * MIB, 0).unwrap(), pool.inside().unwrap());
    let mut pieces: Vec<_> = inside.pieces(stitched).iter().map(|piece| (at(piece.address), piece.size)).collect();
    pieces.sort();
    assert_eq!((pieces, inside.pieces(blocks[1])), (vec![(blocks[0], 8 * MIB), (blocks[2], 8 * MIB)], vec![]));
}

#[test]
fn stranded_bytes_are_those_that_a_trim_leaves() {
    for params in [stream_pool(), stream_pool().pages(false)] {
        let pool = on_sim(params);
        let sizes = [512, 512, 300 * KIB, 300 * KIB, 5 * MIB, 9 * MIB, 3 * MIB + 512, 70 * MIB];
        let blocks = sizes.map(|size| pool.alloc(size, 0).unwrap());
        blocks.iter().skip(1).step_by(2).for_each(|&block| unsafe { pool.free(block) }.unwrap());
        let [large, small] = pool.inside().unwrap().stranded().unwrap();
        pool.trim(0).unwrap();
        assert_eq!(small.bytes, 2 * MIB - 300 * KIB - 512);
        assert_eq!(large.bytes + small.bytes, pool.stats().held_bytes - pool.stats().live_bytes);
    }
}

#[test]
fn a_watched_block_is_named_once_its_uses_are_done() {
    for params in every_kind() {
        let (pool, reader) = (on_sim(params), sim_stream(2));
        let (block, inside) =
            (unsafe { pool.alloc_owned(MIB, 0, sim_stream(1), Client::new()) }.unwrap(), pool.inside());
        let inside = inside.unwrap();
        inside.watch(block).unwrap();
        assert!(inside.settled().is_empty());
        sim(&pool).launch(reader, block, MIB);
        unsafe { pool.record_use(block, reader).and_then(|()| pool.free_owned(block)) }.unwrap();
        assert!(inside.settled().is_empty());
        pool.provider().streams().unwrap().synchronize_all().unwrap();
        assert_eq!((inside.settled(), inside.settled()), (vec![block.addr().get()], Vec::<usize>::new()));
    }
}
