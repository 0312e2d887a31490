//! How holes pass from one front's cache to another's.
//!
//! Whatever is in a front's cache, that front may use at once. So a hole moves only when the work on it is done, or
//! when the taking stream has been made to wait for that work.
//!
//! Streams that take turns pass a whole cache on behind one wait, and so pack their blocks as tightly as one stream.
//! When that costs too much, [`Sharing`] keeps them apart: each then takes only what it lacks, and grows instead while
//! the domain is within a budget.

use super::order::{Followed, Order};
use super::parts::Parts;
use super::stalls::Stalls;
use super::want::{Effort, Taker};
use crate::fit::Tag;
use crate::ids::Id;
use crate::source::Source;
use crate::stream::front::Role;
use crate::stream::policy::{self, Choice, FRONTS_PER_CALL, HOLES_PER_CALL, Meter, Sharing};
use crate::stream::terms::{FrontId, Pending, Tick, Work, Zone};
use crate::{OwnerStreamReuse, params::Values};
use umpool_providers::{Result, Streams};

#[derive(Clone, Copy, Default)]
struct Account {
    /// The front's last tick when it last took over a whole cache. Earlier ticks in there are another stream's.
    since: Tick,
    strain: Meter,
    is_strained: bool,
    has_lent: bool,
}

pub(super) struct Exchange {
    /// Whether streams wait for each other's frees.
    may_wait: bool,
    accounts: Vec<Account>,
    /// The work that may still use the common cache.
    common: Vec<Work>,
    sharing: Sharing,
    stalls: Stalls,
    waits: u64,
}

impl Exchange {
    pub(super) fn new(source: &Source, values: &Values) -> Self {
        let delay = source.provider.streams().filter(|_| values.overlap_streams).map(Streams::event_delay);
        Self::with(values.cross_stream_wait, Stalls::new(delay))
    }

    fn with(may_wait: bool, stalls: Stalls) -> Self {
        Self { may_wait, accounts: Vec::new(), common: Vec::new(), sharing: Sharing::default(), stalls, waits: 0 }
    }

    /// A new one with the same settings.
    pub(super) fn sibling(&self) -> Self {
        Self::with(self.may_wait, self.stalls.sibling())
    }

    pub(super) fn open(&mut self, front: FrontId) {
        self.accounts.resize(self.accounts.len().max(front.index() + 1), Account::default());
        self.accounts[front.index()] = Account::default();
    }

    pub(super) fn waits(&self) -> u64 {
        self.waits
    }

    pub(super) fn overlaps(&self) -> bool {
        self.sharing.overlaps()
    }

    /// For when memory is short.
    pub(super) fn join(&mut self) {
        self.sharing.join();
        self.stalls = self.stalls.sibling();
    }

    /// Whether the common cache can take a block with work on two more streams.
    pub(super) fn has_room_in_common(&mut self, order: &Order) -> bool {
        self.common.retain(|&work| !order.is_done(work));
        self.common.len() + 2 <= FRONTS_PER_CALL
    }

    /// Notes work on what is about to go to the common cache.
    pub(super) fn note_common(&mut self, parts: &Parts<'_>, work: &[Work]) {
        let is_empty = Zone::ALL.iter().all(|&zone| parts.bytes(FrontId::COMMON, zone) == 0);
        is_empty.then(|| self.common.clear());
        for new in work {
            match self.common.iter_mut().find(|known| known.front == new.front) {
                Some(known) => known.until = known.until.max(new.until),
                None => self.common.push(*new),
            }
        }
    }

