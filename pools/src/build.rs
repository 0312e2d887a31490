//! Makes a pool of each kind. No other module knows them all.

use crate::budget::Allowance;
use crate::checked::checked;
use crate::inside::Inside;
use crate::shell::Shell;
use crate::siblings::{self, Supply};
use crate::source::Source;
use crate::strategy::Strategy;
use crate::{Pool, PoolKind, PoolParams, disjoint, jemalloc, proxy, stream};
use std::sync::Arc;
use umpool_providers::{Provider, Result};

/// Makes a pool known to its siblings, and to lookups by pointer.
fn publish<S: Strategy>(shell: Arc<Shell<S>>) -> Arc<dyn Pool> {
    siblings::enrol(
        [Supply::of(shell.provider()), Supply::under(shell.strategy().source().allowance())],
        Arc::<Shell<S>>::downgrade(&shell),
    );
    let pool = checked(shell);
    crate::register(&pool);
    pool
}

impl PoolParams {
    /// Opens the pool. It takes no memory yet.
    pub fn build(&self, provider: Arc<dyn Provider>) -> Result<Arc<dyn Pool>> {
        self.build_on(self.source(provider, None)?)
    }

    /// Opens a pool on the same memory as `other`. The limit and budget of `other` cover both.
    #[doc(hidden)]
    pub fn build_beside(&self, provider: Arc<dyn Provider>, other: &dyn Pool) -> Result<Arc<dyn Pool>> {
        self.build_on(self.source(provider, other.inside().map(Inside::allowance))?)
    }

    fn build_on(&self, mut source: Source) -> Result<Arc<dyn Pool>> {
        if matches!(self.kind(), PoolKind::Disjoint | PoolKind::Proxy) {
            source.spare_mappings(self.kind() == PoolKind::Disjoint);
        }
        let pool: Arc<dyn Pool> = match self.kind() {
            PoolKind::Jemalloc => publish(jemalloc::Jemalloc::open(source, &self.values)?),
            PoolKind::Disjoint => publish(Arc::new(Shell::new(disjoint::Disjoint::new(source, self)?))),
            PoolKind::Proxy => publish(Arc::new(Shell::new(proxy::Proxy::new(source, self.values.cache)))),
            PoolKind::Stream => publish(Arc::new(Shell::new(stream::StreamOrdered::new(source, &self.values)?))),
        };
        log::debug!("opened a {pool:?}");
        Ok(pool)
    }

    /// Opens a `jemalloc` pool that logs nothing and that `lookup` does not know: the global allocator's.
    #[doc(hidden)]
    pub fn build_private(&self, provider: Arc<dyn Provider>) -> Result<Arc<Shell<jemalloc::Jemalloc>>> {
        jemalloc::Jemalloc::open(self.source(provider, None)?, &self.values)
    }

    fn source(&self, provider: Arc<dyn Provider>, beside: Option<Arc<Allowance>>) -> Result<Source> {
        self.validate()?;
        let budget = || self.budget.as_ref().map(|budget| budget.join(provider.info())).transpose();
        let outer = beside.map_or_else(budget, |beside| Ok(Some(beside)))?;
        Source::new(provider, &self.values, outer)
    }
}
