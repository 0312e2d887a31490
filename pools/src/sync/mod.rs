//! Locks and gates that cost their usual thread only plain loads and stores.
//!
//! Both rest on one handshake. The usual thread announces itself with a store and then checks that it is still
//! welcome; a visitor withdraws the welcome and then checks for an announcement. Each side needs a fence between its
//! two steps. The visitor, who is rare, pays for both with `membarrier`. Where that call is missing, locks are never
//! biased and gates use real fences. If it is denied later, the visitor waits the other threads' stores out, once for
//! each lock or gate.
//!
//! `gate` and `lock` take all they need from `platform`, so that `tests/loom.rs` can run them under loom.

mod fork;
mod gate;
mod lock;
mod machine;
mod no_fork;
pub(crate) mod platform;

pub(crate) use gate::{Gate, Inside, rarely};
pub(crate) use lock::{Guard, Lock};
pub use no_fork::{NoFork, lock_briefly};
