//! Leads from the address of a live block to its records. Reading takes no lock.

use super::terms::{DomainId, FrontId, SMALL, SPAN, SlabId, ViewId, Zone};
use crate::fit::NodeId;
use crate::ids::Id;
use crate::page_map::PageMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use umpool_providers::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Node(NodeId, Zone),
    Slab(SlabId),
    View(ViewId),
}

/// What starts in one span. A slab has an entry in each of its spans, and marks its blocks itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Start(u64);

const KIND: u64 = 7;
const MARKED: u64 = 8;
const DOMAIN_SHIFT: u32 = 4;
const FRONT_SHIFT: u32 = DOMAIN_SHIFT + DomainId::COUNT.ilog2();
const ID_SHIFT: u32 = FRONT_SHIFT + FrontId::COUNT.ilog2();

impl Start {
    pub(super) const NONE: Self = Self(0);

    #[inline(always)]
    pub(super) fn new(domain: DomainId, front: FrontId, kind: Kind) -> Self {
        let (code, id) = match kind {
            Kind::Slab(slab) => (1, slab.index()),
            Kind::View(view) => (2, view.index()),
            Kind::Node(node, zone) => (4 | zone as usize, node.index()),
        };
        Self((id << ID_SHIFT | front.index() << FRONT_SHIFT | domain.index() << DOMAIN_SHIFT | code) as u64)
    }

    #[inline(always)]
    pub(super) fn kind(self) -> Option<Kind> {
        let id = (self.0 >> ID_SHIFT) as usize;
        match self.0 & KIND {
            code @ 4.. => Some(Kind::Node(NodeId::at(id), Zone::ALL[code as usize % 2])),
            1 => Some(Kind::Slab(SlabId::at(id))),
            2 => Some(Kind::View(ViewId::at(id))),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn domain(self) -> DomainId {
        DomainId::at((self.0 >> DOMAIN_SHIFT) as usize % DomainId::COUNT)
    }

    #[inline(always)]
    pub(super) fn front(self) -> FrontId {
        FrontId::at((self.0 >> FRONT_SHIFT) as usize % FrontId::COUNT)
    }

    #[inline(always)]
    pub(super) fn is_marked(self) -> bool {
        self.0 & MARKED != 0
    }

    pub(super) fn with_mark_flipped(self) -> Self {
        Self(self.0 ^ MARKED)
    }
}

/// An entry changes only under the lock of the domain that it names, so it holds once it is read again there.
///
/// Large blocks lie far apart. In the map for small ones, each would cost a page of memory and a miss in the TLB.
pub(super) struct Starts {
    large: PageMap<AtomicU64, { SMALL.ilog2() }>,
    small: PageMap<AtomicU64, { SPAN.ilog2() }>,
}

impl Starts {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { large: PageMap::new()?, small: PageMap::new()? })
    }

    /// Makes `set` work at these addresses, for blocks of the size of a zone's.
    pub(super) fn prepare(&self, zone: Zone, address: usize, size: usize) -> Result<()> {
        if zone == Zone::Large { self.large.prepare(address, size) } else { self.small.prepare(address, size) }
    }

    /// `None` far from any address that the pool has had.
    #[inline(always)]
    pub(super) fn get(&self, address: usize) -> Option<Start> {
        let load = |entry: &AtomicU64| Start(entry.load(Relaxed));
        match self.small.get(address).map(load) {
            small @ (None | Some(Start::NONE)) => self.large.get(address).map(load).or(small),
            small => small,
        }
    }

    /// Sets the entry for a node or view of `size` bytes, or for one span of it.
    #[inline(always)]
    pub(super) fn set(&self, address: usize, size: usize, start: Start) {
        let entry = if Zone::of(size) == Zone::Large { self.large.get(address) } else { self.small.get(address) };
        entry.into_iter().for_each(|entry| entry.store(start.0, Relaxed));
    }
}
