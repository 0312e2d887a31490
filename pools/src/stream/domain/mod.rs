//! A domain: whole pages, the fit over them, their views, and the fronts of the streams that share them.
//!
//! It runs under one lock, and makes no driver call for memory. Where it needs one, it gives its caller an [`Errand`].
//!
//! `blocks` has the fast paths, `callers` finds fronts, and `exchange` moves holes between them. This file puts those
//! in order: a block comes from its own cache, from another's, from a view, and only then from new memory.

mod blocks;
mod callers;
mod directory;
mod exchange;
mod fronts;
mod order;
mod parts;
mod regrow;
mod scopes;
mod stalls;
mod stitch;
mod tally;
mod territory;
#[cfg(test)]
mod tests;
mod views;
mod want;

pub(super) use blocks::{Figures, Remap};
pub(super) use order::streams_of;
pub(super) use tally::Total;
pub(super) use want::{Caller, Effort, Want};

use super::front::Role;
use super::policy::{self, Bargain};
use super::starts::Starts;
use super::terms::{DomainId, FrontId, Growth, Outlook, Run, UNIT, Zone, Zoned, total};
use crate::inside::Stranded;
use crate::params::Values;
use crate::source::Source;
use crate::strategy::Request;
use crate::{Client, Contract, OwnerStreamReuse, Scope};
use blocks::{Blocks, Stitch};
use callers::Callers;
use exchange::Exchange;
use regrow::Plan;
use std::num::NonZeroUsize;
use std::sync::Arc;
use stitch::FreeRuns;
use umpool_providers::{Event, Result, Stream};
use want::Taker;

/// What must be done, with the lock released, before a block can be placed.
pub(super) enum Errand {
    Grow(Growth),
    /// Map these runs, and tell `finish_stitch`.
    Map(Stitch),
    /// Make the cuts of `evictions`.
    Evict,
    /// Give these empty chunks back.
    Shed(Vec<Run>),
}

/// How far a block has come in changing its size.
pub(super) enum Regrowth {
    Impossible,
    Done,
    Grow(Growth),
    /// Map its runs, copy its tail, and tell `finish_remap`.
    Map(Remap),
}

pub(super) type Placed = std::result::Result<usize, Errand>;

pub(super) struct Domain {
    blocks: Blocks,
    callers: Callers,
    exchange: Exchange,
    max_views: u32,
}

impl Domain {
    /// `unit` is that of pages, unless the pool grows by chunks.
    pub(super) fn new(
        source: Arc<Source>,
        starts: Arc<Starts>,
        total: Arc<Total>,
        values: &Values,
        unit: Option<usize>,
    ) -> Result<Self> {
        let (exchange, unit) = (Exchange::new(&source, values), unit.filter(|_| values.stitch && values.max_views > 0));
        let blocks = Blocks::new(source, starts, total, unit)?;
        Self { blocks, callers: Callers::default(), exchange, max_views: values.max_views }.with_fixed_fronts()
    }

    /// An empty domain that knows the same attached streams and announced captures.
    pub(super) fn sibling(&mut self, id: DomainId) -> Result<Self> {
        let (blocks, callers, exchange) = (self.blocks.sibling(id)?, self.callers.sibling(), self.exchange.sibling());
        Self { blocks, callers, exchange, max_views: self.max_views }.with_fixed_fronts()
    }

    fn with_fixed_fronts(mut self) -> Result<Self> {
        for _ in [FrontId::HOST, FrontId::COMMON] {
            callers::open((self.blocks.parts(), &mut self.exchange), Role::Host, None, None)?;
        }
        Ok(self)
    }

    #[inline(always)]
    pub(super) fn blocks(&mut self) -> &mut Blocks {
        &mut self.blocks
    }

    /// The fast path of an allocation on a stream. On an attached one it calls no driver.
    #[inline(always)]
    pub(super) fn take_on(
        &mut self,
        size: usize,
        align: usize,
        stream: Stream,
        client: Option<Client>,
    ) -> Option<NonZeroUsize> {
        match self.callers.quickly(self.blocks.parts(), stream, client) {
            Some(front) => self.blocks.take(front, size, align),
            None => self.take_on_bare(size, align, stream, client),
        }
    }

    /// The fast path of a stream-ordered free, on the same terms.
    #[inline(always)]
    pub(super) fn put_on(&mut self, address: usize, stream: Stream) -> bool {
        match self.callers.quickly(self.blocks.parts(), stream, None) {
            Some(front) => self.blocks.put_on(front, address),
            None => self.put_on_bare(address, stream),
        }
    }

    #[inline(always)]
    fn bare_front(&mut self, stream: Stream, client: Option<Client>) -> Option<FrontId> {
        self.callers.by_asking(self.blocks.parts(), stream, client)
    }

