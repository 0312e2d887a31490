//! A domain's live blocks and the memory under them: how one is made, found and given back.
//!
//! Only evictions, and frees on bare streams, call the driver here.

use super::fronts::Fronts;
use super::order::Order;
use super::parts::Parts;
use super::regrow::Body;
use super::tally::{Tally, Total};
use super::territory::Territory;
use super::views::{LastUse, Views};
use super::want::{Effort, Want};
use crate::fit::{NodeId, Tag};
use crate::limit::MAX_SIZE;
use crate::pool::not_live;
use crate::source::Source;
use crate::strategy::last_byte;
use crate::stream::front::classes::Class;
use crate::stream::front::{Role, Slot};
use crate::stream::policy;
use crate::stream::starts::{Kind, Start, Starts};
use crate::stream::terms::{Cut, DomainId, Fit, FrontId, Pending, Run, SMALL, SPAN, UNIT, ViewId, Zone, prefix, total};
use crate::{Block, OwnerStreamReuse};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;
use umpool_providers::{Result, Stream};

/// A block whose bytes are taken, and whose view is yet to be mapped.
pub(in crate::stream) struct Stitch {
    front: FrontId,
    runs: Vec<Range<usize>>,
    pieces: Vec<NodeId>,
    size: usize,
}

impl Stitch {
    pub(in crate::stream) fn runs(&self) -> &[Range<usize>] {
        &self.runs
    }
}

/// A block that is about to get a new view: of the first `kept` of its own bytes, and then of those that are added.
pub(in crate::stream) struct Remap {
    old: Block,
    kept: usize,
    runs: Vec<Range<usize>>,
    added: Stitch,
}

impl Remap {
    pub(in crate::stream) fn address(&self) -> usize {
        self.old.address
    }

    pub(in crate::stream) fn runs(&self) -> &[Range<usize>] {
        &self.runs
    }

    /// The offsets that must be copied.
    pub(in crate::stream) fn tail(&self) -> Range<usize> {
        self.kept..self.old.size
    }
}

#[derive(Clone, Copy)]
enum Place {
    Slot(Slot),
    Node(NodeId, Zone),
    View(ViewId),
}

/// A live block.
#[derive(Clone, Copy)]
struct Found {
    address: usize,
    size: usize,
    front: FrontId,
    place: Place,
}

/// One domain's share of the statistics.
#[derive(Default)]
pub(in crate::stream) struct Figures {
    pub live_bytes: usize,
    pub live_blocks: usize,
    pub peak_live_bytes: usize,
    pub largest_free_bytes: usize,
    pub scope_free_bytes: usize,
    pub owner_free_bytes: usize,
    pub metadata_bytes: usize,
    pub views: usize,
    pub views_made: u64,
    pub stitched_blocks: u64,
    pub waits: u64,
    pub overlaps: bool,
}

pub(in crate::stream) struct Blocks {
    id: DomainId,
    starts: Arc<Starts>,
    fronts: Fronts,
    fit: Fit,
    order: Order,
    tally: Tally,
    source: Arc<Source>,
    views: Views,
    /// The unit of pages, if blocks are stitched.
    stitch_unit: Option<usize>,
    territory: Territory,
}

impl Blocks {
    pub(super) fn new(
        source: Arc<Source>,
        starts: Arc<Starts>,
        total: Arc<Total>,
        stitch_unit: Option<usize>,
    ) -> Result<Self> {
        let mut fit = Fit::new()?;
        Ok(Self {
            id: DomainId::FIRST,
            starts,
            fronts: Fronts::new(),
            territory: Territory::new(&mut fit)?,
            fit,
            order: Order::new(source.provider.clone()),
            tally: Tally::new(total),
            views: Views::default(),
            stitch_unit,
            source,
        })
    }

