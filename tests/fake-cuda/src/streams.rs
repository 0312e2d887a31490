//! Streams, events, and the order of work.

use crate::*;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::thread::ThreadId;

const LEGACY: Handle = 1;
pub const PER_THREAD: Handle = 2;
const NON_BLOCKING: u32 = 1;

/// Launches, by their ids.
type Works = BTreeSet<Handle>;

struct Stream {
    context: Handle,
    is_blocking: bool,
    is_legacy: bool,
    /// What its next work comes after.
    after: Works,
}

struct Event {
    context: Handle,
    after: Works,
}

#[derive(Default)]
pub struct Streams {
    all: HashMap<Handle, Stream>,
    /// By context and, for a per-thread stream, thread.
    defaults: HashMap<(Handle, Option<ThreadId>), Handle>,
    events: HashMap<Handle, Event>,
    /// Each pending launch's context and addresses.
    pending: HashMap<Handle, (Handle, Range<usize>)>,
}

impl Streams {
    pub fn context_of(&self, stream: Handle) -> Handle {
        self.all[&stream].context
    }

    pub fn is_blocking(&self, stream: Handle) -> bool {
        self.all[&stream].is_blocking
    }

    pub fn is_legacy(&self, stream: Handle) -> bool {
        self.all[&stream].is_legacy
    }

    pub fn is_in_use(&self, range: &Range<usize>) -> bool {
        self.pending.values().any(|(_, used)| used.start < range.end && range.start < used.end)
    }

    /// The legacy stream and the blocking streams of one context wait for each other.
    fn before(&self, stream: Handle) -> Works {
        let own = &self.all[&stream];
        let is_tied = |other: &&Stream| {
            other.context == own.context && (own.is_legacy && other.is_blocking || own.is_blocking && other.is_legacy)
        };
        let all = self.all.values().filter(is_tied).chain([own]).flat_map(|stream| &stream.after);
        all.copied().filter(|work| self.pending.contains_key(work)).collect()
    }

    fn extend(&mut self, stream: Handle, works: Works) {
        let after = self.before(stream).into_iter().chain(works).collect();
        self.all.entry(stream).and_modify(|stream| stream.after = after);
    }

    fn finish(&mut self, works: &Works) {
        self.pending.retain(|work, _| !works.contains(work));
    }

    fn readiness(&self, works: &Works) -> Result {
        if works.iter().any(|work| self.pending.contains_key(work)) { Err(NOT_READY) } else { Ok(()) }
    }
}

impl Driver {
    fn create_stream(&mut self, is_blocking: bool, is_legacy: bool) -> Result<Handle> {
        let (context, handle) = (self.contexts.current()?, self.new_handle());
        self.streams.all.insert(handle, Stream { context, is_blocking, is_legacy, after: Works::new() });
        Ok(handle)
    }

    /// The stream that a handle means on the calling thread.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        if handle > PER_THREAD {
            let is_alive =
                self.streams.all.get(&handle).is_some_and(|stream| self.contexts.device_of(stream.context).is_ok());
            return if is_alive {
                Ok(handle)
            } else {
                Err(self.violation("a dead stream is used".into(), INVALID_HANDLE))
            };
        }
        let (context, thread) = (self.contexts.current()?, (handle > LEGACY).then(|| std::thread::current().id()));
        if thread.is_some() && self.contexts.family_of(context) != context {
            return Err(INVALID_HANDLE);
        }
        let known = self.streams.defaults.get(&(context, thread)).copied();
        let stream = known.map_or_else(|| self.create_stream(thread.is_some(), thread.is_none()), Ok)?;
        self.streams.defaults.insert((context, thread), stream);
        Ok(stream)
    }

    /// The real driver crashes on an event whose context is destroyed.
    fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        if self.streams.events.get(&handle).is_none_or(|event| self.contexts.device_of(event.context).is_err()) {
            return Err(self.violation("a dead event is used".into(), INVALID_HANDLE));
        }
        self.streams.events.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn record(&mut self, event: Handle, context: Handle, after: Works) -> Result {
        let home = self.event(event)?.context;
        if home != self.contexts.family_of(context) {
            return Err(INVALID_HANDLE);
        }
        self.event(event).map(|event| event.after = after)
    }

    /// A context's own pending work, and what that waits for.
    fn work_of(&self, context: Handle) -> Works {
        let own = self.streams.pending.iter().filter(|(_, (home, _))| self.contexts.covers(context, *home));
        let streams = self.streams.all.values().filter(|stream| self.contexts.covers(context, stream.context));
        own.map(|(&work, _)| work).chain(streams.flat_map(|stream| stream.after.iter().copied())).collect()
    }

    pub fn finish_context(&mut self, context: Handle) {
        self.streams.finish(&self.work_of(context));
    }

    /// Queues work on these addresses, and gives its id.
    pub fn launch(&mut self, stream: Handle, range: Range<usize>) -> Handle {
        let work = self.new_handle();
        self.streams.pending.insert(work, (self.streams.context_of(stream), range));
        self.streams.extend(stream, [work].into());
        work
    }
}

