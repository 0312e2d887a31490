//! Finding a block's pool from its address.
//!
//! A search holds each pool for a moment, and so can delay another test's drop. These tests run apart, and in turn.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call frees a block of the test, or is meant to be refused")]

use std::sync::{Arc, Mutex};
use umpool::{ErrorKind, MemoryKind, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Recorder};

static TURN: Mutex<()> = Mutex::new(());

fn open(kind: PoolKind, provider: ProviderKind) -> Arc<dyn Pool> {
    PoolParams::new(kind).build(ProviderParams::new(provider).build().unwrap()).unwrap()
}

#[test]
fn any_address_in_a_block_leads_to_its_pool() {
    let _turn = TURN.lock();
    let on_both = |&kind| [ProviderKind::Os, ProviderKind::Sim].map(|provider| open(kind, provider));
    let pools: Vec<_> = PoolKind::ALL.iter().flat_map(on_both).collect();
    let sizes = [0, 1, 17, 255, 4097, 40_000, 300_001, (3 << 20) + 1];
    for (size, align) in
        sizes.into_iter().flat_map(|size| [0, 1, 64, 1024, 64 << 10, 2 << 20].map(|align| (size, align)))
    {
        for (pool, block) in pools.iter().map(|pool| (pool, pool.alloc(size, align).unwrap())).collect::<Vec<_>>() {
            let (address, usable) = (block.addr().get(), pool.usable_size(block).unwrap());
            for inside in [0, usable / 2, usable - 1] {
                let found = umpool::lookup(address + inside).unwrap();
                assert!(Arc::ptr_eq(&found.pool, pool) && (found.block.address, found.block.size) == (address, usable));
            }
            unsafe { umpool::free(block) }.unwrap();
            assert!(umpool::lookup(address).is_none());
        }
    }
}

#[test]
fn a_free_by_pointer_is_recorded() {
    let (_turn, file) = (TURN.lock(), tempfile::NamedTempFile::new().unwrap());
    let pool = Recorder::new(file.path()).record(open(PoolKind::Stream, ProviderKind::Sim)).unwrap();
    unsafe { umpool::free(pool.alloc(77, 0).unwrap()) }.unwrap();
    drop(pool);
    assert!(std::fs::read_to_string(file.path()).unwrap().contains(",free,"));
}

#[test]
fn a_nested_pool_owns_its_addresses_and_returns_its_block() {
    let _turn = TURN.lock();
    for (&outer, &inner) in PoolKind::ALL.iter().flat_map(|outer| PoolKind::ALL.iter().map(move |inner| (outer, inner)))
    {
        let outer = open(outer, ProviderKind::Sim);
        let part = ProviderParams::new(ProviderKind::Fixed).region(umpool::nest(&outer, 8 << 20).unwrap()).build();
        let inner = PoolParams::new(inner).build(part.unwrap()).unwrap();
        let block = inner.alloc(4 << 20, 0).unwrap();
        assert_eq!(block.addr().get(), outer.live_blocks()[0].address);
        let found = umpool::lookup(block.addr().get() + 5).unwrap();
        assert!(Arc::ptr_eq(&found.pool, &inner) && found.pool.provider().info().kind == "fixed");
        assert_eq!(
            (found.block.address, found.memory, found.device),
            (block.addr().get(), MemoryKind::Device, Some(0))
        );
        assert_eq!(unsafe { outer.free(block) }.unwrap_err().kind(), ErrorKind::InvalidPointer);
        unsafe { umpool::free(block) }.unwrap();
        assert_eq!(unsafe { umpool::free(block) }.unwrap_err().kind(), ErrorKind::InvalidPointer);
        drop((found, inner));
        assert_eq!(outer.stats().live_blocks, 0);
    }
}