    /// Moves a front's holes whose work is done to the host's cache.
    pub(super) fn reclaim_from(
        &mut self,
        parts: &mut Parts<'_>,
        front: FrontId,
        zone: Zone,
        most: usize,
    ) -> Result<()> {
        let mut holes = parts.holes(front, zone, most);
        if holes.is_empty() {
            return Ok(());
        } else if front == FrontId::COMMON {
            for &work in &self.common {
                if !parts.order.ask_if_done(work)? {
                    return Ok(());
                }
            }
        } else {
            parts.order.ask_if_done(parts.order.all_of(front))?;
            let (since, cleared) = (self.accounts[front.index()].since, parts.source.epochs.cleared());
            let is_done =
                |tick: Tick| tick == Tick::default() || parts.order.is_done(Work { front, until: tick.max(since) });
            holes.retain(|&hole| parts.fit[hole].tag.epoch <= cleared && is_done(parts.fit[hole].tag.tick));
        }
        parts.pass(holes, FrontId::HOST, zone, |_| Pending::default());
        Ok(())
    }

    /// Does that for every front or, given a taker, for the others until the host's cache has a hole for its block.
    pub(super) fn reclaim(
        &mut self,
        parts: &mut Parts<'_>,
        zone: Zone,
        effort: Effort,
        taker: Option<Taker>,
    ) -> Result<()> {
        for front in [FrontId::COMMON].into_iter().chain(parts.fronts.lenders(parts.fit, zone, effort.fronts())) {
            if taker.is_some_and(|taker| parts.hole_for(FrontId::HOST, taker.want).is_some()) {
                break;
            } else if taker.is_none_or(|taker| taker.front != front) {
                self.reclaim_from(parts, front, zone, effort.holes())?;
            }
        }
        Ok(())
    }

    /// Brings the taker what it may have of others' caches. Gives the front in whose cache to place the block.
    pub(super) fn gather(&mut self, parts: &mut Parts<'_>, taker: Taker) -> Result<FrontId> {
        let (Taker { front, want, .. }, role) = (taker, parts.fronts[taker.front].role());
        if role == Role::Stream && self.may_wait {
            return self.gather_behind_waits(parts, taker).map(|()| front);
        }
        self.reclaim(parts, want.zone, want.effort, Some(taker))?;
        if !matches!(role, Role::Stream | Role::Client) || parts.hole_for(FrontId::HOST, want).is_some() {
            return Ok(FrontId::HOST);
        }
        // In its own cache, the host's holes merge and are stitched with the taker's.
        parts.pass(parts.holes(FrontId::HOST, want.zone, want.effort.holes()), front, want.zone, |tag| tag);
        if role == Role::Client && parts.source.reuse != OwnerStreamReuse::WhenFull && parts.lacking(taker) > 0 {
            self.borrow_from_clients(parts, taker)?;
        }
        Ok(front)
    }

    /// Does what `owner_stream_reuse` allows to get at other clients' holes.
    fn borrow_from_clients(&mut self, parts: &mut Parts<'_>, Taker { front, stream, want, .. }: Taker) -> Result<()> {
        let (source, mut lenders) = (parts.source, parts.fronts.lenders(parts.fit, want.zone, want.effort.fronts()));
        lenders.retain(|&other| other != front && parts.fronts[other].role() == Role::Client);
        let mut holes: Vec<_> =
            lenders.iter().flat_map(|&other| parts.holes(other, want.zone, want.effort.holes())).collect();
        let Some(latest) = holes.iter().map(|&hole| parts.fit[hole].tag.epoch).max() else { return Ok(()) };
        let Some(event) = source.clearing()?.map_or(Ok(None), |clearing| source.epochs.cover(latest, clearing))? else {
            return Ok(());
        };
        if source.reuse == OwnerStreamReuse::Wait && !parts.order.expects_captures() {
            // SAFETY: the stream is alive, and neither is capturing nor is about to.
            unsafe { event.order_before(stream) }?;
            self.waits += 1;
        } else {
            source.epochs.poll()?;
            holes.retain(|&hole| parts.fit[hole].tag.epoch <= source.epochs.cleared());
        }
        // The holes keep their epochs, since this owner's wait means nothing to the next.
        parts.pass(holes, front, want.zone, |tag| tag);
        Ok(())
    }

