//! Carries events from the allocating threads to a writer thread, in one order.

use super::clock::Clock;
use super::entry::{Action, Entry};
use super::journal::Journal;
use super::notes::Shortage;
use super::sampler::Sampler;
use crate::meta::MetaVec;
use crate::sync::Lock;
use crate::sync::platform::{Seat, seat};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};
use umpool_providers::fork::Origin;
use umpool_providers::{ProviderInfo, Result, Stream, lock, sys};

const INTERVAL: Duration = Duration::from_millis(10);
/// With this many events waiting, the writer is woken early.
const BATCH: usize = 8 << 10;
/// With this many, the caller does the writing, so that a slow disk cannot fill the memory.
const BACKLOG: usize = 256 << 10;
/// After this many rounds in a row with less than a batch. Shrinking sooner would only mean growing again.
const BURST_IS_OVER: u32 = 100;

/// Pools are often never dropped, so what is waiting is also written at exit.
static QUEUES: LazyLock<Lock<Vec<Weak<Queue>>>> = LazyLock::new(|| {
    extern "C" fn flush_all() {
        let queues = QUEUES.lock().clone();
        queues.iter().filter_map(Weak::upgrade).for_each(|queue| queue.flush());
    }
    sys::at_exit(flush_all);
    Lock::new(Vec::new())
});

pub(super) struct Queue {
    waiting: Lock<MetaVec<Entry>>,
    clock: Clock,
    sampler: Option<Sampler>,
    origin: Origin,
    is_stopped: AtomicBool,
    writer: OnceLock<Thread>,
    /// With the vector that `waiting` is swapped for. Locked before `waiting`, and never in a forked child.
    journal: Mutex<Option<(Journal, MetaVec<Entry>)>>,
}

/// The kernel's number for the calling thread. Asking costs a system call, so its seat keeps the answer.
fn thread_id(seat: Option<&Seat>) -> u32 {
    let Some(seat) = seat else { return sys::thread_id() };
    if seat.kernel_id.load(Relaxed) == 0 {
        seat.kernel_id.store(sys::thread_id(), Relaxed);
    }
    seat.kernel_id.load(Relaxed)
}

impl Queue {
    pub(super) fn start(journal: Journal, call_sites: bool) -> Result<Arc<Self>> {
        let queue = Arc::new(Self {
            waiting: Lock::new(MetaVec::new()),
            clock: Clock::start(),
            sampler: call_sites.then(Sampler::default),
            origin: Origin::here(),
            is_stopped: AtomicBool::new(false),
            writer: OnceLock::new(),
            journal: Mutex::new(Some((journal, MetaVec::new()))),
        });
        let shared = queue.clone();
        let writer = sys::spawn("umpool-trace", move || shared.serve())?;
        queue.writer.get_or_init(|| writer);
        let mut queues = QUEUES.lock();
        queues.retain(|known| known.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        Ok(queue)
    }

    fn is_on(&self) -> bool {
        !self.is_stopped.load(Relaxed) && !self.origin.is_forked()
    }

    pub(super) fn describe(&self, provider: &ProviderInfo) {
        self.write(|journal, _| {
            journal.sheet().describe(provider);
            Ok(())
        });
    }

    #[inline(always)]
    fn entry(&self, action: Action, address: usize, size: usize, stream: Stream) -> Entry {
        let (seat, time) = (seat(), self.clock.ticks());
        let asker = seat.filter(|_| matches!(action, Action::Allocate | Action::Failure));
        let bytes = if action == Action::Failure { usize::MAX } else { size };
        let sample = |(sampler, seat): (&Sampler, _)| sampler.sample(seat, bytes, time ^ (address as u64) << 16);
        let (stack, shift) = self.sampler.as_ref().zip(asker).map_or((0, 0), sample);
        let label = asker.map_or(0, |seat| seat.label.load(Relaxed));
        Entry { time, address, size, stream, thread: thread_id(seat), action, stack, label, shift }
    }

    /// Writes a failed request at once, since the process may be about to end.
    pub(super) fn fail(&self, size: usize, stream: Stream, shortage: impl FnOnce() -> Shortage) {
        if self.is_on() {
            let (entry, shortage) = (self.entry(Action::Failure, 0, size, stream), shortage());
            self.write(|journal, _| journal.fail(Entry { time: self.clock.scale()(entry.time), ..entry }, shortage));
        }
    }

    pub(super) fn push(&self, action: Action, address: usize, size: usize, stream: Stream) {
        if !self.is_on() {
            return;
        }
        let entry = self.entry(action, address, size, stream);
        let mut waiting = self.waiting.lock();
        let count = waiting.push(entry).map(|()| waiting.len());
        drop(waiting);
        match count {
            Ok(BATCH) => self.writer.get().into_iter().for_each(Thread::unpark),
            Ok(BACKLOG..) => self.flush(),
            Ok(_) => {}
            Err(_) => self.write(|_, _| Err(io::ErrorKind::OutOfMemory.into())),
        }
    }

    /// The writer thread's life.
    fn serve(&self) {
        let (mut quiet_rounds, mut last_round) = (0, Instant::now());
        while self.is_on() {
            let passed = std::mem::replace(&mut last_round, Instant::now()).elapsed();
            self.sampler.iter().for_each(|sampler| sampler.rest(passed));
            self.write(|_, batch| {
                quiet_rounds = if batch.len() < BATCH { quiet_rounds + 1 } else { 0 };
                Ok(())
            });
            if quiet_rounds == BURST_IS_OVER {
                self.trim();
                quiet_rounds = 0;
            }
            std::thread::park_timeout(INTERVAL);
        }
    }

    pub(super) fn flush(&self) {
        self.write(|_, _| Ok(()));
    }

    /// Gives back the memory that a burst has left in the journal, and in each of the two vectors in turn.
    pub(super) fn trim(&self) {
        for _ in 0..2 {
            self.write(|journal, batch| {
                journal.shrink();
                (batch.capacity() > 2 * BATCH).then(|| *batch = MetaVec::new());
                Ok(())
            });
        }
    }

    /// Writes what is waiting, and passes that to `then`. An error from either stops the trace.
    fn write(&self, then: impl FnOnce(&mut Journal, &mut MetaVec<Entry>) -> io::Result<()>) {
        let Some(mut open) = self.is_on().then(|| lock(&self.journal)) else { return };
        let Some((journal, batch)) = &mut *open else { return };
        batch.clear();
        std::mem::swap(batch, &mut self.waiting.visit());
        let microseconds = self.clock.scale();
        let written = journal.write(batch.iter().map(|&entry| Entry { time: microseconds(entry.time), ..entry }));
        if let Err(error) = written.and_then(|()| then(journal, batch)) {
            self.is_stopped.store(true, Relaxed);
            let journal = open.take().map(|(journal, _)| journal);
            drop(open);
            *self.waiting.visit() = MetaVec::new();
            journal.map(Journal::close).inspect(|path| log::warn!("the trace {} has stopped: {error}", path.display()));
        } else if let Some(error) = journal.sheet().take_complaint() {
            drop(open);
            log::warn!("a trace goes on without its notes: {error}");
        }
    }

    /// Writes what is waiting, and closes the file.
    pub(super) fn stop(&self) {
        self.flush();
        if self.is_on() {
            self.is_stopped.store(true, Relaxed);
            lock(&self.journal).take().map(|(journal, _)| journal.close());
        }
    }
}