    #[inline(never)]
    fn take_on_bare(
        &mut self,
        size: usize,
        align: usize,
        stream: Stream,
        client: Option<Client>,
    ) -> Option<NonZeroUsize> {
        self.bare_front(stream, client).and_then(|front| self.blocks.take(front, size, align))
    }

    #[inline(never)]
    fn put_on_bare(&mut self, address: usize, stream: Stream) -> bool {
        self.bare_front(stream, None).is_some_and(|front| self.blocks.put_on_bare(front, stream, address))
    }

    fn front_of(&mut self, caller: Option<Caller<'_>>) -> Result<FrontId> {
        caller.map_or(Ok(FrontId::HOST), |caller| self.callers.front_of(&mut self.blocks, &mut self.exchange, caller))
    }

    #[inline]
    fn role_of(&mut self, front: FrontId) -> Role {
        self.blocks.parts().fronts[front].role()
    }
}

/// Allocation.
impl Domain {
    /// Places a block, after it has added `runs` to its memory. An error leaves in `runs` those that it has not.
    pub(super) fn place(
        &mut self,
        caller: Option<Caller<'_>>,
        want: Want,
        runs: &mut Vec<Run>,
        outlook: &impl Outlook,
    ) -> Result<Placed> {
        let front = self.front_of(caller)?;
        let role = self.role_of(front);
        while let Some(run) = runs.last() {
            self.blocks.receive(run, if role.is_scope() { FrontId::HOST } else { front })?;
            runs.pop();
        }
        if let Some(address) = want.class.and_then(|class| self.blocks.take_small(front, class)) {
            return Ok(Ok(address.get()));
        }
        // A graph would keep a view mapped for its whole life, so scopes do not stitch.
        let unit = self.blocks.stitch_unit().filter(|&unit| want.may_stitch && want.align <= unit && !role.is_scope());
        let (stream, peak_live) =
            (caller.map_or(Stream::DEFAULT, |caller| caller.stream), self.blocks.tally().most_ever(want.size));
        let placed = match self.blocks.take_from(front, front, want, unit)? {
            Some(address) => Ok(address),
            None => self.place_after_a_miss(Taker { front, stream, want, unit, peak_live }, outlook)?,
        };
        // A client that is alone keeps what it has gathered, and so packs its blocks as tightly as a stream does.
        if role == Role::Client && self.callers.has_several_clients() && matches!(placed, Ok(_) | Err(Errand::Map(_))) {
            // A client's track has no work to ask about, so this cannot fail.
            let _ = self.exchange.reclaim_from(&mut self.blocks.parts(), front, want.zone, want.effort.holes());
        }
        Ok(placed)
    }

    fn place_after_a_miss(&mut self, taker: Taker, outlook: &impl Outlook) -> Result<Placed> {
        let Taker { front, want, unit, .. } = taker;
        let taker = Taker { unit: unit.filter(|_| want.may_evict || self.view_load(outlook) < 1.0), ..taker };
        self.collect(want.effort)?;
        let cache = self.exchange.gather(&mut self.blocks.parts(), taker)?;
        let (mut address, parts) = (self.blocks.take_from(front, cache, want, unit)?, self.blocks.parts());
        let (small, owned) = (parts.bytes(cache, Zone::Small), parts.territory.bytes());
        if address.is_none() && want.zone == Zone::Large && policy::may_use_small_pages(small, want.size, owned) {
            address = self.blocks.take_from(front, cache, Want { zone: Zone::Small, ..want }, None)?;
        }
        address.map_or_else(|| self.errand(taker, cache, outlook).map(Err), |address| Ok(Ok(address)))
    }

    /// Learns which scopes are gone, and which frees are cleared.
    fn collect(&mut self, effort: Effort) -> Result<()> {
        self.callers.close_scopes(&mut self.blocks, effort);
        let source = self.blocks.parts().source;
        if source.reuse == OwnerStreamReuse::WhenFull { Ok(()) } else { source.epochs.poll() }
    }

    /// How near the views are to their bounds, from 0 to 1 and beyond.
    fn view_load(&self, outlook: &impl Outlook) -> f64 {
        outlook.view_load().max(self.blocks.views().len() as f64 / f64::from(self.max_views))
    }