    fn gather_behind_waits(&mut self, parts: &mut Parts<'_>, taker: Taker) -> Result<()> {
        let Taker { front, want, .. } = taker;
        let (mut streams, clients): (Vec<_>, _) = (parts.fronts.lenders(parts.fit, want.zone, want.effort.fronts()))
            .into_iter()
            .filter(|&other| other != front)
            .partition(|&other| parts.fronts[other].role() == Role::Stream);
        clients.into_iter().try_for_each(|client| self.reclaim_from(parts, client, want.zone, want.effort.holes()))?;
        // The stream that has been quiet for longest is the least likely to hold the taker up.
        streams.sort_unstable_by_key(|&other| parts.order.all_of(other).until);
        self.sharing.note_lenders(streams.len());
        self.review(parts, taker);
        if self.sharing.is_apart() {
            streams.iter().try_for_each(|&other| self.release_unused(parts, other, want.zone))?;
        }
        for other in [FrontId::HOST, FrontId::COMMON].into_iter().chain(streams.iter().copied()) {
            if self.sharing.is_apart() && parts.hole_for(front, want).is_some() {
                break;
            } else if parts.bytes(other, want.zone) == 0 {
                continue;
            } else if self.sharing.is_apart() {
                self.take_part(parts, taker, other)?;
            } else {
                self.take_all(parts, taker, other)?;
            }
        }
        Ok(())
    }

    /// Makes common the holes that a stream has not used in its last turn. A wait for those rarely holds anyone up.
    fn release_unused(&mut self, parts: &mut Parts<'_>, front: FrontId, zone: Zone) -> Result<()> {
        let Some(earlier) = parts.order.mark_turn(front)? else { return Ok(()) };
        let (since, mut holes) = (self.accounts[front.index()].since, parts.holes(front, zone, HOLES_PER_CALL));
        holes.retain(|&hole| parts.fit[hole].tag.tick.max(since) <= earlier.until);
        if !holes.is_empty() && self.has_room_in_common(parts.order) {
            self.note_common(parts, &[earlier]);
            parts.pass(holes, FrontId::COMMON, zone, |tag| tag);
        }
        Ok(())
    }

    /// Lets the policy part or join the streams. As they part, what any of them had for all becomes common.
    fn review(&mut self, parts: &mut Parts<'_>, taker: Taker) {
        let (was_apart, is_strained) =
            (self.sharing.is_apart(), std::mem::take(&mut self.accounts[taker.front.index()].is_strained));
        if taker.want.effort == Effort::Bounded {
            self.sharing.review(parts.order.now(), self.stalls.streak(), is_strained);
        }
        if was_apart || !self.sharing.is_apart() {
            return;
        }
        for zone in Zone::ALL {
            for front in parts.fronts.lenders(parts.fit, zone, FRONTS_PER_CALL) {
                if parts.fronts[front].role() == Role::Stream {
                    self.note_common(parts, &[parts.order.all_of(front)]);
                    self.merge(parts, front, FrontId::COMMON, zone, Effort::Bounded);
                }
            }
        }
    }

    fn work_on(&self, order: &Order, front: FrontId) -> Vec<Work> {
        if front == FrontId::COMMON { self.common.clone() } else { vec![order.all_of(front)] }
    }

    /// Puts the taker's stream after all work on another's cache. Gives `false` if a capture is in the way.
    fn follow(&mut self, order: &mut Order, taker: Taker, other: FrontId) -> Result<bool> {
        for work in self.work_on(order, other) {
            match order.follow(taker.front, taker.stream, work)? {
                Followed::Already => {}
                Followed::Not => return Ok(false),
                Followed::By(event) => {
                    self.waits += 1;
                    let account = &mut self.accounts[taker.front.index()];
                    account.is_strained = account.strain.note_wait(order.now());
                    self.stalls.note_wait(&event)?;
                }
            }
        }
        self.accounts[other.index()].has_lent = true;
        Ok(true)
    }

