//! The plain types that the tiers have in common.

use crate::epochs::Epoch;
use crate::fit::{LaneId, Tag};
use crate::ids::ids;
use std::ops::{Index, IndexMut, Range};

/// Sizes and addresses are multiples of this, as in CUDA's driver.
pub(super) const UNIT: usize = 512;
/// Smaller blocks live in slabs. So at most one node starts in each span of this many bytes.
pub(super) const SPAN: usize = 32 << 10;
/// Blocks up to this size live in the small zone.
pub(super) const SMALL: usize = 1 << 20;

ids! {
    DomainId;
    /// A front within its domain.
    FrontId;
    /// A slab within its front.
    SlabId;
    /// A view within its domain.
    ViewId;
}

impl DomainId {
    /// Where every stream starts, and where the host and all scopes stay.
    pub(super) const FIRST: Self = Self(0);
    /// In a pool that may overflow, the only one with host pages. No stream is sent there, so no cached call reuses those.
    pub(super) const OVERFLOW: Self = Self(1);
    pub(super) const COUNT: usize = 64;
}

impl FrontId {
    /// Serves plain calls. No work is pending on its cache, so anyone may take from it.
    pub(super) const HOST: Self = Self(0);
    /// Allocates nothing. Its cache is no stream's own, and goes to any that comes after the work on it.
    pub(super) const COMMON: Self = Self(1);
    pub(super) const COUNT: usize = 1 << 22;
}

/// Small blocks outlive the large ones around them, so they have pages of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Zone {
    Large,
    Small,
}

impl Zone {
    pub(super) const ALL: [Self; 2] = [Self::Large, Self::Small];

    #[inline(always)]
    pub(super) fn of(size: usize) -> Self {
        if size <= SMALL { Self::Small } else { Self::Large }
    }

    pub(super) fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

/// One value for each zone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Zoned<T>(pub [T; 2]);

impl<T> Index<Zone> for Zoned<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, zone: Zone) -> &T {
        &self.0[zone as usize]
    }
}

impl<T> IndexMut<Zone> for Zoned<T> {
    #[inline(always)]
    fn index_mut(&mut self, zone: Zone) -> &mut T {
        &mut self.0[zone as usize]
    }
}

/// The holes of one cache.
pub(super) type Lanes = Zoned<LaneId>;

/// A time on a domain's clock, which counts stream-ordered frees and waits. The default is before all work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tick(u64);

impl Tick {
    #[inline(always)]
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub(super) fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// The work of one front's stream, up to a tick.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Work {
    pub front: FrontId,
    pub until: Tick,
}

/// The work that may still use a hole: that of its cache's stream up to `tick`, and that of every stream up to the
/// end of `epoch`. Only an owner-stream free sets an epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Pending {
    pub tick: Tick,
    pub epoch: Epoch,
}

impl Tag for Pending {
    #[inline(always)]
    fn merge(self, other: Self) -> Self {
        Self { tick: self.tick.max(other.tick), epoch: self.epoch.max(other.epoch) }
    }
}

pub(super) type Fit = crate::fit::Fit<Pending>;

/// Whole pages side by side, or one chunk, on their way between the store and a domain. No work is pending on them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Run {
    pub zone: Zone,
    pub range: Range<usize>,
    /// The size of each page; none for a chunk.
    pub pages: Vec<usize>,
}

/// A domain's request for more memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Growth {
    pub zone: Zone,
    /// Where it would extend what the domain has.
    pub at: Option<usize>,
    pub bytes: usize,
    /// The size and alignment of the blocks that it is for.
    pub block: usize,
    pub align: usize,
}

/// A request to unmap all of a view past its first `keep` bytes.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub view: ViewId,
    pub address: usize,
    pub runs: Vec<Range<usize>>,
    pub keep: usize,
}

/// What a domain may ask of the store under its lock. None of it calls the driver.
pub(super) trait Outlook {
    /// The unit of pages; `None` when growing by chunks.
    fn granularity(&self) -> Option<usize>;

    /// How many unbacked addresses start at `address`.
    fn gap_at(&self, address: usize) -> usize;

    /// How much more the limit allows.
    fn room(&self) -> usize;

    /// Whether the program trims on every step.
    fn is_churning(&self) -> bool;

    /// How near all views are to their bounds, from 0 to 1 and beyond.
    fn view_load(&self) -> f64;
}

/// The first `size` bytes of some ranges.
pub(super) fn prefix(ranges: &[Range<usize>], mut size: usize) -> impl Iterator<Item = Range<usize>> {
    ranges.iter().map_while(move |range| {
        let len = range.len().min(size);
        size -= len;
        (len > 0).then_some(range.start..range.start + len)
    })
}

pub(super) fn total(ranges: &[Range<usize>]) -> usize {
    ranges.iter().map(Range::len).sum()
}
