//! A config's pools one by one, for the preloaded libraries, which choose them by their memory.

use super::{Config, PoolEntry, Spec, TraceEntry};
use crate::{Error, MemoryKind, PoolKind, PoolParams, ProviderKind, ProviderParams, Recorder, Result};

/// All that it takes to open one built-in pool on a built-in provider.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Recipe {
    pub name: String,
    pub provider: ProviderParams,
    pub pool: PoolParams,
    pub recorder: Option<Recorder>,
}

impl Config {
    /// The pools on one kind of provider: first the one named `main`, and then the rest in the order of the file.
    #[doc(hidden)]
    pub fn recipes(&self, kind: ProviderKind) -> Vec<Recipe> {
        let budgets = self.open_budgets();
        let recipe = |entry: &PoolEntry| match (&self.providers[entry.provider].spec, &entry.spec) {
            (Spec::BuiltIn(provider), Spec::BuiltIn(pool)) if provider.kind() == kind => {
                let recorder = entry.trace.as_ref().map(TraceEntry::recorder);
                Some(Recipe {
                    name: entry.name.clone(),
                    provider: provider.clone(),
                    pool: entry.within(&budgets, pool),
                    recorder,
                })
            }
            _ => None,
        };
        let (main, others): (Vec<_>, Vec<_>) = self.pools.iter().partition(|entry| entry.name == "main");
        main.into_iter().chain(others).filter_map(recipe).collect()
    }

    /// The pool for the process's heap: one on private OS memory, and by choice the one named `malloc`.
    #[doc(hidden)]
    pub fn heap_recipe(&self) -> Result<Option<Recipe>> {
        let mut all = self.recipes(ProviderKind::Os);
        all.retain(|recipe| recipe.provider.memory_kind() == MemoryKind::System);
        match all.iter().find(|recipe| recipe.name == "malloc").or(all.first()) {
            Some(Recipe { name, pool, .. }) if pool.kind() != PoolKind::Jemalloc => {
                Err(Error::input(format!("pool `{name}` cannot be the process's heap: that needs kind = \"jemalloc\"")))
            }
            chosen => Ok(chosen.cloned()),
        }
    }
}
