//! One thread of a random program. It keeps its contracts, and does nothing more than they ask.

use crate::graphs::{Capture, Family};
use crate::world::{Owner, Ranges, ScopeId, StreamId, Use, World};
use std::ptr::NonNull;
use std::sync::Arc;
use umpool::sim::Sim;
use umpool::{ErrorKind, OwnedStream, Result, Stream};

const MIB: usize = 1 << 20;
const CONTEXTS: u32 = 2;
/// Streams on which blocks are used, and that the pool never hears of.
const HIDDEN: usize = 2;

pub struct Lane {
    pub id: StreamId,
    handle: Stream,
    /// The context in which the handle means this stream.
    context: u32,
    pub owned: Option<Arc<dyn OwnedStream>>,
    pub is_attached: bool,
    pub is_hidden: bool,
    pub is_capturing: bool,
}

pub struct Held {
    pub block: NonNull<u8>,
    pub size: usize,
    pub ranges: Ranges,
    /// Under the owner-stream contract.
    pub owner: Option<Owner>,
    pub stream: Option<usize>,
    /// The point of its allocation, which any use must come after.
    pub start: Option<Use>,
    /// Work on it that the pool has not been told of, and that its free must answer for.
    pub uses: Vec<Use>,
    /// Work on it that the pool has been told of.
    pub recorded: Vec<Use>,
    /// The scope whose graphs use it.
    pub scope: Option<ScopeId>,
    /// Whether it was allocated in a capture that is still under way.
    pub is_in_capture: bool,
}

pub struct Program<'a> {
    pub world: &'a World,
    pub rng: fastrand::Rng,
    pub lanes: Vec<Lane>,
    pub held: Vec<Held>,
    pub captures: Vec<Capture>,
    pub families: Vec<Family>,
}

impl<'a> Program<'a> {
    /// Only the first thread has the legacy streams, since all threads would share them.
    pub fn new(world: &'a World, seed: u64, streams: usize, has_legacy: bool) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        let mut program = Self { world, rng, lanes: vec![], held: vec![], captures: vec![], families: vec![] };
        program.lanes = (0..streams + HIDDEN).map(|index| program.open_lane(None, 0, index >= streams)).collect();
        let defaults = [Stream::PER_THREAD].into_iter().chain(has_legacy.then_some(Stream::DEFAULT));
        for (handle, context) in defaults.flat_map(|handle| (0..CONTEXTS).map(move |context| (handle, context))) {
            let lane = program.open_lane(Some(handle), context, false);
            program.lanes.push(lane);
        }
        program
    }

    fn open_lane(&mut self, default: Option<Stream>, context: u32, is_hidden: bool) -> Lane {
        let owned = default.is_none().then(|| self.world.streams().create().unwrap());
        let handle = default.unwrap_or_else(|| owned.as_ref().unwrap().stream());
        let is_attached = !is_hidden && self.rng.bool();
        Sim::set_context(context);
        is_attached.then(|| unsafe { self.world.pool.attach(handle, None) }.unwrap());
        Lane { id: self.world.new_id(), handle, context, owned, is_attached, is_hidden, is_capturing: false }
    }

    /// The lane's handle, with its context made current.
    pub fn on(&self, lane: usize) -> Stream {
        Sim::set_context(self.lanes[lane].context);
        self.lanes[lane].handle
    }

    pub fn pick(&mut self, suits: impl Fn(&Lane) -> bool) -> Option<usize> {
        let lanes: Vec<_> = (0..self.lanes.len()).filter(|&lane| suits(&self.lanes[lane])).collect();
        self.rng.choice(lanes)
    }

    /// A stream that is not capturing. There is always one.
    pub fn eager(&mut self, may_be_hidden: bool) -> usize {
        self.pick(|lane| !lane.is_capturing && (may_be_hidden || !lane.is_hidden)).unwrap()
    }

    /// A call that may wait for the whole device fails at the limit, or if it spoils a bare capture.
    pub fn tolerate<T>(&self, result: Result<T>) -> Option<T> {
        result
            .inspect_err(|error| {
                let is_full = error.kind() == ErrorKind::OutOfMemory && self.world.pool.stats().limit_bytes.is_some();
                if !(is_full || self.world.mix.bare_captures && error.native_code() == Some(900)) {
                    self.world.breach(error.to_string());
                }
            })
            .ok()
    }

    /// Takes a block on a lane, or plainly. Gives it with the work that its owner left on it.
    pub fn take(&mut self, lane: Option<usize>, scope: Option<ScopeId>) -> Option<(Held, Vec<Use>)> {
        let bits = self.rng.u32(0..=22);
        let size = if self.rng.u8(..3) == 0 { self.rng.usize(1..24 * MIB) } else { self.rng.usize(1..=1 << bits) };
        let client = (self.rng.u8(..8) < self.world.mix.owned).then(|| self.world.clients[self.rng.usize(..2)]);
        let (owner, pool) =
            (client.zip(lane).map(|(client, lane)| (client, self.lanes[lane].id, scope)), &self.world.pool);
        let block = self.tolerate(match (lane.map(|lane| self.on(lane)), client) {
            (None, _) => pool.alloc(size, 0),
            (Some(stream), None) => unsafe { pool.alloc_async(size, 0, stream) },
            (Some(stream), Some(client)) => unsafe { pool.alloc_owned(size, 0, stream, client) },
        })?;
        let (ranges, left) = self.world.enter(block, size, scope, owner);
        let (uses, recorded, is_in_capture) = (vec![], vec![], scope.is_some());
        Some((
            Held { block, size, ranges, owner, stream: lane, start: None, uses, recorded, scope, is_in_capture },
            left,
        ))
    }