calls! {
    fn cuStreamCreate(driver, out: Out<'_, Handle>, flags: u32) {
        put(out, driver.create_stream(flags & NON_BLOCKING == 0, false)?)
    }

    fn cuStreamDestroy_v2(driver, handle: Handle) {
        driver.eager_stream(handle).map(|stream| _ = driver.streams.all.remove(&stream))
    }

    fn cuStreamGetId(driver, handle: Handle, out: Out<'_, u64>) {
        put(out, driver.eager_stream(handle)? as u64)
    }

    fn cuStreamGetCtx(driver, handle: Handle, out: Out<'_, Handle>) {
        let stream = driver.usable_stream(handle)?;
        put(out, driver.streams.context_of(stream))
    }

    fn cuStreamGetGreenCtx(driver, handle: Handle, out: Out<'_, Handle>) {
        let context = driver.usable_stream(handle).map(|stream| driver.streams.context_of(stream))?;
        put(out, if driver.contexts.family_of(context) == context { 0 } else { context })
    }

    fn cuStreamQuery(driver, handle: Handle) {
        let stream = driver.eager_stream(handle).and_then(|stream| driver.unless_strict().map(|()| stream))?;
        driver.streams.readiness(&driver.streams.before(stream))
    }

    fn cuStreamSynchronize(driver, handle: Handle) {
        let stream = driver.eager_stream(handle).and_then(|stream| driver.unless_strict().map(|()| stream))?;
        driver.streams.finish(&driver.streams.before(stream));
        Ok(())
    }

    fn cuStreamWaitEvent(driver, handle: Handle, event: Handle, _flags: u32) {
        let (stream, after) = (driver.eager_stream(handle)?, driver.event(event)?.after.clone());
        driver.streams.extend(stream, after);
        Ok(())
    }

    fn cuEventCreate(driver, out: Out<'_, Handle>, _flags: u32) {
        let (context, handle) = (driver.contexts.family_of(driver.contexts.current()?), driver.new_handle());
        driver.streams.events.insert(handle, Event { context, after: Works::new() });
        put(out, handle)
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        driver.event(event).map(drop).map(|()| _ = driver.streams.events.remove(&event))
    }

    fn cuEventRecord(driver, event: Handle, handle: Handle) {
        let stream = driver.eager_stream(handle)?;
        driver.record(event, driver.streams.context_of(stream), driver.streams.before(stream))
    }

    fn cuEventQuery(driver, event: Handle) {
        let after = driver.unless_strict().and_then(|()| Ok(driver.event(event)?.after.clone()))?;
        driver.streams.readiness(&after)
    }

    fn cuEventSynchronize(driver, event: Handle) {
        let after = driver.unless_strict().and_then(|()| Ok(driver.event(event)?.after.clone()))?;
        driver.streams.finish(&after);
        Ok(())
    }

    fn cuCtxSynchronize(driver) {
        let context = driver.contexts.current()?;
        driver.unless_capturing_in(context).map(|()| driver.finish_context(context))
    }

    fn cuCtxRecordEvent(driver, context: Handle, event: Handle) {
        driver.contexts.device_of(context).and_then(|_| driver.unless_capturing_in(context))?;
        driver.record(event, context, driver.work_of(context))
    }

    fn fakeLaunch(driver, handle: Handle, address: usize, len: usize, out: Out<'_, Handle>) {
        let stream = driver.eager_stream(handle)?;
        driver.check_access(stream, address, len).or(Err(ILLEGAL_ADDRESS))?;
        put(out, driver.launch(stream, address..address + len))
    }

    fn fakeIsPending(driver, address: usize, len: usize, out: Out<'_, bool>) {
        put(out, driver.streams.is_in_use(&(address..address + len)))
    }

    fn fakeIsOrdered(driver, address: usize, len: usize, handle: Handle, out: Out<'_, bool>) {
        let before = driver.stream(handle).map(|stream| driver.streams.before(stream))?;
        let mut pending = driver.streams.pending.iter().filter(|(work, _)| !before.contains(work));
        put(out, !pending.any(|(_, (_, used))| used.start < address + len && address < used.end))
    }
}
