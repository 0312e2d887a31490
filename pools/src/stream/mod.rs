//! The `stream` pool: stream-ordered good fit, with page stitching. `docs/stream-pool.md` explains it.
//!
//! Its three tiers are `front`, `domain` and `store`. `terms`, `policy` and `starts` lie below them, and `domains` and
//! `errands` join them. `paged` has what needs pages, with `reserved` and `saved`.

mod domain;
mod domains;
mod errands;
mod front;
mod paged;
mod policy;
mod reserved;
mod saved;
mod starts;
mod stash;
mod store;
mod terms;

use crate::inside::{Holding, Stranded};
use crate::params::Values;
use crate::pool::not_live;
use crate::source::Source;
use crate::strategy::{Ordered, Paged, Request, Strategy, Usage};
use crate::{Block, Client, PoolKind, Scope, Stats};
use domain::{Caller, Domain, Figures, Total, streams_of};
use domains::{Domains, Entered, Route};
use errands::{Errands, Turns};
use paged::{Locker, OnPages};
use reserved::Reserved;
use starts::Starts;
use std::num::NonZeroUsize;
use std::sync::Arc;
use store::Store;
use terms::{DomainId, FrontId, Outlook, Zoned};
use umpool_providers::{Error, MemoryKind, Pages, Result, Stream};

#[doc(hidden)]
pub struct StreamOrdered {
    source: Arc<Source>,
    starts: Arc<Starts>,
    is_ordered: bool,
    domains: Domains,
    store: Store,
    total: Arc<Total>,
    turns: Turns,
    reserved: Reserved,
    locker: Locker,
}

impl StreamOrdered {
    pub(crate) fn new(mut source: Source, values: &Values) -> Result<Self> {
        let unit =
            source.provider.pages().map(Pages::granularity).filter(|&unit| values.pages && source.could_hold(unit));
        if unit.is_some() {
            source.end_at_fork();
        } else if source.may_overflow() {
            return Err(Error::setting("overflow", "needs memory that has pages, and a limit of at least one"));
        }
        let (source, starts, total) = (Arc::new(source), Arc::new(Starts::new()?), Arc::<Total>::default());
        Ok(Self {
            // The host does not wait in a stream's order unasked, so the shell holds back memory that it can touch.
            is_ordered: (source.info.memory == MemoryKind::Device || source.reuse_on_stream)
                && source.provider.streams().is_some(),
            domains: Domains::new(
                Domain::new(source.clone(), starts.clone(), total.clone(), values, unit)?,
                source.may_overflow(),
            )?,
            store: Store::new(source.clone(), starts.clone(), values, unit),
            turns: Turns::new(),
            reserved: Reserved::new(),
            locker: Locker::new(),
            source,
            starts,
            total,
        })
    }

    /// A domain, if a fast path may use it.
    #[inline(always)]
    fn quickly(&self, id: DomainId, route: Option<Route>) -> Option<Entered<'_>> {
        if self.source.is_forked() { None } else { self.domains.enter_quickly(id, route) }
    }

    #[inline(always)]
    fn take_for(&self, size: usize, align: usize, stream: Stream, client: Option<Client>) -> Option<NonZeroUsize> {
        let route = (!self.source.is_asleep()).then(|| Route::of(stream))?;
        self.quickly(self.domains.home(route), Some(route))?.take_on(size, align, stream, client)
    }

    /// The domain of the block at `address`, if there is such a block, and any otherwise.
    #[inline(always)]
    fn id_at(&self, address: usize) -> DomainId {
        self.starts.get(address).map_or(DomainId::FIRST, |start| start.domain())
    }

    fn domain_at(&self, address: usize) -> Entered<'_> {
        self.domains.enter(self.id_at(address), None)
    }

    #[inline]
    fn errands(&self) -> Errands<'_> {
        let Self { domains, store, source, total, turns, .. } = self;
        Errands { domains, store, source, total, turns }
    }

    fn figures(&self) -> Figures {
        let (live_bytes, live_blocks) = self.reserved.count();
        let mut sum = Figures { live_bytes, live_blocks, peak_live_bytes: self.total.peak(), ..Figures::default() };
        self.domains.ids().for_each(|id| self.domains.visit(id).count(&mut sum));
        Figures { peak_live_bytes: sum.peak_live_bytes.max(sum.live_bytes), ..sum }
    }
}