    fn alloc(&mut self) {
        let lane = (self.rng.u8(..8) > 0).then(|| self.eager(false));
        let Some((mut held, left)) = self.take(lane, None) else { return };
        let stream = lane.map(|lane| self.on(lane));
        stream.inspect(|&stream| self.world.follow(stream, &left));
        // A client's stream may have been ordered after work by chance, but the pool cannot know that.
        let must_be_done = held.owner.is_some() && left.is_empty() && !self.world.mix.owners_wait;
        self.world.sim().reuse(held.block, held.size, stream.filter(|_| !must_be_done));
        held.start = stream.map(|stream| self.world.launch(stream, NonNull::dangling(), 0));
        self.held.push(held);
    }

    pub fn work(&mut self, index: usize) {
        let own = self.held[index].stream.filter(|&own| !self.lanes[own].is_capturing && self.rng.bool());
        let lane = own.unwrap_or_else(|| self.eager(true));
        let (stream, replays) = (self.on(lane), self.replays_of(self.held[index].scope));
        let held = &mut self.held[index];
        self.world.follow(stream, held.start.iter().chain(&replays));
        let used = self.world.launch(stream, held.block, held.size);
        held.uses.retain(|used| !self.world.is_done(used));
        if !self.lanes[lane].is_hidden && self.rng.u8(..4) == 0 {
            unsafe { self.world.pool.record_use(held.block, stream) }.unwrap();
            held.recorded.extend(self.world.mix.moves.then_some(used));
        } else {
            held.uses.push(used);
        }
    }

    /// Frees a block outside any capture, as its contract allows. A block of one contract may take the other's free.
    pub fn free(&mut self, index: usize) {
        let held = self.held.swap_remove(index);
        let (pool, has_work) = (&self.world.pool, held.uses.iter().any(|used| !self.world.is_done(used)));
        self.world.leave(held.block, held.owner, &held.ranges, &held.uses);
        let keeps_contract = self.rng.u8(..16) > 0;
        let freed = if held.owner.is_some() == keeps_contract && self.world.mix.owned > 0 {
            Sim::set_context(self.rng.u32(..CONTEXTS));
            unsafe { pool.free_owned(held.block) }
        } else if has_work || self.rng.bool() {
            let own = held.stream.filter(|&own| !self.lanes[own].is_capturing && self.rng.u8(..4) > 0);
            let lane = own.unwrap_or_else(|| self.eager(false));
            self.world.follow(self.on(lane), &held.uses);
            unsafe { pool.free_async(held.block, self.on(lane)) }
        } else {
            unsafe { pool.free(held.block) }
        };
        freed.unwrap();
    }

    /// Destroys a stream with its work pending. The next one gets its handle.
    fn replace_stream(&mut self) {
        let Some(lane) = self.pick(|lane| lane.owned.is_some() && !lane.is_capturing) else { return };
        if self.lanes[lane].is_attached {
            self.world.pool.detach(self.on(lane)).unwrap();
        }
        self.held.iter_mut().for_each(|held| _ = held.stream.take_if(|own| *own == lane));
        self.forget_graphs_of(lane);
        self.lanes[lane].owned = None;
        self.lanes[lane] = self.open_lane(None, 0, self.lanes[lane].is_hidden);
    }

    fn trim(&mut self) {
        self.world.books().trims.0 += 1;
        Sim::set_context(self.rng.u32(..CONTEXTS));
        let keep = self.rng.usize(..64 * MIB);
        self.tolerate(self.world.pool.trim(keep));
        self.world.books().trims.1 += 1;
    }

    fn step_alone(&mut self) {
        let _floor = self.world.floor.write().unwrap();
        self.world.books().trims.0 += 1;
        self.world.note_pages();
        if self.rng.bool() {
            self.sleep()
        } else {
            self.move_back()
        }
        self.world.books().trims.1 += 1;
    }

    fn step(&mut self) {
        if self.world.mix.moves && self.rng.u8(..100) == 0 {
            return self.step_alone();
        }
        let _floor = self.world.floor.read().unwrap();
        let eager: Vec<_> = (0..self.held.len()).filter(|&index| !self.held[index].is_in_capture).collect();
        let mix = self.world.mix;
        match (self.rng.u32(..1000), self.rng.choice(eager)) {
            (0..4, _) if mix.trims => self.trim(),
            (4, _) => self.world.sim().finish_all(),
            (5..14, _) => self.replace_stream(),
            (14..50, _) => {
                let lane = self.eager(true);
                self.world.sim().finish(self.on(lane))
            }
            (50..250, _) if mix.captures => self.graph_step(),
            (250..330, Some(index)) if mix.moves => self.resize(index),
            (_, None) => self.alloc(),
            _ if self.rng.usize(..60) >= self.held.len() => self.alloc(),
            (..600, Some(index)) => self.work(index),
            (_, Some(index)) => self.free(index),
        }
    }

    pub fn run(mut self, steps: u64) {
        (0..steps).for_each(|_| self.step());
        let _floor = self.world.floor.read().unwrap();
        self.end_graphs();
        (0..self.held.len()).for_each(|_| self.free(0));
        for lane in (0..self.lanes.len()).filter(|&lane| self.lanes[lane].is_attached) {
            self.world.pool.detach(self.on(lane)).unwrap();
        }
        self.world.books().counts.operations += steps;
    }
}
