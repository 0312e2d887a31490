//! Carries events from the allocating threads to a writer thread, in one order.

use super::clock::Clock;
use super::entry::{Action, Entry};
use super::journal::Journal;
use crate::sync::{Lock, platform::seat};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};
use std::thread::Thread;
use std::time::Duration;
use umpool_providers::fork::Origin;
use umpool_providers::{Result, Stream, lock, sys};

const INTERVAL: Duration = Duration::from_millis(10);
/// With this many events waiting, the writer is woken early.
const BATCH: usize = 8 << 10;
/// With this many, the caller does the writing, so that a slow disk cannot fill the memory.
const BACKLOG: usize = 256 << 10;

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
    waiting: Lock<Vec<Entry>>,
    clock: Clock,
    origin: Origin,
    is_stopped: AtomicBool,
    writer: OnceLock<Thread>,
    /// With the vector that `waiting` is swapped for. Locked before `waiting`, and never in a forked child.
    journal: Mutex<Option<(Journal, Vec<Entry>)>>,
}

impl Queue {
    pub(super) fn start(journal: Journal) -> Result<Arc<Self>> {
        let queue = Arc::new(Self {
            waiting: Lock::new(Vec::new()),
            clock: Clock::start(),
            origin: Origin::here(),
            is_stopped: AtomicBool::new(false),
            writer: OnceLock::new(),
            journal: Mutex::new(Some((journal, Vec::new()))),
        });
        let shared = queue.clone();
        let writer = sys::spawn("umpool-trace", move || {
            while shared.is_on() {
                shared.flush();
                std::thread::park_timeout(INTERVAL);
            }
        })?;
        queue.writer.get_or_init(|| writer);
        let mut queues = QUEUES.lock();
        queues.retain(|known| known.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        Ok(queue)
    }

    fn is_on(&self) -> bool {
        !self.is_stopped.load(Relaxed) && !self.origin.is_forked()
    }

    pub(super) fn push(&self, action: Action, address: usize, size: usize, stream: Stream) {
        self.recording(|thread| self.add(Entry { time: self.clock.ticks(), address, size, stream, thread, action }));
    }

    /// Gives `work` the thread's id. The pool may be the process's heap, so what recording allocates is not recorded.
    fn recording(&self, work: impl FnOnce(u32)) {
        let Some(seat) = seat().filter(|seat| self.is_on() && !seat.is_recording.load(Relaxed)) else { return };
        if seat.kernel_id.load(Relaxed) == 0 {
            seat.kernel_id.store(sys::thread_id(), Relaxed);
        }
        seat.is_recording.store(true, Relaxed);
        work(seat.kernel_id.load(Relaxed));
        seat.is_recording.store(false, Relaxed);
    }

    fn add(&self, entry: Entry) {
        let mut waiting = self.waiting.lock();
        waiting.push(entry);
        let count = waiting.len();
        drop(waiting);
        match count {
            BATCH => self.writer.get().into_iter().for_each(Thread::unpark),
            BACKLOG.. => self.write(),
            _ => {}
        }
    }

    pub(super) fn flush(&self) {
        self.recording(|_| self.write());
    }

    fn write(&self) {
        let mut open = lock(&self.journal);
        let Some((journal, batch)) = &mut *open else { return };
        std::mem::swap(batch, &mut self.waiting.visit());
        let microseconds = self.clock.scale();
        if let Err(warning) =
            journal.write(batch.drain(..).map(|entry| Entry { time: microseconds(entry.time), ..entry }))
        {
            self.is_stopped.store(true, Relaxed);
            *open = None;
            drop(open);
            log::warn!("{warning}");
        }
    }

    /// Writes what is waiting, and closes the file.
    pub(super) fn stop(&self) {
        self.flush();
        if self.is_on() {
            self.is_stopped.store(true, Relaxed);
            lock(&self.journal).take().into_iter().for_each(|(journal, _)| journal.close());
        }
    }
}
