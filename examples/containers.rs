//! A `Vec`, a `Box` and a hash map in huge pages.

use allocator_api2::{boxed::Box, vec::Vec};
use umpool::{HugePages, PoolAllocator, PoolKind, PoolParams, ProviderKind, ProviderParams};

fn main() -> umpool::Result<()> {
    // Add `.numa(NumaPolicy::Bind).numa_nodes(vec![0])` to keep it all on one node.
    let memory = ProviderParams::new(ProviderKind::Os).huge_pages(HugePages::Transparent).build()?;
    let pool = PoolParams::new(PoolKind::Jemalloc).build(memory)?;
    let allocator = PoolAllocator::new(pool.clone())?;

    let mut squares = Vec::new_in(allocator.clone());
    squares.extend((0..1_000_000u64).map(|number| number * number));
    let mut roots = hashbrown::HashMap::new_in(allocator.clone());
    roots.extend(squares.iter().copied().zip(0u64..).take(1000));
    let answer = Box::new_in(roots[&1764], allocator);
    println!("the root of 1764 is {answer}; {} are live", umpool::Bytes(pool.stats().live_bytes));
    Ok(())
}