    /// For another domain of the same pool, which must know of the same announced captures.
    pub(super) fn sibling(&mut self, id: DomainId) -> Result<Self> {
        let mut new = Self::new(self.source.clone(), self.starts.clone(), Arc::default(), self.stitch_unit)?;
        new.order.expect_like(&self.order);
        Ok(Self { id, tally: self.tally.sibling(), ..new })
    }

    /// Its free memory, for moving that about.
    #[inline(always)]
    pub(super) fn parts(&mut self) -> Parts<'_> {
        let Self { fit, fronts, order, territory, source, .. } = self;
        Parts { fit, fronts, order, territory, source }
    }

    pub(super) fn tally(&self) -> &Tally {
        &self.tally
    }

    pub(super) fn views(&self) -> &Views {
        &self.views
    }

    pub(super) fn stitch_unit(&self) -> Option<usize> {
        self.stitch_unit
    }
}

/// Making blocks.
impl Blocks {
    /// A block from the front's slabs or cache, for any but a scope's.
    #[inline(always)]
    pub(in crate::stream) fn take(&mut self, front: FrontId, size: usize, align: usize) -> Option<NonZeroUsize> {
        let last = last_byte(size.max(1), align, UNIT - 1)?;
        if last < SPAN {
            return self.take_small(front, Class::of(last));
        } else if align > UNIT || last >= MAX_SIZE || !self.fit.has_spare() {
            return None;
        }
        let (size, zone) = (last + 1, Zone::of(last + 1));
        let Some(hole) = self.fit.find(self.fronts[front].lane(zone), size) else {
            return self.take_view(front, front, size, UNIT).ok()?.and_then(NonZeroUsize::new);
        };
        let node = self.fit.take_front(hole, size);
        NonZeroUsize::new(self.issue(front, Kind::Node(node, zone), Block::new(self.fit[node].address, size)))
    }

    #[inline(always)]
    pub(super) fn take_small(&mut self, front: FrontId, class: Class) -> Option<NonZeroUsize> {
        let front = &mut self.fronts[front];
        let block = front.take(class)?;
        front.count_in();
        self.tally.add(block.size);
        NonZeroUsize::new(block.address)
    }

    /// Serves a large block by a cached view over the holes of `cache`.
    #[inline(never)]
    fn take_view(&mut self, front: FrontId, cache: FrontId, size: usize, align: usize) -> Result<Option<usize>> {
        let Some(unit) = self.stitch_unit.filter(|_| Zone::of(size) == Zone::Large) else { return Ok(None) };
        let view = self.views.claim(&mut self.fit, self.fronts[cache].lane(Zone::Large), (size, align), unit)?;
        Ok(view.map(|view| self.issue(front, Kind::View(view), self.views.block(view))))
    }

    /// Serves the block from a hole of `cache`, or by a cached view over its holes.
    pub(super) fn take_from(
        &mut self,
        front: FrontId,
        cache: FrontId,
        want: Want,
        unit: Option<usize>,
    ) -> Result<Option<usize>> {
        let Some((hole, address)) = self.fit.search(self.fronts[cache].lane(want.zone), want.size, want.align) else {
            return if unit.is_some() { self.take_view(front, cache, want.size, want.align) } else { Ok(None) };
        };
        self.fit.prepare(3)?;
        self.starts.prepare(Zone::of(want.size), address, want.size)?;
        let node = self.fit.take(hole, address, want.size);
        let Some(class) = want.class else {
            return Ok(Some(self.issue(front, Kind::Node(node, want.zone), Block::new(address, want.size))));
        };
        let slab = self.fronts[front].add_slab(class, address, node, want.zone);
        self.set_spans(node, Start::new(self.id, front, Kind::Slab(slab)));
        Ok(self.take_small(front, class).map(NonZeroUsize::get))
    }

    #[inline(always)]
    fn issue(&mut self, front: FrontId, kind: Kind, block: Block) -> usize {
        self.starts.set(block.address, block.size, Start::new(self.id, front, kind));
        self.fronts[front].count_in();
        self.tally.add(block.size);
        block.address
    }

