//! The pool's domains, and which of them each stream allocates in.
//!
//! A route is only a hint: any call is right in any domain, and a block is always freed in the one that it came from.

use super::domain::Domain;
use super::policy::{Meeting, Meter};
use super::terms::DomainId;
use crate::ids::Id;
use crate::sync::{Guard, Lock, platform};
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
use umpool_providers::{Result, Stream};

const ROUTE_BITS: u32 = 14;

/// A stream's place in the table of routes. Streams that share one always share a domain.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Route(usize);

impl Route {
    #[inline(always)]
    pub(super) fn of(stream: Stream) -> Self {
        let handle = if stream == Stream::PER_THREAD { platform::thread() } else { stream.as_raw().addr() };
        Self(handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ROUTE_BITS))
    }
}

/// A domain, and how its callers get on.
pub(super) struct Room {
    domain: Domain,
    /// The last that came in without the lock's bias.
    caller: Option<Route>,
    friction: Meter,
}

impl Deref for Room {
    type Target = Domain;

    #[inline(always)]
    fn deref(&self) -> &Domain {
        &self.domain
    }
}

impl DerefMut for Room {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Domain {
        &mut self.domain
    }
}

pub(super) type Entered<'a> = Guard<'a, Room>;

pub(super) struct Domains {
    first: Lock<Room>,
    /// By id, so that the first stays empty.
    others: [OnceLock<Box<Lock<Room>>>; DomainId::COUNT],
    routes: [AtomicU8; 1 << ROUTE_BITS],
    count: AtomicUsize,
    /// One bit for each domain but the first that a stream has been sent to since the last join.
    occupied: AtomicU64,
    /// One bit for each domain that no stream is sent away to.
    closed: u64,
    joins: AtomicU32,
    /// Held to add a domain, and to tell all of them something. It is taken before any of theirs.
    roster: Lock<()>,
}

impl Room {
    fn new(domain: Domain) -> Lock<Self> {
        Lock::new(Self { domain, caller: None, friction: Meter::default() })
    }
}

impl Domains {
    pub(super) fn new(mut first: Domain, may_overflow: bool) -> Result<Self> {
        let mut others = [const { OnceLock::new() }; _];
        if may_overflow {
            others[DomainId::OVERFLOW.index()] = Box::new(Room::new(first.sibling(DomainId::OVERFLOW)?)).into();
        }
        Ok(Self {
            first: Room::new(first),
            others,
            routes: [const { AtomicU8::new(0) }; _],
            count: (1 + usize::from(may_overflow)).into(),
            occupied: 0.into(),
            closed: 1 | u64::from(may_overflow) << DomainId::OVERFLOW.index(),
            joins: 0.into(),
            roster: Lock::new(()),
        })
    }

    /// Whether streams can live in this domain.
    pub(super) fn is_ordinary(&self, id: DomainId) -> bool {
        id == DomainId::FIRST || self.closed >> id.index() & 1 == 0
    }

    #[inline(always)]
    fn room(&self, id: DomainId) -> &Lock<Room> {
        if id == DomainId::FIRST {
            return &self.first;
        }
        self.others[id.index() % DomainId::COUNT].get().map_or(&self.first, |room| room)
    }

    pub(super) fn ids(&self) -> impl ExactSizeIterator<Item = DomainId> + use<> {
        (0..self.count.load(Acquire)).map(DomainId::at)
    }

    #[inline(always)]
    pub(super) fn home(&self, route: Route) -> DomainId {
        DomainId::at(self.routes[route.0].load(Acquire).into())
    }

    /// Whether streams have left this domain, so that its surplus is for them.
    pub(super) fn is_left(&self, id: DomainId) -> bool {
        self.occupied.load(Relaxed) >> id.index() & 1 == 0
    }

    pub(super) fn is_locked_by_caller(&self) -> bool {
        self.roster.is_mine() || self.ids().any(|id| self.room(id).is_mine())
    }

