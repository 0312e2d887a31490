//! From a `Config` to live pools.

use super::{Config, PoolEntry, Spec, find, kinds};
use crate::{Budget, Error, Limit, Pool, PoolSet, Provider, Result, SharedLimit};
use std::sync::Arc;

/// Opens each entry once, when it is first needed. After a failure, dropping this closes them all.
struct Opener<'a> {
    config: &'a Config,
    shared_limits: Vec<SharedLimit>,
    budgets: Vec<Budget>,
    providers: Vec<Option<Arc<dyn Provider>>>,
    pools: Vec<Option<Arc<dyn Pool>>>,
}

impl<'a> Opener<'a> {
    fn new(config: &'a Config) -> Self {
        Self {
            config,
            shared_limits: config.shared_limits.iter().map(|&(_, size)| SharedLimit::new(size)).collect(),
            budgets: config.open_budgets(),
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
            (Spec::BuiltIn(params), None) => entry.within(&self.budgets, params).build(provider),
            (Spec::BuiltIn(params), Some(limit)) => {
                entry.within(&self.budgets, params).shared_limit(self.shared_limits[limit].clone()).build(provider)
            }
            (Spec::Custom(kind, settings), _) => {
                kinds::POOLS.builder(kind)?(provider, settings).inspect(crate::register)
            }
        };
        let pool = entry.finish(pool)?;
        Ok(self.pools[index].insert(pool).clone())
    }
}

impl PoolEntry {
    /// Adds its trace, or its place to an error.
    fn finish(&self, pool: Result<Arc<dyn Pool>>) -> Result<Arc<dyn Pool>> {
        let pool = pool.and_then(|pool| match &self.trace {
            Some(trace) => trace.recorder().record(pool),
            None => Ok(pool),
        });
        pool.map_err(|error| error.context(format_args!("{}: pool `{}`", self.place, self.name)))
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

    /// Opens a region of `main`, which is this config's pool of that name: a pool on the same provider, and within the same
    /// limit and budget. It has the settings of the config's pool `name` if there is one, and otherwise those of `main`.
    #[doc(hidden)]
    pub fn open_region(&self, name: &str, (main_name, main): (&str, &dyn Pool)) -> Result<Arc<dyn Pool>> {
        let base = &self.pools[find("pool", main_name, self.pool_names())?];
        let own = self.pools.iter().find(|entry| entry.name == name && name != main_name);
        let entry = own.unwrap_or(base);
        let fits = entry.provider == base.provider && (entry.budget.is_none() || entry.budget == base.budget);
        match (&entry.spec, own) {
            (Spec::BuiltIn(params), None) => {
                params.clone().limit(Limit::None).build_beside(main.provider().clone(), main)
            }
            (Spec::BuiltIn(params), Some(_)) if fits => {
                entry.finish(params.build_beside(main.provider().clone(), main))
            }
            _ => entry.finish(Err(Error::input(format!(
                "a region needs a built-in kind, and the provider and budget of `{main_name}`"
            )))),
        }
    }
}