impl Strategy for StreamOrdered {
    const KIND: PoolKind = PoolKind::Stream;

    #[inline(always)]
    fn source(&self) -> &Source {
        &self.source
    }

    fn is_locked_by_caller(&self) -> bool {
        self.domains.is_locked_by_caller() || self.turns.is_locked_by_caller()
    }

    #[inline(always)]
    fn take(&self, size: usize, align: usize) -> Option<NonZeroUsize> {
        (!self.source.is_asleep()).then(|| self.quickly(DomainId::FIRST, None))??.blocks().take(
            FrontId::HOST,
            size,
            align,
        )
    }

    #[inline(always)]
    fn put(&self, address: usize) -> bool {
        self.quickly(DomainId::FIRST, None).is_some_and(|mut domain| domain.blocks().put(FrontId::HOST, address))
    }

    #[inline(always)]
    fn take_on(&self, size: usize, align: usize, stream: Stream) -> Option<NonZeroUsize> {
        self.take_for(size, align, stream, None)
    }

    #[inline(always)]
    fn put_on(&self, address: usize, stream: Stream) -> bool {
        // Most blocks are of their stream's domain, and that is known sooner than the block's.
        let route = Route::of(stream);
        self.quickly(self.domains.home(route), Some(route)).is_some_and(|mut domain| domain.put_on(address, stream))
    }

    #[inline(always)]
    fn take_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Option<NonZeroUsize> {
        self.take_for(size, align, stream, Some(client))
    }

    #[inline(always)]
    fn put_owned(&self, address: usize) -> bool {
        self.quickly(self.id_at(address), None).is_some_and(|mut domain| domain.blocks().put_owned(address))
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        self.errands().alloc(None, request)
    }

    fn free(&self, address: usize) -> Result<()> {
        if self.domain_at(address).blocks().free(address).is_some() {
            return Ok(());
        }
        let _turn = self.reserved.has(address).then(|| self.turns.unmapping()).ok_or_else(|| not_live(address))?;
        self.reserved.free(&self.store, address)
    }

    fn resize(&self, address: usize, request: Request) -> Result<Option<usize>> {
        self.errands().resize(self.id_at(address), address, request, None)
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        let size = self.domain_at(address).blocks().mark(address, marked);
        size.or_else(|| self.reserved.mark(address, marked)).ok_or_else(|| not_live(address))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        self.reserved.block_at(address).or_else(|| {
            let likely = self.starts.get(address)?.domain();
            let mut ids = [likely].into_iter().chain(self.domains.ids().filter(|&id| id != likely));
            ids.find_map(|id| self.domains.visit(id).blocks().block_at(address))
        })
    }

    fn blocks(&self) -> Vec<Block> {
        self.domains.ids().flat_map(|id| self.domains.visit(id).blocks().all()).chain(self.reserved.blocks()).collect()
    }

    fn release(&self, keep: usize) -> Result<()> {
        self.errands().release(keep).map(|(released, stranded)| self.store.note_trim(released, stranded))
    }

    fn usage(&self) -> Usage {
        let Figures { live_bytes, live_blocks, largest_free_bytes, .. } = self.figures();
        Usage { live_bytes, live_blocks, largest_free_bytes }
    }

    fn describe(&self, stats: &mut Stats) {
        let figures = self.figures();
        stats.details.extend([
            ("peak_live_bytes", figures.peak_live_bytes as u64),
            ("reserved_address_bytes", self.store.reserved_bytes() as u64),
            ("metadata_bytes", figures.metadata_bytes as u64),
            ("views", figures.views as u64),
            ("views_made", figures.views_made),
            ("stitched_blocks", figures.stitched_blocks),
            ("cross_stream_waits", figures.waits),
            ("stream_groups", 1 + figures.overlaps as u64),
            ("domains", self.domains.ids().filter(|&id| self.domains.is_ordinary(id)).count() as u64),
            ("scope_free_bytes", figures.scope_free_bytes as u64),
            ("owner_free_bytes", figures.owner_free_bytes as u64),
            ("asleep", self.source.is_asleep().into()),
            ("sleeping_bytes", self.sleeping_bytes() as u64),
            ("saved_bytes", self.locker.host_bytes() as u64),
            ("overflow_bytes", self.source.overflowed() as u64),
        ]);
    }

