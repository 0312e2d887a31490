//! Pools on the same device, or with the same budget, give their spare memory back before one of them fails.

use crate::budget::Allowance;
use crate::sync::Lock;
use std::sync::{Arc, LazyLock, Weak};
use umpool_providers::{MemoryKind, Provider};

pub(crate) trait Sibling: Send + Sync {
    /// Gives back about that much of what it has cached. With `may_wait`, it first waits for the work on that.
    fn give_way(&self, bytes: usize, may_wait: bool);
}

/// What pools have in common if one's memory can become another's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Supply {
    /// A driver's memory, whichever provider reaches it.
    Driver(&'static str, MemoryKind, Option<u32>),
    /// The address of a provider.
    Provider(usize),
    /// The address of an allowance.
    Budget(usize),
}

impl Supply {
    pub(crate) fn of(provider: &Arc<dyn Provider>) -> Self {
        match provider.info() {
            info if info.context != 0 => Self::Driver(info.kind, info.memory, info.device),
            _ => Self::Provider(Arc::as_ptr(provider).addr()),
        }
    }

    pub(crate) fn under(allowance: &Allowance) -> Self {
        Self::Budget(std::ptr::from_ref(allowance.outermost()).addr())
    }
}

type Pools = Vec<([Supply; 2], Weak<dyn Sibling>)>;

static POOLS: LazyLock<Lock<Pools>> = LazyLock::new(|| Lock::new(Vec::new()));

pub(crate) fn enrol(supplies: [Supply; 2], pool: Weak<dyn Sibling>) {
    let mut pools = POOLS.lock();
    pools.retain(|(_, known)| known.strong_count() > 0);
    pools.push((supplies, pool));
}

/// The other pools of a supply. No lock is held while the caller has one.
pub(crate) fn others(supply: Supply, asker: &dyn Sibling) -> impl Iterator<Item = Arc<dyn Sibling>> {
    let is_other =
        |(of, pool): &&([Supply; 2], Weak<_>)| of.contains(&supply) && !std::ptr::addr_eq(pool.as_ptr(), asker);
    let others: Vec<_> = POOLS.lock().iter().filter(is_other).map(|(_, pool)| pool.clone()).collect();
    others.into_iter().filter_map(|pool| pool.upgrade())
}
