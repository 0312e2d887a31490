//! Joins the domains to the store: runs their errands with their locks released, and makes room when memory is short.

use super::domain::{Caller, Effort, Errand, Regrowth, Remap, Total, Want};
use super::domains::{Domains, Route};
use super::policy;
use super::store::Store;
use super::terms::{Cut, DomainId, Growth, Run, Zone};
use crate::source::{Source, is_short, or_if_short, pointer};
use crate::strategy::Request;
use crate::sync::{Guard, Lock};
use umpool_providers::{Result, Stream};

/// Locks that may be held across driver calls, since no cached call takes them. They come before any domain's.
pub(super) struct Turns {
    /// Lets one request at a time try its utmost, so that two do not each take half of what is left.
    pressure: Lock<()>,
    /// Keeps a view that one thread is evicting from losing its pages to another's release, or to a sleep.
    unmapping: Lock<()>,
}

impl Turns {
    pub(super) fn new() -> Self {
        Self { pressure: Lock::new(()), unmapping: Lock::new(()) }
    }

    pub(super) fn unmapping(&self) -> Guard<'_, ()> {
        self.unmapping.lock()
    }

    pub(super) fn is_locked_by_caller(&self) -> bool {
        self.pressure.is_mine() || self.unmapping.is_mine()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Errands<'a> {
    pub domains: &'a Domains,
    pub store: &'a Store,
    pub source: &'a Source,
    pub total: &'a Total,
    pub turns: &'a Turns,
}