    /// The tag of a hole that a stream has taken over. Its own last tick covers the wait.
    fn retag(order: &Order, to: FrontId, from: FrontId) -> impl Fn(Pending) -> Pending + use<> {
        let tag = Pending { tick: order.all_of(to).until, ..Pending::default() };
        move |old| if from == FrontId::HOST { old } else { old.merge(tag) }
    }

    /// Moves one cache into another whose front comes after its work. A long one changes hands whole.
    fn merge(&mut self, parts: &mut Parts<'_>, from: FrontId, to: FrontId, zone: Zone, effort: Effort) {
        let own = parts.holes(to, zone, HOLES_PER_CALL);
        if from != FrontId::HOST && own.len() < HOLES_PER_CALL {
            parts.fronts.swap(from, to, zone);
            self.accounts[to.index()].since = parts.order.all_of(to).until;
            parts.pass(own, to, zone, |tag| tag);
        } else {
            parts.pass(parts.holes(from, zone, effort.holes()), to, zone, Self::retag(parts.order, to, from));
        }
    }

    fn take_all(&mut self, parts: &mut Parts<'_>, taker: Taker, other: FrontId) -> Result<()> {
        let Taker { front, want, .. } = taker;
        let is_worthwhile = want.effort == Effort::Utmost
            || policy::is_wait_worthwhile(parts.bytes(other, want.zone), want.size)
            || self.work_on(parts.order, other).into_iter().all(|work| parts.order.is_after(front, work));
        if is_worthwhile && self.follow(parts.order, taker, other)? {
            self.merge(parts, other, front, want.zone, want.effort);
        }
        Ok(())
    }

    /// Takes what the block lacks of another's cache, unless the policy would rather grow.
    fn take_part(&mut self, parts: &mut Parts<'_>, taker: Taker, other: FrontId) -> Result<()> {
        let (Taker { front, want, peak_live, .. }, lacking) = (taker, parts.lacking(taker));
        let (work, is_a_stream) = (parts.order.all_of(other), parts.fronts[other].role() == Role::Stream);
        let is_wanted = match (is_a_stream, lacking) {
            (false, 0) => parts.part_for(taker, other).is_some(),
            (false, _) => true,
            // A view would do, so only what spares one at no cost.
            (true, 0) => parts.order.is_after(front, work) && parts.bridge(taker, other).is_some(),
            (true, _) => !self.sharing.prefers_growth(Choice {
                zone: want.zone,
                owned: parts.territory.bytes() + lacking,
                peak_live,
                idle_for: parts.order.now().since(work.until),
                has_returned: self.accounts[front.index()].has_lent,
            }),
        };
        if !is_wanted || !self.follow(parts.order, taker, other)? {
            return Ok(());
        }
        let retag = Self::retag(parts.order, front, other);
        // Without this, caches would break into ever smaller pieces, and every large block would need a view.
        let (own, mut scraps) = (parts.fronts[front].lane(want.zone), parts.holes(other, want.zone, HOLES_PER_CALL));
        scraps.retain(|&hole| {
            let (fit, hole) = (&*parts.fit, &parts.fit[hole]);
            is_a_stream
                && policy::is_scrap(hole.size, peak_live)
                && (fit[hole.above].is_in(own) || fit[hole.below].is_in(own))
        });
        parts.pass(scraps, front, want.zone, &retag);
        if parts.hole_for(front, want).is_some() {
            return Ok(());
        }
        let only_bridges = is_a_stream && parts.lacking(taker) == 0;
        if let Some((hole, part)) = if only_bridges { parts.bridge(taker, other) } else { parts.part_for(taker, other) }
        {
            return parts.pass_part(hole, part, taker, &retag);
        }
        for hole in parts.holes(other, want.zone, want.effort.holes()) {
            let (whole, lacking) = (parts.fit[hole].address..parts.fit[hole].end(), parts.lacking(taker));
            if lacking == 0 {
                break;
            }
            let end = if taker.unit.is_some() { parts.territory.page_end(whole.start) + lacking } else { whole.end };
            parts.pass_part(hole, whole.start..end, taker, &retag)?;
        }
        Ok(())
    }
}