    /// Takes the first `size` bytes of these runs out of their holes, for a view that is yet to be mapped.
    pub(super) fn begin_stitch(
        &mut self,
        front: FrontId,
        chosen: Vec<(Range<usize>, NodeId)>,
        size: usize,
    ) -> Result<Stitch> {
        self.fit.prepare(2 * chosen.len() + 1)?;
        let (runs, holes): (Vec<_>, Vec<_>) = chosen.into_iter().unzip();
        let pieces =
            prefix(&runs, size).zip(holes).map(|(run, hole)| self.fit.take(hole, run.start, run.len())).collect();
        // The front must not be closed meanwhile.
        self.fronts[front].count_in();
        Ok(Stitch { front, runs, pieces, size })
    }

    /// Makes the block live at the address of its view or, with none, gives its bytes back.
    pub(in crate::stream) fn finish_stitch(
        &mut self,
        Stitch { front, runs, pieces, size }: Stitch,
        address: Option<usize>,
    ) {
        self.fronts[front].count_out();
        let Some(address) = address else {
            for piece in pieces {
                let tag = self.fit[piece].tag;
                self.fronts.give(&mut self.fit, front, Zone::Large, piece, tag);
            }
            return;
        };
        let view = self.views.insert(address, runs, pieces, size);
        self.issue(front, Kind::View(view), Block::new(address, size));
    }
}

/// Giving blocks back.
impl Blocks {
    #[inline(always)]
    fn find(&self, address: usize, marked: bool) -> Option<Found> {
        let start = self.starts.get(address).filter(|start| start.domain() == self.id)?;
        let (front, is_like) = (start.front(), |at| at == address && start.is_marked() == marked);
        let (place, size) = match start.kind()? {
            Kind::Node(node, zone) => {
                is_like(self.fit[node].address).then(|| (Place::Node(node, zone), self.fit[node].size))?
            }
            Kind::Slab(slab) => {
                self.fronts[front].find(slab, address, marked).map(|(slot, size)| (Place::Slot(slot), size))?
            }
            Kind::View(view) => {
                is_like(self.views.block(view).address).then(|| (Place::View(view), self.views.block(view).size))?
            }
        };
        Some(Found { address, size, front, place })
    }

    /// Gives a block to its own front.
    #[inline(always)]
    fn give(&mut self, block: Found, tag: Pending) {
        self.give_to(block, (block.front, block.front), tag);
    }

    /// Gives a block that `by` has freed to the cache of `to`. A small one always goes back to its slab.
    #[inline(always)]
    fn give_to(&mut self, block: Found, (by, to): (FrontId, FrontId), tag: Pending) {
        self.tally.remove(block.size);
        self.fronts[block.front].count_out();
        match block.place {
            Place::Slot(slot) => {
                if let Some((node, zone)) = self.fronts[block.front].put(slot) {
                    self.give_slab(block.front, node, zone);
                }
            }
            Place::Node(node, zone) => {
                self.starts.set(block.address, block.size, Start::NONE);
                self.fronts.give(&mut self.fit, to, zone, node, tag);
            }
            Place::View(view) => self.give_view(block, view, (by, to), tag),
        }
    }

    #[inline(never)]
    fn give_view(&mut self, block: Found, view: ViewId, (by, to): (FrontId, FrontId), tag: Pending) {
        self.starts.set(block.address, block.size, Start::NONE);
        let last_use = LastUse { work: [block.front, by].map(|front| self.order.all_of(front)), epoch: tag.epoch };
        for piece in self.views.vacate(view, last_use) {
            self.fronts.give(&mut self.fit, to, Zone::Large, piece, tag);
        }
    }

    /// Gives the node of an empty slab to its front's cache.
    #[inline(never)]
    fn give_slab(&mut self, front: FrontId, node: NodeId, zone: Zone) {
        self.set_spans(node, Start::NONE);
        let tag = self.last_tag(front);
        self.fronts.give(&mut self.fit, front, zone, node, tag);
    }

