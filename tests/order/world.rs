//! What the threads of one run share, and the checks that each new block must pass.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use umpool::sim::{Sim, Work};
use umpool::{Client, Event, Pool, Provider, Stream, Streams};

pub type Ranges = Vec<Range<u64>>;

/// A stream of the model, whatever its handle and context.
pub type StreamId = u64;
pub type ScopeId = u64;

/// Who may have a block again at once: a client, a stream, and the scope if that stream was capturing.
pub type Owner = (Client, StreamId, Option<ScopeId>);

/// One piece of work, and the event after it.
#[derive(Clone)]
pub struct Use {
    pub work: Work,
    pub end: Arc<dyn Event>,
}

/// What a test switches on.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    /// Out of 8: how many allocations on a stream are under the owner-stream contract.
    pub owned: u8,
    pub captures: bool,
    /// Whether some captures are not announced.
    pub bare_captures: bool,
    pub trims: bool,
    /// Whether programs resize blocks, sleep, and move overflowed blocks back.
    pub moves: bool,
    /// Whether a new owner may get memory behind a wait on the device, and not only once its work is done.
    pub owners_wait: bool,
    /// Whether the pool may wait for the whole device outside a trim, which spoils a bare capture.
    pub clears_unasked: bool,
}

#[derive(Default)]
pub struct Books {
    /// Each live block's address and physical bytes.
    live: Vec<(usize, Ranges)>,
    /// Work that was pending when a client freed its block.
    left: Vec<(Owner, Ranges, Use)>,
    /// The bytes that the graphs of a scope use, and that nobody outside it may have.
    graphed: Vec<(ScopeId, Ranges)>,
    /// The pages from before the last sleep or move, by their addresses.
    pages: BTreeMap<usize, Range<u64>>,
    /// By the start of a page that has replaced others: its end, and the start of the first of those.
    firsts: BTreeMap<u64, (u64, u64)>,
    pub breaches: Vec<String>,
    pub last_id: u64,
    /// Trims that have begun, and that have ended.
    pub trims: (u64, u64),
    pub counts: Counts,
}

/// How often the cases that matter came up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub operations: u64,
    pub reused_by_owner_under_work: u64,
    pub graphs: u64,
    pub spoilt_captures: u64,
    pub stitched_blocks: u64,
    pub runs_with_groups: u64,
    pub runs_with_domains: u64,
    pub remaps: u64,
    pub sleeps: u64,
    pub overflows: u64,
    pub moved_back: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.operations += other.operations;
        self.reused_by_owner_under_work += other.reused_by_owner_under_work;
        self.graphs += other.graphs;
        self.spoilt_captures += other.spoilt_captures;
        self.stitched_blocks += other.stitched_blocks;
        self.runs_with_groups += other.runs_with_groups;
        self.runs_with_domains += other.runs_with_domains;
        self.remaps += other.remaps;
        self.sleeps += other.sleeps;
        self.overflows += other.overflows;
        self.moved_back += other.moved_back;
    }
}

pub struct World {
    pub pool: Arc<dyn Pool>,
    pub device: Arc<dyn Provider>,
    pub mix: Mix,
    pub clients: [Client; 2],
    /// Read for each step, and written by a thread that must be the only one at work.
    pub floor: RwLock<()>,
    books: Mutex<Books>,
}

impl Books {
    fn first_of(&self, bytes: Range<u64>) -> Range<u64> {
        let page = self.firsts.range(..=bytes.start).next_back().filter(|(_, (end, _))| bytes.start < *end);
        page.map_or(bytes.clone(), |(start, (_, first))| first + (bytes.start - start)..first + (bytes.end - start))
    }
}

fn overlap(a: &Ranges, b: &Ranges) -> bool {
    a.iter().any(|a| b.iter().any(|b| a.start < b.end && b.start < a.end))
}

impl World {
    pub fn new(pool: Arc<dyn Pool>, device: Arc<dyn Provider>, mix: Mix) -> Self {
        Self {
            pool,
            device,
            mix,
            clients: [Client::new(), Client::new()],
            floor: RwLock::default(),
            books: Mutex::default(),
        }
    }

    pub fn sim(&self) -> &Sim {
        Sim::of(&*self.device).unwrap()
    }

