//! Makes a pool of each kind. No other module knows them all.

use crate::shell::Shell;
use crate::siblings::{self, Supply};
use crate::source::Source;
use crate::strategy::Strategy;
use crate::{Pool, PoolKind, PoolParams, disjoint, jemalloc, proxy, stream};
use std::sync::Arc;
use umpool_providers::{Provider, Result};

/// Makes a pool known to its siblings, and to lookups by pointer.
fn publish<S: Strategy>(shell: Arc<Shell<S>>) -> Arc<dyn Pool> {
    siblings::enrol(Supply::of(shell.provider()), Arc::<Shell<S>>::downgrade(&shell));
    let pool: Arc<dyn Pool> = shell;
    crate::register(&pool);
    pool
}

impl PoolParams {
    /// Opens the pool. It takes no memory yet.
    pub fn build(&self, provider: Arc<dyn Provider>) -> Result<Arc<dyn Pool>> {
        let source = self.source(provider)?;
        let pool: Arc<dyn Pool> = match self.kind() {
            PoolKind::Jemalloc => publish(jemalloc::Jemalloc::open(source, &self.values)?),
            PoolKind::Disjoint => {
                publish(Arc::new(Shell::new(disjoint::Disjoint::new(source, &self.values, &self.shared_limit)?)))
            }
            PoolKind::Proxy => publish(Arc::new(Shell::new(proxy::Proxy::new(source)))),
            PoolKind::Stream => publish(Arc::new(Shell::new(stream::StreamOrdered::new(source, &self.values)?))),
        };
        log::debug!("opened a {pool:?}");
        Ok(pool)
    }

    /// Opens a `jemalloc` pool that logs nothing and that `lookup` does not know: the global allocator's.
    #[doc(hidden)]
    pub fn build_private(&self, provider: Arc<dyn Provider>) -> Result<Arc<Shell<jemalloc::Jemalloc>>> {
        jemalloc::Jemalloc::open(self.source(provider)?, &self.values)
    }

    fn source(&self, provider: Arc<dyn Provider>) -> Result<Source> {
        self.validate()?;
        Source::new(provider, &self.values)
    }
}