impl Errands<'_> {
    pub(super) fn alloc(self, caller: Option<Caller<'_>>, request: Request) -> Result<usize> {
        let want = Want::new(request);
        if request.may_overflow {
            return self.place_in(
                DomainId::OVERFLOW,
                None,
                caller,
                Want { effort: Effort::Utmost, may_stitch: false, ..want },
            );
        }
        match self.place(caller, want) {
            Err(error) if is_short(&error) && self.source.could_hold(want.size) => self.insist(caller, want),
            placed => placed,
        }
    }

    /// Tries again after each step that makes room without waiting, cheapest first.
    #[cold]
    fn insist(self, caller: Option<Caller<'_>>, want: Want) -> Result<usize> {
        let (_turn, want) = (self.turns.pressure.lock(), Want { effort: Effort::Utmost, ..want });
        self.source.note_shortage();
        self.domains.join();
        self.domains.ids().for_each(|id| self.domains.visit(id).tighten());
        let placed = or_if_short(self.place(caller, want), |_| {
            self.domains.ids().try_for_each(|id| self.evict(id, Effort::Utmost, false).map(drop))?;
            self.release(0).and_then(|_| self.place(caller, want))
        });
        // What is left is the ends of pages with live blocks, and the other zone has some too.
        or_if_short(placed, |_| self.place(caller, Want { zone: want.zone.other(), may_stitch: false, ..want }))
    }

    #[inline]
    fn place(self, caller: Option<Caller<'_>>, want: Want) -> Result<usize> {
        // A scope must find its memory again, whatever has become of its stream's route.
        let route = caller.filter(|caller| caller.scope.is_none()).map(|caller| Route::of(caller.stream));
        self.place_in(route.map_or(DomainId::FIRST, |route| self.domains.home(route)), route, caller, want)
    }

    #[inline]
    fn place_in(self, id: DomainId, route: Option<Route>, caller: Option<Caller<'_>>, want: Want) -> Result<usize> {
        let mut domain = self.domains.enter(id, route);
        let (placed, calls) = (domain.place(caller, want, &mut Vec::new(), self.store)?, domain.blocks().calls());
        drop(domain);
        // Clients share no memory until it is cleared, so two of them that grow at once lose nothing by that.
        let route =
            route.filter(|_| caller.is_some_and(|caller| caller.client.is_none()) && want.effort == Effort::Bounded);
        placed.or_else(|errand| self.run(errand, (id, route, calls), caller, want))
    }

    #[cold]
    fn run(
        self,
        mut errand: Errand,
        (id, route, mut calls): (DomainId, Option<Route>, u64),
        caller: Option<Caller<'_>>,
        mut want: Want,
    ) -> Result<usize> {
        // Any lock keeps a fork away, so that a child never finds memory between two tiers.
        let (no_fork, mut may_borrow) = (Lock::new(()), true);
        let _no_fork = no_fork.lock();
        let may_record = caller.is_some_and(|caller| caller.client.is_some());
        loop {
            let mut runs = Vec::new();
            match errand {
                Errand::Grow(growth) => {
                    std::mem::take(&mut may_borrow)
                        .then(|| self.borrow(id, growth).map(|found| runs = found))
                        .transpose()?;
                    runs.extend(runs.is_empty().then(|| self.store.grow(id, growth)).transpose()?);
                }
                Errand::Map(stitch) => {
                    let mapped = self.store.map_view(stitch.runs());
                    self.domains
                        .return_to(id, route, calls)
                        .blocks()
                        .finish_stitch(stitch, mapped.as_ref().ok().copied());
                    match mapped {
                        // Older views may have the addresses or mappings that this one lacks.
                        Err(error) if is_short(&error) => {
                            want.may_stitch = self.evict(id, want.effort, may_record)?;
                        }
                        mapped => return mapped,
                    }
                }
                Errand::Evict => self.evict(id, want.effort, may_record).map(|_| want.may_evict = false)?,
                Errand::Shed(chunks) => self.store.release(chunks).map(|()| want.may_shed = false)?,
            }
            let mut domain = self.domains.return_to(id, route, calls);
            let placed = domain.place(caller, want, &mut runs, self.store).inspect_err(|_| self.store.keep(runs));
            calls = domain.blocks().calls();
            match placed? {
                Ok(address) => return Ok(address),
                Err(next) => errand = next,
            }
        }
    }

    /// Changes the size of a block without copying more than its last page, if that is possible, and gives its address.
    /// A stream is not capturing.
    pub(super) fn resize(
        self,
        id: DomainId,
        address: usize,
        request: Request,
        stream: Option<Stream>,
    ) -> Result<Option<usize>> {
        let (no_fork, mut runs) = (Lock::new(()), Vec::new());
        let _no_fork = no_fork.lock();
        loop {
            let outlook = self.domains.is_ordinary(id).then_some(self.store);
            let step = self.domains.enter(id, None).resize(address, request, stream, &mut runs, outlook);
            match step.inspect_err(|_| self.store.keep(runs.drain(..)))? {
                Regrowth::Impossible => return Ok(None),
                Regrowth::Done => return Ok(Some(address)),
                Regrowth::Grow(growth) => runs.push(self.store.grow(id, growth)?),
                Regrowth::Map(remap) => return self.remap(id, remap, stream).map(Some),
            }
        }
    }

    fn remap(self, id: DomainId, remap: Remap, stream: Option<Stream>) -> Result<usize> {
        let (provider, old, tail) = (&self.source.provider, remap.address(), remap.tail());
        let copy_tail = |new: usize| {
            let (to, from) = (pointer(new + tail.start), pointer(old + tail.start));
            // SAFETY: both ranges are the caller's, and lie on different pages. Only this stream has work on them.
            unsafe {
                match stream {
                    _ if tail.is_empty() => Ok(()),
                    Some(stream) => provider.copy_on(to, from, tail.len(), stream),
                    None => provider.copy(to, from, tail.len()),
                }
            }
        };
        let mapped = self.store.map_view(remap.runs());
        let (view, copied) = (mapped.as_ref().ok().copied(), mapped.and_then(|new| copy_tail(new).map(|()| new)));
        // SAFETY: the old block is still mapped.
        copied.iter().for_each(|_| _ = provider.pages().map(|pages| unsafe { pages.rest(pointer(old), tail.end) }));
        let _turn = self.turns.unmapping.lock();
        let (outcome, unused) = self.domains.visit(id).blocks().finish_remap(remap, view, copied, stream);
        // A view that stays mapped is evicted later.
        let _ = self.cut(id, unused.as_slice());
        outcome
    }

    /// Pages or chunks that another domain can spare.
    fn borrow(self, taker: DomainId, growth: Growth) -> Result<Vec<Run>> {
        let count = self.domains.ids().len();
        let have_drifted = count > 1 && policy::have_drifted(self.source.held(), self.total.peak(), count);
        let may_pass = |id| id != taker && self.domains.is_ordinary(id) && self.domains.is_ordinary(taker);
        for id in self.domains.ids().filter(|&id| may_pass(id) && (have_drifted || self.domains.is_left(id))) {
            let runs = self.domains.visit(id).spare(growth.zone, growth.bytes.max(policy::TRANSFER))?;
            if !runs.is_empty() {
                return Ok(runs);
            }
        }
        Ok(Vec::new())
    }

    /// Unmaps some of a domain's idle views, and says whether there were any.
    pub(super) fn evict(self, id: DomainId, effort: Effort, may_record: bool) -> Result<bool> {
        let _turn = self.turns.unmapping.lock();
        let cuts = self.domains.visit(id).blocks().evictions(effort, may_record)?;
        self.cut(id, &cuts).map(|()| !cuts.is_empty())
    }

    fn cut(self, id: DomainId, cuts: &[Cut]) -> Result<()> {
        cuts.iter().try_for_each(|cut| self.store.cut_view(cut).map(|()| self.domains.visit(id).blocks().note_cut(cut)))
    }

    /// Gives back free memory whose work is done, until `keep` bytes are held. Gives the bytes that went, and the free
    /// ones that could not.
    pub(super) fn release(self, keep: usize) -> Result<(usize, usize)> {
        let _turn = self.turns.unmapping.lock();
        let (mut runs, mut stranded) = (self.store.take_spare(), 0);
        let is_plain = !self.source.is_asleep() && self.source.overflowed() == 0;
        let elsewhere = if is_plain { 0 } else { self.store.frames().bytes_off_device() };
        let size_of = |runs: &[Run]| runs.iter().map(|run| run.range.len()).sum::<usize>();
        let gathered = self.domains.ids().try_for_each(|id| {
            let mut domain = self.domains.visit(id);
            domain.sweep()?;
            for zone in Zone::ALL {
                let excess = (self.source.held() + elsewhere).saturating_sub(size_of(&runs)).saturating_sub(keep);
                runs.extend(domain.blocks().surrender(zone, excess, Effort::Utmost)?);
            }
            stranded += domain.blocks().clean_bytes(Zone::Large);
            Ok(())
        });
        let mut gone: Vec<_> = runs.iter().map(|run| run.range.clone()).collect();
        gone.sort_unstable_by_key(|range| range.start);
        // Pages that have passed between domains may be in the views of each.
        let cuts_of = |id| self.domains.visit(id).blocks().cuts(&gone);
        match gathered.and_then(|()| self.domains.ids().try_for_each(|id| self.cut(id, &cuts_of(id)))) {
            Ok(()) => {
                let released = size_of(&runs);
                self.store.release(runs).map(|()| (released, stranded))
            }
            Err(error) => {
                self.store.keep(runs);
                Err(error)
            }
        }
    }
}
