//! Containers in pools.

use crate::support::*;
use allocator_api2::{boxed::Box, vec::Vec};
use umpool::{ErrorKind, PoolAllocator};

#[test]
fn containers_live_in_each_kind_of_pool() {
    for pool in every_kind().map(on_os) {
        let allocator = PoolAllocator::new(pool.clone()).unwrap();
        let (mut numbers, mut map) = (Vec::new_in(allocator.clone()), hashbrown::HashMap::new_in(allocator.clone()));
        for number in 0..2000u64 {
            numbers.push(number);
            map.insert(number, Box::new_in(number * 2, allocator.clone()));
        }
        assert!(pool.block_at(numbers.as_ptr().addr()).is_some());
        assert!(numbers.iter().all(|number| *map[number] == number * 2));
        assert!(numbers.try_reserve(1 << 50).is_err());
        drop((numbers, map));
        assert_eq!(pool.stats().live_blocks, 0);
    }
    assert_eq!(kind_of(PoolAllocator::new(on_sim(stream_pool()))), ErrorKind::Unsupported);
    assert_eq!(kind_of(unsafe { PoolAllocator::new_shared(on_sim(stream_pool())) }), ErrorKind::Unsupported);
}
