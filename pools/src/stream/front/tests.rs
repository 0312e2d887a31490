//! A front over a fake domain, which only numbers nodes and spaces their addresses.

use super::*;
use crate::ids::Id;
use crate::stream::terms::{SPAN, UNIT};
use std::collections::{BTreeMap, HashSet};

const STRIDE: usize = 1 << 20;

struct Fake {
    front: Front,
    /// The slab on each node that the front has.
    slabs: BTreeMap<usize, SlabId>,
    nodes: usize,
}

impl Fake {
    fn new() -> Self {
        Self { front: Front::new(Role::Stream, Lanes::default()), slabs: BTreeMap::new(), nodes: 0 }
    }

    fn alloc(&mut self, size: usize) -> Block {
        let class = Class::of(size - 1);
        self.front.take(class).unwrap_or_else(|| {
            self.nodes += 1;
            let slab = self.front.add_slab(class, self.nodes * STRIDE, NodeId::at(self.nodes), Zone::Small);
            self.slabs.insert(self.nodes, slab);
            self.front.take(class).unwrap()
        })
    }

    fn find(&self, address: usize, marked: bool) -> Option<Slot> {
        self.front.find(*self.slabs.get(&(address / STRIDE))?, address, marked).map(|(slot, _)| slot)
    }

    fn free(&mut self, address: usize) {
        if let Some((node, _)) = self.front.put(self.find(address, false).unwrap()) {
            self.slabs.remove(&node.index()).unwrap();
        }
    }
}

#[test]
fn every_size_gets_a_block_that_wastes_at_most_a_quarter() {
    for size in (UNIT..=SPAN).step_by(UNIT) {
        let block = Fake::new().alloc(size);
        assert!(block.size >= size && block.size <= size + size / 4 && Class::of(size - 1).slab_size() <= STRIDE);
    }
}

#[test]
fn random_calls_never_give_a_block_twice_and_keep_few_empty_slabs() {
    let (mut fake, mut rng, mut live) = (Fake::new(), fastrand::Rng::with_seed(1), Vec::new());
    for step in 0..20_000 {
        if rng.usize(..3000) > live.len() && step < 15_000 {
            live.push(fake.alloc(rng.usize(1..=SPAN)).address);
        } else if !live.is_empty() {
            let address = live.swap_remove(rng.usize(..live.len()));
            fake.free(address);
            assert_eq!(fake.find(address, false), None);
        }
        if step % 100 == 0 {
            fake.front.validate();
            let found = fake.slabs.values().flat_map(|&slab| fake.front.blocks_of(slab)).map(|block| block.address);
            assert_eq!(found.collect::<HashSet<_>>(), live.iter().copied().collect());
            assert_eq!(live.iter().collect::<HashSet<_>>().len(), live.len());
        }
    }
    assert_eq!((live.len(), fake.slabs.len(), fake.front.remove_empty_slabs().len()), (0, EMPTY_SLABS, EMPTY_SLABS));
}

#[test]
fn a_marked_or_interior_address_is_not_found_and_a_retired_front_keeps_nothing() {
    let mut fake = Fake::new();
    let address = fake.alloc(1000).address;
    let slot = fake.find(address, false).unwrap();
    fake.front.flip_mark(slot);
    let found = [(address, false), (address, true), (address + UNIT, true)].map(|(at, marked)| fake.find(at, marked));
    assert_eq!(found, [None, Some(slot), None]);
    fake.front.flip_mark(slot);
    fake.front.retire();
    fake.free(address);
    assert!(fake.slabs.is_empty());
}