    pub(super) fn remove_empty_slabs(&mut self, front: FrontId) {
        self.fronts[front].remove_empty_slabs().into_iter().for_each(|(node, zone)| self.give_slab(front, node, zone));
    }

    /// A tag that covers all that a front has freed or waited for.
    fn last_tag(&self, front: FrontId) -> Pending {
        match self.fronts[front].role() {
            Role::Stream => Pending { tick: self.order.all_of(front).until, ..Pending::default() },
            role if role.is_client() => Pending { epoch: self.fronts[front].freed_in(), ..Pending::default() },
            _ => Pending::default(),
        }
    }

    fn set_spans(&self, node: NodeId, start: Start) {
        (self.fit[node].address..self.fit[node].end())
            .step_by(SPAN)
            .for_each(|span| self.starts.set(span, SPAN, start));
    }

    /// Notes an owner-stream free to a client's front, and gives its tag.
    #[inline(always)]
    pub(super) fn stamp(&mut self, front: FrontId) -> Pending {
        let epoch = self.source.epochs.stamp();
        self.fronts[front].note_free_in(epoch);
        Pending { epoch, ..Pending::default() }
    }

    /// A stream-ordered free on an attached stream, of one of that stream's own blocks.
    #[inline(always)]
    pub(super) fn put_on(&mut self, front: FrontId, address: usize) -> bool {
        let Some(block) = self.find(address, false).filter(|block| block.front == front) else { return false };
        let tick = self.order.tick(front);
        self.give(block, Pending { tick, ..Pending::default() });
        true
    }

    /// The same on a bare stream, which needs an event now.
    #[inline(always)]
    pub(super) fn put_on_bare(&mut self, front: FrontId, stream: Stream, address: usize) -> bool {
        let Some(block) = self.find(address, false).filter(|block| block.front == front) else { return false };
        let tick = self.order.record(front, stream).map(|()| self.order.tick(front));
        tick.map(|tick| self.give(block, Pending { tick, ..Pending::default() })).is_ok()
    }

    /// A free that needs no tag, of one of the front's own blocks: the host's, or a scope's in its capture.
    #[inline(always)]
    pub(in crate::stream) fn put(&mut self, front: FrontId, address: usize) -> bool {
        let block = self.find(address, false).filter(|block| block.front == front);
        block.map(|block| self.give(block, Pending::default())).is_some()
    }

    /// A free of a client's block, unless it is an elder and a capture is near.
    #[inline(always)]
    pub(in crate::stream) fn put_owned(&mut self, address: usize) -> bool {
        let Some(block) = self.find(address, false) else { return false };
        let front = &self.fronts[block.front];
        let is_elder = front.is_retired() && front.role().is_scope();
        let is_free_to_go = front.role().is_client() && !(is_elder && self.order.expects_captures());
        if is_free_to_go {
            let tag = self.stamp(block.front);
            self.give(block, tag);
        }
        is_free_to_go
    }

    /// A free with no work pending on the block. The work that its stream took it behind may still be.
    pub(in crate::stream) fn free(&mut self, address: usize) -> Option<()> {
        let block = self.find(address, false)?;
        let tag = self.idle_tag(block.front);
        self.give(block, tag);
        Some(())
    }

    fn idle_tag(&mut self, front: FrontId) -> Pending {
        if self.fronts[front].role().is_client() { self.stamp(front) } else { self.last_tag(front) }
    }

    /// The front of a block, and whether the block is in a slab.
    #[inline]
    pub(super) fn front_at(&self, address: usize, marked: bool) -> Option<(FrontId, bool)> {
        self.find(address, marked).map(|block| (block.front, matches!(block.place, Place::Slot(_))))
    }

