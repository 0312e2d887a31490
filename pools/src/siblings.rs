//! Pools on the same device give their spare memory back before one of them fails.

use crate::sync::Lock;
use std::sync::{Arc, LazyLock, Weak};
use umpool_providers::{MemoryKind, Provider};

pub(crate) trait Sibling: Send + Sync {
    /// Gives back what it has cached. With `may_wait`, it first waits for the work on that.
    fn give_way(&self, may_wait: bool);
}

/// What pools have in common if one's memory can become another's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Supply {
    /// A driver's memory, whichever provider reaches it.
    Driver(&'static str, MemoryKind, Option<u32>),
    /// The address of a provider.
    Provider(usize),
}

impl Supply {
    pub(crate) fn of(provider: &Arc<dyn Provider>) -> Self {
        match provider.info() {
            info if info.context != 0 => Self::Driver(info.kind, info.memory, info.device),
            _ => Self::Provider(Arc::as_ptr(provider).addr()),
        }
    }
}

type Pools = Vec<(Supply, Weak<dyn Sibling>)>;

static POOLS: LazyLock<Lock<Pools>> = LazyLock::new(|| Lock::new(Vec::new()));

pub(crate) fn enrol(supply: Supply, pool: Weak<dyn Sibling>) {
    let mut pools = POOLS.lock();
    pools.retain(|(_, known)| known.strong_count() > 0);
    pools.push((supply, pool));
}

/// Asks each other pool of the supply to give way, with no lock held.
pub(crate) fn ask(supply: Supply, asker: &dyn Sibling, may_wait: bool) {
    let is_other = |(of, pool): &&(Supply, Weak<_>)| *of == supply && !std::ptr::addr_eq(pool.as_ptr(), asker);
    let others: Vec<_> = POOLS.lock().iter().filter(is_other).map(|(_, pool)| pool.clone()).collect();
    others.iter().filter_map(Weak::upgrade).for_each(|pool| pool.give_way(may_wait));
}