    /// What to ask of the store for a block that nothing in `cache` serves.
    fn errand(&mut self, taker: Taker, cache: FrontId, outlook: &impl Outlook) -> Result<Errand> {
        let (Taker { front, want, peak_live, .. }, is_crowded) = (taker, self.view_load(outlook) >= policy::CROWDED);
        let plain = Growth { zone: want.zone, at: None, bytes: want.size, block: want.size, align: want.align };
        if outlook.granularity().is_none() {
            return self.errand_for_a_chunk(taker, plain);
        }
        let parts = self.blocks.parts();
        let (lane, territory) = (parts.fronts[cache].lane(want.zone), parts.territory);
        let growth = territory.growth(parts.fit, lane, plain, outlook);
        let Some(free) = taker.unit.map(|unit| FreeRuns::of(parts.fit, territory, lane, want, unit)) else {
            return Ok(Errand::Grow(growth));
        };
        let lacking = want.size.saturating_sub(free.bytes());
        let saving = growth.bytes.min(want.size).saturating_sub(lacking);
        let is_short = want.effort == Effort::Utmost || growth.bytes > outlook.room();
        let (owned, is_churning) = (territory.bytes(), outlook.is_churning());
        let bargain = Bargain { growth: growth.bytes, saving, owned, peak_live, is_churning };
        if saving == 0 || !is_short && !policy::is_view_worthwhile(bargain) {
            return Ok(Errand::Grow(growth));
        } else if want.may_evict && is_crowded {
            return Ok(Errand::Evict);
        }
        match free.choose(territory, want.size) {
            Some(chosen) => self.blocks.begin_stitch(front, chosen, want.size).map(Errand::Map),
            None => Ok(Errand::Grow(Growth { bytes: lacking, ..growth })),
        }
    }

    /// Keeps a block that outgrows chunk after chunk from leaving a trail of them. Giving one back waits for the device,
    /// which only a stream-ordered caller outside any capture allows. Any other gets room to grow into.
    fn errand_for_a_chunk(&mut self, Taker { front, want, peak_live, .. }: Taker, plain: Growth) -> Result<Errand> {
        let mut parts = self.blocks.parts();
        if !want.may_shed || !policy::has_outgrown_chunks(parts.territory.bytes() + want.size, peak_live) {
            return Ok(Errand::Grow(plain));
        }
        let may_wait = matches!(parts.fronts[front].role(), Role::Host | Role::Stream)
            && parts.source.contract == Contract::StreamOrdered
            && !parts.order.expects_captures();
        if !may_wait {
            return Ok(Errand::Grow(Growth { block: want.size.next_power_of_two(), ..plain }));
        }
        self.exchange.reclaim(&mut parts, want.zone, want.effort, None)?;
        let outgrown = self.blocks.surrender(want.zone, want.size, want.effort)?;
        Ok(if outgrown.is_empty() { Errand::Grow(plain) } else { Errand::Shed(outgrown) })
    }
}

/// Resizing.
impl Domain {
    /// Takes the next step, after it has added `runs` to its memory. Without an outlook, a block can only shrink.
    /// With a stream, the block must be that stream's own.
    pub(super) fn resize(
        &mut self,
        address: usize,
        request: Request,
        stream: Option<Stream>,
        runs: &mut Vec<Run>,
        outlook: Option<&impl Outlook>,
    ) -> Result<Regrowth> {
        while let Some(run) = runs.last() {
            self.blocks.receive(run, FrontId::HOST)?;
            runs.pop();
        }
        let Some(body) = self.blocks.body(address) else { return Ok(Regrowth::Impossible) };
        let (front, size) = (
            self.front_of(stream.map(|stream| Caller { stream, client: None, scope: None }))?,
            request.size.next_multiple_of(UNIT),
        );
        if stream.is_some() && (front != body.front || front == FrontId::HOST) {
            return Ok(Regrowth::Impossible);
        } else if size <= total(&body.runs) {
            return Ok(if self.blocks.shrink(address, size, stream)? { Regrowth::Done } else { Regrowth::Impossible });
        }
        let Some(outlook) = outlook else { return Ok(Regrowth::Impossible) };
        self.collect(Effort::Bounded)?;
        self.exchange.reclaim(&mut self.blocks.parts(), Zone::Large, Effort::Bounded, None)?;
        let unit = self.blocks.stitch_unit().filter(|&unit| request.align <= unit && self.view_load(outlook) < 1.0);
        let caches = [front, FrontId::HOST];
        let caches = &caches[usize::from(front == FrontId::HOST)..];
        Ok(match regrow::plan(&self.blocks.parts(), (&body, size), caches, unit, outlook) {
            None => Regrowth::Impossible,
            Some(Plan::Grow(growth)) => Regrowth::Grow(growth),
            Some(Plan::Extend) => self.blocks.extend(address, size).map(|()| Regrowth::Done)?,
            Some(Plan::Remap { kept, added }) => {
                Regrowth::Map(self.blocks.begin_remap(address, body, front, kept, added, size)?)
            }
        })
    }
}

