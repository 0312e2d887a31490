//! The life of fronts: which one a caller gets, and when one retires or closes.

use super::blocks::Blocks;
use super::directory::{Directory, Name};
use super::exchange::Exchange;
use super::order::streams_of;
use super::parts::Parts;
use super::scopes::{Scopes, User};
use super::want::{Caller, Effort};
use crate::stream::front::Role;
use crate::stream::policy::TIDIED_PER_OPENING;
use crate::stream::terms::{FrontId, Pending, Zone};
use crate::{Client, Scope};
use umpool_providers::{Result, Stream};

#[derive(Default)]
pub(super) struct Callers {
    directory: Directory,
    scopes: Scopes,
}

pub(super) fn open(
    (parts, exchange): (Parts<'_>, &mut Exchange),
    role: Role,
    keeper: Option<FrontId>,
    attached: Option<Stream>,
) -> Result<FrontId> {
    let front = parts.fronts.open(parts.fit, role, keeper)?;
    parts.order.open(front, attached);
    exchange.open(front);
    Ok(front)
}

impl Callers {
    /// For another domain of the same pool, which must know of the same attached streams.
    pub(super) fn sibling(&self) -> Self {
        Self { directory: self.directory.sibling(), scopes: Scopes::default() }
    }

    /// The front of an attached stream, if it has one and no capture is announced.
    #[inline(always)]
    pub(super) fn quickly(&mut self, parts: Parts<'_>, stream: Stream, client: Option<Client>) -> Option<FrontId> {
        self.directory.quickly(stream, client, || !parts.order.expects_captures())
    }

    /// The front of a bare stream, if it has one and no capture is under way on it, or announced.
    #[inline(always)]
    pub(super) fn by_asking(&mut self, parts: Parts<'_>, stream: Stream, client: Option<Client>) -> Option<FrontId> {
        let streams = parts
            .source
            .provider
            .streams()
            .filter(|_| !self.directory.is_empty() && !parts.order.expects_captures())?;
        // SAFETY: the stream is alive.
        self.directory.front((unsafe { streams.identify_if_eager(stream) }?, client))
    }

    /// The caller's front; the host's if its stream is about to be captured.
    #[inline]
    pub(super) fn front_of(
        &mut self,
        blocks: &mut Blocks,
        exchange: &mut Exchange,
        caller: Caller<'_>,
    ) -> Result<FrontId> {
        let Caller { stream, client, scope } = caller;
        if let Some(scope) = scope {
            return self.open_scope(blocks, exchange, scope, caller);
        }
        let (attached, parts) = (self.directory.id_of(stream), blocks.parts());
        if parts.order.is_announced_on(stream) && (client.is_none() || attached.is_none()) {
            return Ok(FrontId::HOST);
        }
        // SAFETY: the stream is alive, and neither is capturing nor is about to.
        let id = attached.map_or_else(|| unsafe { streams_of(&*parts.source.provider)?.identify(stream) }, Ok)?;
        let name = (id, client);
        self.directory
            .front(name)
            .map_or_else(|| self.open_named(blocks, exchange, name, attached.and(Some(stream))), Ok)
    }

    #[cold]
    fn open_named(
        &mut self,
        blocks: &mut Blocks,
        exchange: &mut Exchange,
        name: Name,
        attached: Option<Stream>,
    ) -> Result<FrontId> {
        self.tidy_some(blocks, exchange)?;
        let (role, tracked) = if name.1.is_some() { (Role::Client, None) } else { (Role::Stream, attached) };
        open((blocks.parts(), exchange), role, None, tracked).inspect(|&front| self.directory.insert(name, front))
    }

    /// Whether more than one stream of a client has a front.
    pub(super) fn has_several_clients(&self) -> bool {
        self.directory.clients() > 1
    }

    /// The fronts that a stream has in a scope, oldest first. All but the last are retired, and that may be too.
    pub(super) fn fronts_in(&self, scope: &Scope, stream: Stream, client: Option<Client>) -> &[FrontId] {
        self.scopes.fronts(scope, User::new(stream, client))
    }

    #[inline(never)]
    fn open_scope(
        &mut self,
        blocks: &mut Blocks,
        exchange: &mut Exchange,
        scope: &Scope,
        caller: Caller<'_>,
    ) -> Result<FrontId> {
        let fronts = self.fronts_in(scope, caller.stream, caller.client);
        if let Some(&front) = fronts.last().filter(|&&front| !blocks.parts().fronts[front].is_retired()) {
            return Ok(front);
        }
        let (role, keeper) =
            (if caller.client.is_some() { Role::ClientScope } else { Role::Scope }, fronts.first().copied());
        self.tidy_some(blocks, exchange)?;
        let front = open((blocks.parts(), exchange), role, keeper, None)?;
        self.scopes.add(scope, User::new(caller.stream, caller.client), front);
        Ok(front)
    }

    /// Makes the scope's live blocks elders, and says whether it can have any.
    pub(super) fn age_scope(&mut self, blocks: &mut Blocks, scope: &Scope) -> bool {
        let mut has_users = false;
        for ids in self.scopes.users_of(scope) {
            let keeper = ids[0];
            ids.retain(|&id| {
                blocks.remove_empty_slabs(id);
                let fronts = blocks.parts().fronts;
                fronts[id].retire();
                let is_kept = id == keeper || fronts[id].has_blocks();
                (!is_kept).then(|| fronts.close(id));
                is_kept
            });
            has_users = true;
        }
        has_users
    }

    /// Takes over the memory of scopes that are gone. Their graphs' work is done.
    ///
    /// A stream-ordered caller has ordered all other use before its frees, so the host gets the memory. A client has
    /// not, and may be reading even what its graphs wrote to holes. So all of that must be cleared first.
    pub(super) fn close_scopes(&mut self, blocks: &mut Blocks, effort: Effort) {
        for front in self.scopes.remove_gone(effort.holes()).into_iter().flatten() {
            let is_client = blocks.parts().fronts[front].role().is_client();
            let tag = if is_client { blocks.stamp(front) } else { Pending::default() };
            let mut parts = blocks.parts();
            parts.fronts.orphan(front, if is_client { Role::Client } else { Role::Host });
            for zone in Zone::ALL {
                let holes = parts.fit.largest_first(parts.fronts.own_lane(front, zone)).collect();
                parts.pass(holes, front, zone, |_| tag);
            }
            blocks.remove_empty_slabs(front);
        }
    }

    /// A bare stream may be gone, and its front would then stay for ever. So each opening looks at a few others.
    fn tidy_some(&mut self, blocks: &mut Blocks, exchange: &mut Exchange) -> Result<()> {
        for _ in 0..TIDIED_PER_OPENING {
            let fronts = blocks.parts().fronts;
            let id = fronts.next_in_turn();
            if !fronts[id].has_blocks() && (fronts[id].is_retired() || self.directory.is_crowded()) {
                self.tidy(blocks, exchange, id, Effort::Bounded)?;
            }
        }
        Ok(())
    }

    /// Moves what is done of a front's free memory to the host's cache, and closes the front if nothing is left.
    pub(super) fn tidy(
        &mut self,
        blocks: &mut Blocks,
        exchange: &mut Exchange,
        id: FrontId,
        effort: Effort,
    ) -> Result<()> {
        blocks.remove_empty_slabs(id);
        let mut parts = blocks.parts();
        let (role, is_retired) = (parts.fronts[id].role(), parts.fronts[id].is_retired());
        if role.is_lender() || id == FrontId::COMMON {
            Zone::ALL.into_iter().try_for_each(|zone| exchange.reclaim_from(&mut parts, id, zone, effort.holes()))?;
        }
        let is_empty = Zone::ALL.iter().all(|&zone| parts.fit.bytes(parts.fronts.own_lane(id, zone)) == 0);
        let may_close = (role.is_lender() || role == Role::Host && is_retired) && !parts.fronts[id].has_blocks();
        if may_close && is_empty && parts.order.ask_if_done(parts.order.all_of(id))? {
            self.directory.remove(id, effort == Effort::Bounded);
            parts.order.open(id, None);
            parts.fronts.close(id);
        }
        Ok(())
    }

    pub(super) fn attach(&mut self, parts: Parts<'_>, stream: Stream, id: u64) {
        self.directory.attach(stream, id);
        self.directory.front((id, None)).into_iter().for_each(|front| parts.order.attach(front, stream));
    }

    pub(super) fn detach(&mut self, parts: Parts<'_>, stream: Stream) -> Result<()> {
        let front = self.directory.id_of(stream).and_then(|id| self.directory.front((id, None)));
        front.map_or(Ok(()), |front| parts.order.detach(front)).map(|()| self.directory.detach(stream))
    }

    pub(super) fn begin_capture(&mut self, parts: Parts<'_>, stream: Stream) -> Result<()> {
        self.directory.forget_recent();
        parts.order.begin_capture(stream)
    }
}