    /// A stream-ordered free by the stream of `by`, whose last tick it is, to the cache of `to`.
    #[inline]
    pub(super) fn put_for(&mut self, address: usize, by: FrontId, to: FrontId) {
        let tag = Pending { tick: self.order.all_of(by).until, ..Pending::default() };
        self.find(address, false).into_iter().for_each(|block| self.give_to(block, (by, to), tag));
    }

    pub(in crate::stream) fn mark(&mut self, address: usize, marked: bool) -> Option<usize> {
        let block = self.find(address, !marked)?;
        match block.place {
            Place::Slot(slot) => self.fronts[block.front].flip_mark(slot),
            _ => self.starts.set(address, block.size, self.starts.get(address)?.with_mark_flipped()),
        }
        Some(block.size)
    }

    /// Whether a marked block is a client's.
    pub(in crate::stream) fn is_owned(&self, address: usize) -> bool {
        self.find(address, true).is_some_and(|block| self.fronts[block.front].role().is_client())
    }
}

/// Resizing blocks. Where a call has a stream, the block is that stream's own. Otherwise no work is pending on it.
impl Blocks {
    /// An unmarked block of the large zone that is no scope's.
    pub(super) fn body(&self, address: usize) -> Option<Body> {
        let block = self
            .find(address, false)
            .filter(|block| block.size > SMALL && !self.fronts[block.front].role().is_scope())?;
        let (runs, node) = match block.place {
            Place::Node(node, Zone::Large) => (Vec::from_iter(Some(address..address + block.size)), Some(node)),
            Place::View(view) => {
                (self.views.pieces(view).map(|piece| piece.address..piece.address + piece.size).collect(), None)
            }
            _ => return None,
        };
        Some(Body { front: block.front, runs, node })
    }

    /// The tag for what a block parts with.
    fn parting_tag(&mut self, front: FrontId, stream: Option<Stream>) -> Result<Pending> {
        let Some(stream) = stream else { return Ok(self.idle_tag(front)) };
        self.order.record(front, stream).map(|()| Pending { tick: self.order.tick(front), ..Pending::default() })
    }

    /// Ends a large block, frees all past its first `keep` bytes, and gives the nodes of those. It needs one spare node.
    fn truncate(&mut self, block: Found, mut keep: usize, tag: Pending) -> Vec<NodeId> {
        self.tally.remove(block.size);
        self.fronts[block.front].count_out();
        self.starts.set(block.address, block.size, Start::NONE);
        let last_use = LastUse { work: [self.order.all_of(block.front); 2], epoch: tag.epoch };
        let mut nodes = match block.place {
            Place::View(view) => self.views.vacate(view, last_use).collect(),
            Place::Node(node, _) => vec![node],
            Place::Slot(_) => Vec::new(),
        };
        let mut kept = Vec::new();
        while let Some(node) = nodes.pop() {
            let (size, wanted) = (self.fit[node].size, keep);
            keep -= size.min(wanted);
            kept.extend((wanted > 0).then(|| if wanted < size { self.fit.split(node, wanted) } else { node }));
            (wanted < size).then(|| self.fronts.give(&mut self.fit, block.front, Zone::Large, node, tag));
        }
        kept
    }

    /// Frees the end of a body, if that is worth it, and says whether it has.
    pub(super) fn shrink(&mut self, address: usize, size: usize, stream: Option<Stream>) -> Result<bool> {
        let size = size.max(SMALL + UNIT);
        let Some(block) = self.find(address, false).filter(|block| block.size >= 2 * SMALL + size) else {
            return Ok(false);
        };
        self.fit.prepare(1)?;
        let tag = self.parting_tag(block.front, stream)?;
        let kept = self.truncate(block, size, tag);
        let kind = match block.place {
            Place::View(view) => Kind::View(self.views.occupy(view, kept, size)),
            _ => Kind::Node(kept[0], Zone::Large),
        };
        self.issue(block.front, kind, Block::new(address, size));
        Ok(true)
    }