/// Frees that no fast path takes.
impl Domain {
    /// A stream-ordered free on any stream. Gives `false` for a block that must wait for an event instead: one that is
    /// not a stream's, a small one of another stream's slab, and in a capture any but that capture's own.
    pub(super) fn free_on(&mut self, address: usize, caller: Caller<'_>) -> Result<bool> {
        if let Some(scope) = caller.scope {
            let newest = self.callers.fronts_in(scope, caller.stream, None).last().copied();
            return Ok(newest.is_some_and(|front| {
                !self.blocks.parts().fronts[front].is_retired() && self.blocks.put(front, address)
            }));
        }
        let block = self.blocks.front_at(address, false).filter(|&(owner, _)| self.role_of(owner) == Role::Stream);
        let Some((owner, is_small)) = block else { return Ok(false) };
        let (front, parts) = (self.front_of(Some(caller))?, self.blocks.parts());
        // The block may never have been used, so the free says nothing of the work that it was taken behind.
        let earlier = parts.order.all_of(owner);
        let is_after = parts.order.is_after(front, earlier);
        if front == FrontId::HOST
            || front != owner && is_small
            || !is_after && !self.exchange.has_room_in_common(parts.order)
        {
            return Ok(false);
        }
        parts.order.record(front, caller.stream)?;
        parts.order.tick(front);
        if !is_after {
            self.exchange.note_common(&parts, &[earlier, parts.order.all_of(front)]);
        }
        self.blocks.put_for(address, front, if is_after { front } else { FrontId::COMMON });
        Ok(true)
    }

    /// Whether a marked block is from an earlier capture in the scope, by a stream-ordered caller on this stream.
    pub(super) fn is_elder(&mut self, address: usize, scope: &Scope, stream: Stream) -> bool {
        self.blocks.front_at(address, true).is_some_and(|(front, _)| {
            self.blocks.parts().fronts[front].is_retired()
                && self.callers.fronts_in(scope, stream, None).contains(&front)
        })
    }
}

/// Giving memory up.
impl Domain {
    /// Parts with up to `bytes` for another domain, of what it has beyond its needs.
    pub(super) fn spare(&mut self, zone: Zone, bytes: usize) -> Result<Vec<Run>> {
        let bytes = bytes.min(policy::surplus(self.blocks.parts().territory.bytes(), self.blocks.tally().bytes()));
        if bytes > 0 {
            self.collect(Effort::Bounded)?;
            self.exchange.reclaim(&mut self.blocks.parts(), zone, Effort::Bounded, None)?;
        }
        self.blocks.surrender(zone, bytes, Effort::Bounded)
    }

    /// Moves all free memory whose work is done to the host's cache, and closes the fronts that have nothing left.
    pub(super) fn sweep(&mut self) -> Result<()> {
        self.collect(Effort::Utmost)?;
        for front in self.blocks.parts().fronts.ids() {
            self.callers.tidy(&mut self.blocks, &mut self.exchange, front, Effort::Utmost)?;
        }
        if cfg!(debug_assertions) {
            self.blocks.validate();
        }
        Ok(())
    }

    /// For when memory is short: streams share everything again, and empty slabs go.
    pub(super) fn tighten(&mut self) {
        self.exchange.join();
        self.blocks.parts().fronts.ids().for_each(|front| self.blocks.remove_empty_slabs(front));
    }

    /// Events that cover every stream-ordered free, as far as captures allow. It also stamps the memory of dead scopes.
    pub(super) fn last_events(&mut self) -> Result<Vec<Arc<dyn Event>>> {
        self.callers.close_scopes(&mut self.blocks, Effort::Utmost);
        self.blocks.parts().order.last_events()
    }
}

/// Streams, captures and statistics.
impl Domain {
    pub(super) fn attach(&mut self, stream: Stream, id: u64) {
        self.callers.attach(self.blocks.parts(), stream, id);
    }

    pub(super) fn detach(&mut self, stream: Stream) -> Result<()> {
        self.callers.detach(self.blocks.parts(), stream)
    }

    pub(super) fn is_announced_on(&mut self, stream: Stream) -> bool {
        self.blocks.parts().order.is_announced_on(stream)
    }

    pub(super) fn begin_capture(&mut self, stream: Stream) -> Result<()> {
        self.callers.begin_capture(self.blocks.parts(), stream)
    }

    pub(super) fn end_capture(&mut self, stream: Stream) {
        self.blocks.parts().order.end_capture(stream);
    }

    /// Makes the scope's live blocks elders, and says whether it can have any.
    pub(super) fn age_scope(&mut self, scope: &Scope) -> bool {
        self.callers.age_scope(&mut self.blocks, scope)
    }

    /// Adds its share.
    pub(super) fn count(&mut self, sum: &mut Figures) {
        self.callers.close_scopes(&mut self.blocks, Effort::Utmost);
        self.blocks.count(sum);
        sum.waits += self.exchange.waits();
        sum.overlaps |= self.exchange.overlaps();
    }

    pub(super) fn count_stranded(&mut self, sum: &mut Zoned<Stranded>) {
        self.blocks.parts().count_stranded(sum);
    }
}
