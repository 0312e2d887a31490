//! Several devices.

use crate::fake::*;
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::{Client, ErrorKind, Pool};

/// A small block, a plain one and a stitched one, each with its size.
fn three_blocks(pool: &Arc<dyn Pool>) -> [(NonNull<u8>, usize); 3] {
    let teeth = [(); 8].map(|()| pool.alloc(4 * MIB, 0).unwrap());
    teeth.iter().step_by(2).for_each(|&block| unsafe { pool.free(block) }.unwrap());
    let stitched = pool.stats().get("stitched_blocks");
    let blocks = [12 * MIB, 100, MIB].map(|size| (pool.alloc(size, 0).unwrap(), size));
    assert!(pool.stats().get("stitched_blocks") > stitched);
    blocks
}

fn reaches(device: u32, blocks: &[(NonNull<u8>, usize)]) -> bool {
    let (context, on) = (primary(device), stream(primary(device), false));
    let reached = blocks.iter().filter(|&&(block, size)| launch(on, block, size)).count();
    assert!(within(context, || call!(cuCtxSynchronize())) == 0 && [0, blocks.len()].contains(&reached));
    reached > 0
}

#[test]
fn sixteen_peers_each_get_a_pool_and_access_only_on_demand() {
    on_fake(16, 16, || {
        let pools: Vec<_> = (0..16).map(|device| open(stream_pool(), device)).collect();
        let old: Vec<_> = pools.iter().map(three_blocks).collect();
        assert!((0..16).all(|device| peers_of(device).is_empty() && reaches(device, &old[device as usize])));
        assert!(!reaches(15, &old[0]));
        (8..16).for_each(|peer| pools[0].provider().allow_peer(peer).unwrap());
        assert!(reaches(15, &old[0]) && reaches(8, &three_blocks(&pools[0])));

        let error = pools[0].provider().allow_peer(1).unwrap_err().to_string();
        assert!(
            error.starts_with("device 1 cannot have access to the memory of device 0")
                && error.contains("TOO_MANY_PEERS")
        );
        assert!(reaches(15, &three_blocks(&pools[0])) && peers_of(0) == Vec::from_iter(8..16));
    });
}

#[test]
fn among_few_peers_those_in_use_get_access_unasked() {
    on_fake(8, 8, || {
        let pool = open(stream_pool(), 0);
        let old = three_blocks(&pool);
        assert_eq!(peers_of(0), []);
        let other = open(stream_pool(), 3);
        assert!(reaches(3, &old) && reaches(0, &three_blocks(&other)));
        primary(5);
        three_blocks(&pool);
        assert!(reaches(5, &old) && peers_of(0) == [3, 5]);
    });
}

#[test]
fn a_peers_stream_gets_access_with_its_block() {
    on_fake(16, 16, || {
        let (pool, far) = (open(stream_pool(), 0), stream(primary(9), false));
        let (old, block) = (three_blocks(&pool), unsafe { pool.alloc_async(MIB, 0, far) }.unwrap());
        assert!(reaches(9, &old) && reaches(9, &[(block, MIB)]) && peers_of(0) == [9]);
    });
}

#[test]
fn a_device_that_is_no_peer_is_refused_by_name() {
    for (devices, group) in [(2, 1), (16, 8)] {
        on_fake(devices, group, || {
            let pools: Vec<_> = (0..devices).map(|device| open(stream_pool(), device)).collect();
            let (blocks, error) = (three_blocks(&pools[0]), pools[0].provider().allow_peer(group).unwrap_err());
            assert!(error.kind() == ErrorKind::Unsupported && error.to_string().ends_with("they are not peers"));
            assert!(!reaches(group, &blocks) && reaches(group - 1, &blocks));
            assert!(pools[0].provider().allow_peer(u32::MAX).is_err());
        });
    }
}

#[test]
fn clearing_waits_for_peers_in_use_and_leaves_other_devices_alone() {
    on_fake(16, 16, || {
        let (pool, own) = (open(stream_pool(), 0), stream(primary(0), false));
        let (stranger, [peer, elsewhere]) =
            (open(stream_pool(), 2), [1, 2].map(|device| stream(primary(device), false)));
        pool.provider().allow_peer(1).unwrap();
        let (block, theirs) =
            (unsafe { pool.alloc_owned(MIB, 0, own, Client::new()) }.unwrap(), stranger.alloc(MIB, 0).unwrap());
        assert!(launch(peer, block, MIB) && launch(elsewhere, theirs, MIB));
        unsafe { pool.free_owned(block) }.unwrap();
        assert_empties(&pool);
        assert!(is_pending(theirs, MIB));
        unsafe { stranger.free_async(theirs, elsewhere) }.unwrap();
    });
}