    /// Extends a body that is one node over the front of the hole above it.
    pub(super) fn extend(&mut self, address: usize, size: usize) -> Result<()> {
        let Some(block @ Found { place: Place::Node(node, zone), .. }) = self.find(address, false) else {
            return Err(not_live(address));
        };
        self.fit.prepare(1)?;
        self.truncate(block, block.size, Pending::default());
        let whole = self.fit.take_front(self.fit[node].above, size - block.size);
        self.fit.extend_down(whole);
        self.issue(block.front, Kind::Node(whole, zone), Block::new(address, size));
        Ok(())
    }

    /// Takes what a body adds. If the remap fails, that goes to the cache of `taker`.
    pub(super) fn begin_remap(
        &mut self,
        address: usize,
        body: Body,
        taker: FrontId,
        kept: usize,
        added: Vec<(Range<usize>, NodeId)>,
        size: usize,
    ) -> Result<Remap> {
        let added = self.begin_stitch(taker, added, size - kept)?;
        let runs = prefix(&body.runs, kept).chain(added.runs.iter().cloned()).collect();
        Ok(Remap { old: Block::new(address, total(&body.runs)), kept, runs, added })
    }

    /// Moves the block to its new view, if that is mapped and has its tail. Gives its address, and a view to unmap.
    pub(in crate::stream) fn finish_remap(
        &mut self,
        Remap { old, kept, runs, added }: Remap,
        view: Option<usize>,
        copied: Result<usize>,
        stream: Option<Stream>,
    ) -> (Result<usize>, Option<Cut>) {
        let ready = copied.and_then(|address| {
            let block = self.find(old.address, false).ok_or_else(|| not_live(old.address))?;
            self.fit.prepare(1).and_then(|()| Ok((address, block, self.parting_tag(block.front, stream)?)))
        });
        let (outcome, unused) = match ready {
            Ok((address, block, tag)) => {
                let (pieces, size) = ([self.truncate(block, kept, tag), added.pieces].concat(), kept + added.size);
                self.fronts[added.front].count_out();
                let new = self.views.insert(address, runs, pieces, size);
                self.issue(block.front, Kind::View(new), Block::new(address, size));
                (Ok(address), if let Place::View(old) = block.place { Some(old) } else { None })
            }
            Err(error) => (Err(error), self.abandon_remap(runs, added, view, stream)),
        };
        let is_done = |last: LastUse| last.epoch <= self.source.epochs.cleared() && self.order.is_done(last.work[0]);
        (outcome, unused.filter(|&view| is_done(self.views.last_use(view))).map(|view| self.views.evict(view)))
    }

    /// Gives back what was added. The copy to it may be pending, so it stays taken if no event can say when that is done.
    fn abandon_remap(
        &mut self,
        runs: Vec<Range<usize>>,
        added: Stitch,
        view: Option<usize>,
        stream: Option<Stream>,
    ) -> Option<ViewId> {
        let (front, stream) = (added.front, stream.filter(|_| view.is_some()));
        let tag = self.parting_tag(front, stream).ok()?;
        added.pieces.iter().for_each(|&piece| self.fit[piece].tag = tag.merge(self.fit[piece].tag));
        self.finish_stitch(added, None);
        let view = self.views.insert(view?, runs, Vec::new(), 0);
        self.views.vacate(view, LastUse { work: [self.order.all_of(front); 2], epoch: tag.epoch }).for_each(drop);
        Some(view)
    }
}

/// Pages and views that come and go.
impl Blocks {
    /// Adds a run to a front's cache.
    pub(super) fn receive(&mut self, run: &Run, to: FrontId) -> Result<()> {
        let node = self.territory.receive(&mut self.fit, run)?;
        self.fronts.give(&mut self.fit, to, run.zone, node, Pending::default());
        Ok(())
    }

