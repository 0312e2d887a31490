//! A request on its way through a domain.

use crate::strategy::Request;
use crate::stream::front::classes::Class;
use crate::stream::policy::{FRONTS_PER_CALL, HOLES_PER_CALL};
use crate::stream::terms::{FrontId, SPAN, UNIT, Zone};
use crate::{Client, Scope};
use umpool_providers::Stream;

/// Who calls, unless it is the host. The stream is alive, and has a scope exactly if it is capturing.
#[derive(Clone, Copy)]
pub(in crate::stream) struct Caller<'a> {
    pub stream: Stream,
    pub client: Option<Client>,
    pub scope: Option<&'a Scope>,
}

/// How hard a call looks for free memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::stream) enum Effort {
    Bounded,
    /// In a trim, or instead of failing.
    Utmost,
}

impl Effort {
    pub(super) fn holes(self) -> usize {
        if self == Self::Bounded { HOLES_PER_CALL } else { usize::MAX }
    }

    pub(super) fn fronts(self) -> usize {
        if self == Self::Bounded { FRONTS_PER_CALL } else { usize::MAX }
    }
}

/// The node that a block needs, which for a small one is a slab.
#[derive(Clone, Copy, Debug)]
pub(in crate::stream) struct Want {
    pub class: Option<Class>,
    pub zone: Zone,
    pub size: usize,
    pub align: usize,
    pub effort: Effort,
    pub may_stitch: bool,
    /// Whether it may ask for views to be evicted.
    pub may_evict: bool,
    /// Whether it may ask for empty chunks to go back.
    pub may_shed: bool,
}

impl Want {
    #[inline]
    pub(in crate::stream) fn new(request: Request) -> Self {
        let last = request.last_byte() | (UNIT - 1);
        let class = (last < SPAN).then(|| Class::of(last));
        let (size, align) = match class {
            Some(class) => (class.slab_size(), SPAN),
            None => (request.size.next_multiple_of(UNIT).max(SPAN), request.align.max(UNIT)),
        };
        let (zone, effort) = (Zone::of(size), Effort::Bounded);
        Self { class, zone, size, align, effort, may_stitch: zone == Zone::Large, may_evict: true, may_shed: true }
    }
}

/// A front that has missed in its own cache.
#[derive(Clone, Copy)]
pub(super) struct Taker {
    pub front: FrontId,
    pub stream: Stream,
    pub want: Want,
    /// The unit of pages, if the block can be stitched.
    pub unit: Option<usize>,
    /// The domain's, with this block.
    pub peak_live: usize,
}