    pub fn streams(&self) -> &dyn Streams {
        self.device.streams().unwrap()
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn new_id(&self) -> u64 {
        let mut books = self.books();
        books.last_id += 1;
        books.last_id
    }

    pub fn breach(&self, text: String) {
        self.books().breaches.push(text);
    }

    pub fn is_done(&self, used: &Use) -> bool {
        self.sim().is_ordered(used.work, None)
    }

    /// The bytes behind some addresses. A page that has replaced another counts as that one.
    pub fn physical(&self, block: NonNull<u8>, size: usize) -> Option<Ranges> {
        let (ranges, books) = (self.sim().physical(block, size)?, self.books());
        Some(ranges.into_iter().map(|range| books.first_of(range)).collect())
    }

    /// Call this before pages are replaced, and `follow_pages` after.
    pub fn note_pages(&self) {
        let pages = self.sim().mappings();
        self.books().pages = pages;
    }

    /// Addresses that shared a page must still do so, and no others.
    pub fn follow_pages(&self) {
        let (now, books) = (self.sim().mappings(), &mut *self.books());
        let mut successors = BTreeMap::new();
        for (address, new) in now {
            let first = books.first_of(books.pages[&address].clone());
            if *successors.entry(first.start).or_insert(new.start) != new.start
                || *books.firsts.entry(new.start).or_insert((new.end, first.start)) != (new.end, first.start)
            {
                books.breaches.push(format!("{address:#x} has another's page"));
            }
        }
    }

    /// The bytes of live blocks and of graphs.
    pub fn precious(&self) -> Ranges {
        let books = self.books();
        books
            .live
            .iter()
            .flat_map(|live| live.1.clone())
            .chain(books.graphed.iter().flat_map(|used| used.1.clone()))
            .collect()
    }

    /// Enters a new block. It must overlap no live one, nor the memory of another scope's graphs.
    ///
    /// Gives its physical bytes, and the pending work that the same owner left on them, which is its own to wait for.
    pub fn enter(
        &self,
        block: NonNull<u8>,
        size: usize,
        scope: Option<ScopeId>,
        owner: Option<Owner>,
    ) -> (Ranges, Vec<Use>) {
        let (ranges, mut books) = (self.physical(block, size).unwrap_or_default(), self.books());
        if books.live.iter().any(|(_, other)| overlap(other, &ranges)) {
            books.breaches.push(format!("{block:p} overlaps a live block"));
        }
        if (1..ranges.len())
            .any(|next| ranges[..next].iter().any(|a| a.start < ranges[next].end && ranges[next].start < a.end))
        {
            books.breaches.push(format!("{block:p} has a byte twice"));
        }
        if books.graphed.iter().any(|(id, other)| Some(*id) != scope && overlap(other, &ranges)) {
            books.breaches.push(format!("{block:p} is memory that a graph uses"));
        }
        books.live.push((block.addr().get(), ranges.clone()));
        books.left.retain(|(_, _, used)| !self.is_done(used));
        let own = books.left.iter().filter(|(of, bytes, _)| Some(*of) == owner && overlap(bytes, &ranges));
        let own: Vec<_> = own.map(|(_, _, used)| used.clone()).collect();
        books.counts.reused_by_owner_under_work += !own.is_empty() as u64;
        (ranges, own)
    }

    /// Takes a block off the books, just before its free.
    pub fn leave(&self, block: NonNull<u8>, owner: Option<Owner>, ranges: &Ranges, pending: &[Use]) {
        let mut books = self.books();
        books.live.retain(|(address, _)| *address != block.addr().get());
        if let Some(owner) = owner {
            books.left.extend(pending.iter().map(|used| (owner, ranges.clone(), used.clone())));
        }
    }

    pub fn reserve_for(&self, scope: ScopeId, ranges: &Ranges) {
        self.books().graphed.push((scope, ranges.clone()));
    }

    /// Call this just before the last thing that keeps the scope alive goes.
    pub fn release(&self, scope: ScopeId) {
        self.books().graphed.retain(|(id, _)| *id != scope);
    }

    /// Queues work, and records an event after it.
    pub fn launch(&self, stream: Stream, block: NonNull<u8>, size: usize) -> Use {
        self.end_of(self.sim().launch(stream, block, size), stream)
    }

    pub fn end_of(&self, work: Work, stream: Stream) -> Use {
        Use { work, end: unsafe { self.streams().record(stream) }.unwrap().into() }
    }

    /// Orders `stream` after these uses, with no more waits than that takes.
    pub fn follow<'a>(&self, stream: Stream, uses: impl IntoIterator<Item = &'a Use>) {
        for used in uses.into_iter().filter(|used| !self.sim().is_ordered(used.work, Some(stream))) {
            unsafe { used.end.order_before(stream) }.unwrap();
        }
    }
}