    /// Parts with whole pages or chunks of the host's cache, until `bytes` are gone.
    pub(in crate::stream) fn surrender(&mut self, zone: Zone, bytes: usize, effort: Effort) -> Result<Vec<Run>> {
        let mut holes: Vec<_> =
            self.fit.largest_first(self.fronts[FrontId::HOST].lane(zone)).take(effort.holes()).collect();
        if effort == Effort::Utmost {
            holes.sort_unstable_by_key(|&hole| std::cmp::Reverse(self.fit[hole].address));
        }
        // Once this has succeeded nothing below fails, and so no run is lost.
        self.fit.prepare(2 * holes.len())?;
        let (mut runs, mut rest) = (Vec::new(), bytes);
        for hole in holes {
            if rest > 0
                && let Some(run) = self.territory.surrender(&mut self.fit, zone, hole, rest)?
            {
                rest = rest.saturating_sub(run.range.len());
                runs.push(run);
            }
        }
        Ok(runs)
    }

    /// The bytes in the host's cache.
    pub(in crate::stream) fn clean_bytes(&self, zone: Zone) -> usize {
        self.fit.bytes(self.fronts[FrontId::HOST].lane(zone))
    }

    /// Views to unmap: a few of the least recently used whose work is done, or all of those.
    ///
    /// With `may_record`, a client sees that it will be known when a view is cleared, if its setting allows that.
    pub(in crate::stream) fn evictions(&mut self, effort: Effort, may_record: bool) -> Result<Vec<Cut>> {
        let (among, most) = match effort {
            Effort::Bounded => (policy::VIEWS_PER_CALL, policy::EVICTIONS_PER_CALL),
            Effort::Utmost => (usize::MAX, usize::MAX),
        };
        let (source, mut cuts) = (&self.source, Vec::new());
        for (view, LastUse { work, epoch }) in self.views.idle(among).into_iter().take(most) {
            if epoch > source.epochs.cleared() && may_record && source.reuse != OwnerStreamReuse::WhenFull {
                source.clearing()?.map(|clearing| source.epochs.cover(epoch, clearing)).transpose()?;
            }
            if epoch <= source.epochs.cleared()
                && self.order.ask_if_done(work[0])?
                && self.order.ask_if_done(work[1])?
            {
                cuts.push(self.views.evict(view));
            }
        }
        Ok(cuts)
    }

    /// The cuts that must be made before these sorted ranges, which no domain has any more, are released.
    pub(in crate::stream) fn cuts(&self, gone: &[Range<usize>]) -> Vec<Cut> {
        self.views.cuts(gone)
    }

    pub(in crate::stream) fn note_cut(&mut self, cut: &Cut) {
        self.views.shorten(cut);
    }
}

/// Looking inside.
impl Blocks {
    /// The live blocks of a node or view that starts at `address`.
    fn blocks_from(&self, address: usize) -> Vec<Block> {
        match self.starts.get(address).filter(|start| start.domain() == self.id).map(|start| (start, start.kind())) {
            Some((start, Some(Kind::Slab(slab)))) => self.fronts[start.front()].blocks_of(slab).collect(),
            Some((start, Some(_))) => {
                Vec::from_iter(self.find(address, start.is_marked()).map(|block| Block::new(address, block.size)))
            }
            _ => Vec::new(),
        }
    }

    fn taken_nodes(&self) -> impl Iterator<Item = Block> {
        let taken = self.fit.ids().filter(|&node| self.fit.is_taken(node));
        taken.map(|node| Block::new(self.fit[node].address, self.fit[node].size))
    }

    /// A block's start is found at once, and an interior address by a walk over the nodes.
    pub(in crate::stream) fn block_at(&self, address: usize) -> Option<Block> {
        if let Some(block) = self.find(address, false) {
            return Some(Block::new(address, block.size));
        }
        let holds = |block: &Block| block.contains(address);
        let in_nodes = self.taken_nodes().filter(holds).flat_map(|node| self.blocks_from(node.address));
        self.views.blocks().chain(in_nodes).find(holds)
    }

