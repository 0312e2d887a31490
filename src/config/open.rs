//! From a `Config` to live pools.

use super::{Config, Spec, find, kinds};
use crate::{Pool, PoolSet, Provider, Recorder, Result, SharedLimit};
use std::sync::Arc;

/// Opens each entry once, when it is first needed. After a failure, dropping this closes them all.
struct Opener<'a> {
    config: &'a Config,
    shared_limits: Vec<SharedLimit>,
    providers: Vec<Option<Arc<dyn Provider>>>,
    pools: Vec<Option<Arc<dyn Pool>>>,
}

impl<'a> Opener<'a> {
    fn new(config: &'a Config) -> Self {
        Self {
            config,
            shared_limits: config.shared_limits.iter().map(|&(_, size)| SharedLimit::new(size)).collect(),
            providers: vec![None; config.providers.len()],
            pools: vec![None; config.pools.len()],
        }
    }

    fn provider(&mut self, index: usize) -> Result<Arc<dyn Provider>> {
        if let Some(provider) = &self.providers[index] {
            return Ok(provider.clone());
        }
        let entry = &self.config.providers[index];
        let provider = match (&entry.spec, entry.pool.map(|outer| self.pool(outer)).transpose()?) {
            (Spec::BuiltIn(params), None) => params.build(),
            (Spec::BuiltIn(params), Some(outer)) => {
                crate::nest(&outer, params.size_setting()).and_then(|region| params.clone().region(region).build())
            }
            (Spec::Custom(kind, settings), _) => kinds::PROVIDERS.builder(kind)?(settings),
        };
        let provider =
            provider.map_err(|error| error.context(format_args!("{}: provider `{}`", entry.place, entry.name)))?;
        Ok(self.providers[index].insert(provider).clone())
    }

    fn pool(&mut self, index: usize) -> Result<Arc<dyn Pool>> {
        if let Some(pool) = &self.pools[index] {
            return Ok(pool.clone());
        }
        let entry = &self.config.pools[index];
        let provider = self.provider(entry.provider)?;
        let pool = match (&entry.spec, entry.shared_limit) {
            (Spec::BuiltIn(params), None) => params.build(provider),
            (Spec::BuiltIn(params), Some(limit)) => {
                params.clone().shared_limit(self.shared_limits[limit].clone()).build(provider)
            }
            (Spec::Custom(kind, settings), _) => {
                kinds::POOLS.builder(kind)?(provider, settings).inspect(crate::register)
            }
        };
        let pool = pool.and_then(|pool| match &entry.trace {
            Some((path, events)) => Recorder::new(path).flight_recorder(*events).record(pool),
            None => Ok(pool),
        });
        let pool = pool.map_err(|error| error.context(format_args!("{}: pool `{}`", entry.place, entry.name)))?;
        Ok(self.pools[index].insert(pool).clone())
    }
}

impl Config {
    /// Opens every pool. If one fails, nothing stays open.
    pub fn open(&self) -> Result<PoolSet> {
        let mut opener = Opener::new(self);
        let pools = self.pool_names().enumerate().map(|(index, name)| Ok((name.to_string(), opener.pool(index)?)));
        pools.collect()
    }

    /// Opens one pool, and only what it needs.
    pub fn open_pool(&self, name: &str) -> Result<Arc<dyn Pool>> {
        Opener::new(self).pool(find("pool", name, self.pool_names())?)
    }
}
