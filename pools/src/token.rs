//! What `Pool::hold` gives on a built-in pool.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// It tells of its block's free, which comes before the end of the hold.
#[derive(Default)]
pub struct Token {
    is_freed: AtomicBool,
    alarm: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Token {
    /// Has the free call `alarm`, under the pool's lock. Only the first counts.
    pub fn set_alarm(&self, alarm: impl Fn() + Send + Sync + 'static) {
        self.alarm.get_or_init(|| Box::new(alarm));
    }

    /// It is true by the time of the alarm.
    pub fn is_freed(&self) -> bool {
        self.is_freed.load(SeqCst)
    }

    pub(crate) fn note_free(&self) {
        self.is_freed.store(true, SeqCst);
        self.alarm.get().into_iter().for_each(|alarm| alarm());
    }
}