    pub(in crate::stream) fn all(&self) -> Vec<Block> {
        self.taken_nodes().flat_map(|node| self.blocks_from(node.address)).chain(self.views.blocks()).collect()
    }

    /// The bytes whose contents a sleep must keep. They may overlap. A scope's free bytes can hold data between replays.
    pub(in crate::stream) fn precious(&self) -> Vec<Block> {
        let is_scope = |front: &FrontId| self.fronts[*front].role().is_scope();
        let is_scopes_slab = |node: &Block| {
            let start = self.starts.get(node.address).filter(|start| start.domain() == self.id);
            start.is_some_and(|start| matches!(start.kind(), Some(Kind::Slab(_))) && is_scope(&start.front()))
        };
        let lanes = self
            .fronts
            .ids()
            .filter(is_scope)
            .flat_map(|front| Zone::ALL.map(|zone| self.fronts.own_lane(front, zone)));
        let holes = lanes
            .flat_map(|lane| self.fit.largest_first(lane))
            .map(|hole| Block::new(self.fit[hole].address, self.fit[hole].size));
        self.all().into_iter().chain(holes).chain(self.taken_nodes().filter(is_scopes_slab)).collect()
    }

    /// The heap's bytes under a stitched block.
    pub(in crate::stream) fn pieces(&self, address: usize) -> Vec<Block> {
        match [false, true].into_iter().find_map(|marked| self.find(address, marked)) {
            Some(Found { place: Place::View(view), .. }) => self.views.pieces(view).collect(),
            _ => Vec::new(),
        }
    }

    /// Counts every allocation and free, and so measures how busy the domain is.
    pub(in crate::stream) fn calls(&self) -> u64 {
        self.tally.calls()
    }

    pub(in crate::stream) fn reset_peak(&mut self) {
        self.tally.reset_peak();
    }

    /// Adds its share.
    pub(super) fn count(&self, sum: &mut Figures) {
        for (front, zone) in self.fronts.ids().flat_map(|front| Zone::ALL.map(|zone| (front, zone))) {
            let (role, lane) = (self.fronts[front].role(), self.fronts.own_lane(front, zone));
            if role.is_scope() {
                sum.scope_free_bytes += self.fit.bytes(lane);
            } else if !self.fronts[front].is_retired() {
                sum.largest_free_bytes = sum.largest_free_bytes.max(self.fit.largest(lane));
            }
            sum.owner_free_bytes += if role == Role::Client { self.fit.bytes(lane) } else { 0 };
        }
        sum.live_bytes += self.tally.bytes();
        sum.live_blocks += self.tally.blocks();
        sum.peak_live_bytes = sum.peak_live_bytes.max(self.tally.peak());
        sum.metadata_bytes += self.fit.metadata_bytes() + self.fronts.metadata_bytes() + self.views.metadata_bytes();
        let (views_made, stitched_blocks) = self.views.counts();
        sum.views += self.views.len();
        sum.views_made += views_made;
        sum.stitched_blocks += stitched_blocks;
    }

    /// Checks every part, and that the tally counts exactly the blocks that can be found.
    pub(super) fn validate(&self) {
        self.fit.validate();
        self.fronts.validate(&self.fit);
        self.order.validate();
        self.territory.validate(&self.fit);
        self.views.validate(&self.fit);
        let blocks = self.all();
        assert_eq!(
            (blocks.len(), blocks.iter().map(|block| block.size).sum()),
            (self.tally.blocks(), self.tally.bytes())
        );
        let mut clean =
            Zone::ALL.into_iter().flat_map(|zone| self.fit.largest_first(self.fronts[FrontId::HOST].lane(zone)));
        assert!(clean.all(|hole| self.fit[hole].tag == Pending::default()), "the host's cache has work pending");
    }
}
