//! Reads allocation traces, replays them through any [`Pool`](umpool_pools::Pool), explains them, and tunes for them.
//!
//! Depend on the `umpool` crate, which re-exports this one as `umpool::trace`.
//!
//! ```
//! # use umpool_pools::{PoolKind, PoolParams};
//! # use umpool_providers::{ProviderKind, ProviderParams};
//! # use umpool_trace::{Cause, Replayer, Reporter, Trace};
//! let log = "Action,Pointer,Size\nallocate,0x1000,3000000000\nallocate failure,0x0,6000000000\n";
//! let traces = Trace::read("job", log.as_bytes())?;
//!
//! let pool = PoolParams::new(PoolKind::Stream).build(ProviderParams::new(ProviderKind::Sim).build()?)?;
//! let outcome = Replayer::new(&traces[0]).verify(true).run(&*pool);
//! assert!(outcome.error.is_none() && outcome.peak_held_bytes < 3_010_000_000);
//!
//! let report = Reporter::new(&traces).device_size(8 << 30).run()?;
//! assert_eq!(report.cause(), Some(Cause::TooMuchLive));
//! # Ok::<(), umpool_providers::Error>(())
//! ```

mod pass;
mod read;
mod replay;
mod report;
mod simulate;
mod sites;
mod text;
mod trace;
mod tune;
#[doc(hidden)]
#[allow(missing_docs, reason = "only the command uses it")]
pub mod verify;

pub use replay::{Outcome, Replayer};
pub use report::{Cause, Report, Reporter};
pub use simulate::{Contender, Progress};
#[doc(hidden)]
pub use text::plain;
pub use trace::{Failure, Trace};
pub use tune::{Candidate, Tuner, Tuning};