    /// Locks a domain for a fast path, unless the caller is inside the pool already or has just been sent elsewhere.
    #[inline(always)]
    pub(super) fn enter_quickly(&self, id: DomainId, route: Option<Route>) -> Option<Entered<'_>> {
        self.room(id).lock_if_biased().or_else(|| self.enter_unbiased(id, route))
    }

    #[cold]
    fn enter_unbiased(&self, id: DomainId, route: Option<Route>) -> Option<Entered<'_>> {
        if platform::may_hold_a_lock() && self.is_locked_by_caller() {
            return None;
        }
        let room = self.room(id).lock();
        let meeting = (room.tries() > 0).then(|| Meeting::AtTheLock { tries: room.tries() });
        self.note(room, id, route, meeting)
    }

    /// Locks a domain that the caller has not.
    #[inline]
    pub(super) fn enter(&self, id: DomainId, route: Option<Route>) -> Entered<'_> {
        self.enter_quickly(id, route).unwrap_or_else(|| self.room(id).lock())
    }

    /// Locks a domain for a caller that left it for the driver when it had counted `calls`.
    pub(super) fn return_to(&self, id: DomainId, route: Option<Route>, calls: u64) -> Entered<'_> {
        let mut room = self.room(id).lock();
        let calls_meanwhile = room.blocks().calls() - calls;
        let meeting = (calls_meanwhile > 0).then_some(Meeting::InTheDriver { calls_meanwhile });
        self.note(room, id, route, meeting).unwrap_or_else(|| self.room(id).lock())
    }

    /// Locks a domain for a caller that comes rarely.
    pub(super) fn visit(&self, id: DomainId) -> Entered<'_> {
        self.room(id).visit()
    }

    /// Notes who has come in. If it keeps meeting another stream that lives here, it is sent elsewhere.
    fn note<'a>(
        &self,
        mut room: Entered<'a>,
        id: DomainId,
        route: Option<Route>,
        meeting: Option<Meeting>,
    ) -> Option<Entered<'a>> {
        let Some(route) = route else { return Some(room) };
        let (other, calls) = (room.caller.replace(route).filter(|&other| other != route), room.blocks().calls());
        let both_live_here = other.is_some_and(|other| [route, other].map(|route| self.home(route)) == [id; 2]);
        if !meeting.is_some_and(|meeting| {
            both_live_here && room.friction.note_meeting(calls, meeting, self.joins.load(Relaxed))
        }) {
            return Some(room);
        }
        drop(room);
        // Without memory for another domain, the stream stays where it is.
        let _ = self.send_away(route);
        None
    }

    /// Gives a stream a domain of its own or, once all are in use, the one after its own.
    pub(super) fn send_away(&self, route: Route) -> Result<()> {
        let _roster = self.roster.lock();
        let vacant = (self.occupied.load(Relaxed) | self.closed).trailing_ones() as usize;
        let index = if vacant < DomainId::COUNT {
            vacant
        } else {
            (self.home(route).index() + route.0 % 61 + 1) % DomainId::COUNT
        };
        let index = if self.is_ordinary(DomainId::at(index)) { index } else { DomainId::FIRST.index() };
        if index == self.ids().len() {
            let domain = self.first.visit().sibling(DomainId::at(index))?;
            self.others[index].get_or_init(|| Box::new(Room::new(domain)));
            self.count.store(index + 1, Release);
        }
        self.occupied.fetch_or(1 << index & !1, Relaxed);
        self.routes[route.0].store(index as u8, Release);
        Ok(())
    }

    /// For when memory is short: every stream goes back to the first domain.
    pub(super) fn join(&self) {
        let _roster = self.roster.lock();
        if self.occupied.swap(0, Relaxed) != 0 {
            self.routes.iter().for_each(|route| route.store(0, Relaxed));
            self.joins.fetch_add(1, Relaxed);
        }
    }

    /// Runs `tell` on each domain, while none is added.
    pub(super) fn tell_all(&self, mut tell: impl FnMut(&mut Domain) -> Result<()>) -> Result<()> {
        let _roster = self.roster.lock();
        self.ids().try_for_each(|id| tell(&mut self.visit(id)))
    }
}
