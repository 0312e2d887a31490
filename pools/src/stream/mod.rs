//! The `stream` pool: stream-ordered good fit, with page stitching. `docs/stream-pool.md` explains it.
//!
//! All state is one [`Heap`] under one lock, which is free of cost to a thread that has it to itself.

mod backing;
mod clients;
mod groups;
mod heap;
mod lanes;
mod nursery;
mod order;
mod place;
mod scopes;
mod slabs;
mod stalls;
mod stitch;
mod views;

use crate::params::Values;
use crate::pool::not_live;
use crate::source::Source;
use crate::strategy::{Ordered, Request, Strategy, Usage};
use crate::sync::{Guard, Lock};
use crate::{Block, Client, PoolKind, Scope, Stats};
use heap::Heap;
use order::HOST;
use std::num::NonZeroUsize;
use std::sync::Arc;
use umpool_providers::{Error, MemoryKind, Result, Stream, Streams};

#[doc(hidden)]
pub struct StreamOrdered {
    heap: Lock<Heap>,
    source: Arc<Source>,
}

impl StreamOrdered {
    pub(crate) fn new(mut source: Source, values: &Values) -> Result<Self> {
        let fits_a_page = |pages: &&dyn umpool_providers::Pages| pages.granularity() <= source.room();
        let granularity =
            source.provider.pages().filter(|_| values.pages).filter(fits_a_page).map(|pages| pages.granularity());
        if granularity.is_some() {
            source.end_at_fork();
        }
        let source = Arc::new(source);
        Ok(Self { heap: Lock::new(Heap::new(source.clone(), values, granularity)?), source })
    }

    /// The heap, if a fast path may use it.
    #[inline(always)]
    fn quickly(&self) -> Option<Guard<'_, Heap>> {
        if self.source.is_forked() { None } else { self.heap.lock_unless_mine() }
    }

    fn streams(&self) -> Result<&dyn Streams> {
        self.source.provider.streams().ok_or_else(|| Error::unsupported("this provider has no streams"))
    }
}

impl Strategy for StreamOrdered {
    const KIND: PoolKind = PoolKind::Stream;

    #[inline(always)]
    fn source(&self) -> &Source {
        &self.source
    }

    fn is_locked_by_caller(&self) -> bool {
        self.heap.is_mine()
    }

    #[inline(always)]
    fn take(&self, size: usize, align: usize) -> Option<NonZeroUsize> {
        self.quickly()?.take(HOST, size, align)
    }

    #[inline(always)]
    fn put(&self, address: usize) -> bool {
        self.quickly().is_some_and(|mut heap| heap.put(HOST, address))
    }

    #[inline(always)]
    fn take_on(&self, size: usize, align: usize, stream: Stream) -> Option<NonZeroUsize> {
        let mut heap = self.quickly()?;
        let slot = heap.quick_slot(stream)?;
        heap.take(slot, size, align)
    }

    #[inline(always)]
    fn put_on(&self, address: usize, stream: Stream) -> bool {
        self.quickly().is_some_and(|mut heap| heap.quick_slot(stream).is_some_and(|slot| heap.put(slot, address)))
    }

    #[inline(always)]
    fn take_owned(&self, size: usize, align: usize, stream: Stream, client: Client) -> Option<NonZeroUsize> {
        let mut heap = self.quickly().filter(|heap| !heap.order.expects_captures())?;
        let lane = heap.clients.attached_lane(client, stream)?;
        heap.take(lane, size, align)
    }

    #[inline(always)]
    fn put_owned(&self, address: usize) -> bool {
        self.quickly().is_some_and(|mut heap| heap.put_owned(address))
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        self.heap.lock().alloc(HOST, Stream::DEFAULT, request)
    }

    fn free(&self, address: usize) -> Result<()> {
        self.heap.lock().free(address).ok_or_else(|| not_live(address))
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        self.heap.lock().mark(address, marked).ok_or_else(|| not_live(address))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        self.heap.lock().block_at(address)
    }

    fn blocks(&self) -> Vec<Block> {
        self.heap.lock().blocks()
    }

    fn release(&self, keep: usize) -> Result<()> {
        self.heap.lock().release(keep)
    }

    fn usage(&self) -> Usage {
        self.heap.lock().usage()
    }

    fn describe(&self, stats: &mut Stats) {
        let figures = self.heap.lock().figures();
        stats.details.extend(figures);
    }

    fn reset_peaks(&self) {
        self.heap.lock().reset_peak();
    }

    /// The host does not wait in a stream's order, so memory that it can touch is held back by the shell instead.
    fn ordered(&self) -> Option<&dyn Ordered> {
        (self.source.info.memory == MemoryKind::Device && self.source.provider.streams().is_some()).then_some(self)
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
        let mut heap = self.heap.lock();
        let owner = match (scope, client) {
            (Some(scope), _) => heap.open_scope(scope, stream, client)?,
            (None, Some(client)) => heap.client_lane(client, stream, self.streams()?)?,
            (None, None) => heap.order.slot_of(stream, self.streams()?)?.unwrap_or(HOST),
        };
        heap.alloc(owner, stream, request)
    }

    fn is_owned(&self, address: usize) -> bool {
        let heap = self.heap.lock();
        heap.owner_of(address).is_some_and(|owner| heap.owners[owner as usize].role.is_client())
    }

    fn is_elder(&self, address: usize, scope: &Scope, stream: Stream) -> bool {
        let heap = self.heap.lock();
        heap.elders_owner(scope, stream).is_some_and(|elders| heap.owner_of(address) == Some(elders))
    }

    fn has_pages(&self) -> bool {
        !self.heap.lock().backing.grows_by_chunks()
    }

    fn free_on(&self, address: usize, stream: Stream, scope: Option<&Scope>) -> Result<bool> {
        let mut heap = self.heap.lock();
        match scope {
            Some(scope) => Ok(heap.scope_owner(scope, stream).is_some_and(|owner| heap.put(owner, address))),
            None => heap.free_on(address, stream, self.streams()?),
        }
    }

    fn attach(&self, stream: Stream) -> Result<()> {
        self.heap.lock().order.attach(stream, self.streams()?)
    }

    fn detach(&self, stream: Stream) -> Result<()> {
        let mut heap = self.heap.lock();
        heap.recent = None;
        heap.clients.detach(stream);
        heap.order.detach(stream, self.streams()?)
    }

    fn begin_capture(&self, stream: Stream, scope: &Scope) -> Result<bool> {
        let mut heap = self.heap.lock();
        heap.recent = None;
        let has_elders = heap.age_scope(scope)?;
        heap.order.begin_capture(stream).map(|()| has_elders)
    }

    fn end_capture(&self, stream: Stream) {
        self.heap.lock().order.end_capture(stream);
    }

    fn wait_for_work(&self) -> Result<()> {
        let events = {
            let mut heap = self.heap.lock();
            heap.close_scopes();
            heap.order.last_events()?
        };
        events.iter().try_for_each(|event| event.synchronize())
    }
}