    fn reset_peaks(&self) {
        self.total.reset_peak();
        self.domains.ids().for_each(|id| self.domains.visit(id).blocks().reset_peak());
    }

    fn holdings(&self) -> Vec<Holding> {
        self.store.holdings()
    }

    fn reserves(&self, address: usize) -> bool {
        self.store.reserves(address)
    }

    fn pieces(&self, address: usize) -> Vec<Block> {
        self.domain_at(address).blocks().pieces(address)
    }

    fn stranded(&self) -> Option<[Stranded; 2]> {
        let mut sum = Zoned::default();
        self.domains.ids().for_each(|id| self.domains.visit(id).count_stranded(&mut sum));
        Some(sum.0)
    }

    #[inline]
    fn ordered(&self) -> Option<&dyn Ordered> {
        self.is_ordered.then_some(self)
    }

    fn paged(&self) -> Option<&dyn Paged> {
        self.has_pages().then_some(self)
    }
}

impl OnPages for StreamOrdered {
    fn parts(&self) -> (Errands<'_>, &Reserved, &Locker) {
        (self.errands(), &self.reserved, &self.locker)
    }
}

impl Ordered for StreamOrdered {
    fn alloc_on(
        &self,
        request: Request,
        stream: Stream,
        scope: Option<&Scope>,
        client: Option<Client>,
    ) -> Result<usize> {
        self.errands().alloc(Some(Caller { stream, client, scope }), request)
    }

    fn is_owned(&self, address: usize) -> bool {
        self.domain_at(address).blocks().is_owned(address)
    }

    fn is_elder(&self, address: usize, scope: &Scope, stream: Stream) -> bool {
        self.domain_at(address).is_elder(address, scope, stream)
    }

    fn resize_on(&self, address: usize, request: Request, stream: Stream) -> Result<Option<usize>> {
        self.errands().resize(self.id_at(address), address, request, Some(stream))
    }

    fn has_pages(&self) -> bool {
        self.store.granularity().is_some()
    }

    fn free_on(&self, address: usize, stream: Stream, scope: Option<&Scope>) -> Result<bool> {
        let mut domain = self.domains.enter(self.id_at(address), Some(Route::of(stream)));
        domain.free_on(address, Caller { stream, client: None, scope })
    }

    fn attach(&self, stream: Stream) -> Result<()> {
        let mut known = None;
        self.domains.tell_all(|domain| {
            if known.is_none() && !domain.is_announced_on(stream) {
                // SAFETY: the stream is alive, and neither is capturing nor is about to.
                known = Some(unsafe { streams_of(&*self.source.provider)?.identify(stream) }?);
            }
            known.into_iter().for_each(|id| domain.attach(stream, id));
            Ok(())
        })
    }

    fn detach(&self, stream: Stream) -> Result<()> {
        self.domains.tell_all(|domain| domain.detach(stream))
    }

    fn begin_capture(&self, stream: Stream, scope: &Scope) -> Result<bool> {
        self.domains.tell_all(|domain| domain.begin_capture(stream)).inspect_err(|_| self.end_capture(stream))?;
        Ok(self.domains.visit(DomainId::FIRST).age_scope(scope))
    }

    fn end_capture(&self, stream: Stream) {
        let _ = self.domains.tell_all(|domain| {
            domain.end_capture(stream);
            Ok(())
        });
    }

    fn wait_for_work(&self) -> Result<()> {
        for id in self.domains.ids() {
            let events = self.domains.visit(id).last_events()?;
            events.iter().try_for_each(|event| event.synchronize())?;
        }
        Ok(())
    }
}
