//! The graph captures that are open, in any context.

use crate::driver::{self, Handle};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use umpool::{Keep, Stream};
use umpool_providers::{lock, sys};

/// The stream on which a capture began.
#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    stream: Stream,
    /// For the per-thread stream only.
    thread: Option<(u32, Handle)>,
}

struct Capture {
    origin: Origin,
    context: Handle,
    /// Keeps the pools from waiting for the whole context.
    _gate: Option<Keep>,
}

static OPEN: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Origin {
    pub fn of(stream: Stream) -> Self {
        let thread = || (sys::thread_id(), driver::current_context().unwrap_or(0));
        Self { stream, thread: (stream == Stream::PER_THREAD).then(thread) }
    }
}

pub fn are_open() -> bool {
    COUNT.load(SeqCst) > 0
}

fn change<T>(work: impl FnOnce(&mut Vec<Capture>) -> T) -> T {
    let mut open = lock(&OPEN);
    let result = work(&mut open);
    COUNT.store(open.len(), SeqCst);
    result
}

/// Gives `false` if that stream has a capture already.
pub fn open(origin: Origin, context: Handle, gate: Option<Keep>) -> bool {
    change(|open| {
        let is_new = open.iter().all(|known| known.origin != origin);
        open.extend(is_new.then_some(Capture { origin, context, _gate: gate }));
        is_new
    })
}

pub fn close(origin: Origin) {
    change(|open| open.retain(|known| known.origin != origin));
}

pub fn close_all_in(context: Handle) {
    change(|open| open.retain(|known| known.context != context));
}
