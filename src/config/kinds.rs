//! Kinds of provider and pool that a program adds, so that a config file can name them.

use crate::{Error, Pool, PoolKind, Provider, ProviderKind, Result, Value};
use dashmap::DashMap;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

/// The keys that a config file gave to a registered kind.
pub type Settings = BTreeMap<&'static str, Value>;

type BuildProvider = dyn Fn(&Settings) -> Result<Arc<dyn Provider>> + Send + Sync;
type BuildPool = dyn Fn(Arc<dyn Provider>, &Settings) -> Result<Arc<dyn Pool>> + Send + Sync;
type Keys = &'static [&'static str];

pub(super) struct Kinds<Build: ?Sized>(DashMap<&'static str, (Keys, Arc<Build>)>);

pub(super) static PROVIDERS: LazyLock<Kinds<BuildProvider>> = LazyLock::new(|| Kinds(DashMap::new()));
pub(super) static POOLS: LazyLock<Kinds<BuildPool>> = LazyLock::new(|| Kinds(DashMap::new()));

impl<Build: ?Sized> Kinds<Build> {
    fn add(&self, name: &'static str, keys: Keys, build: Arc<Build>) -> Result<()> {
        match self.0.entry(name) {
            dashmap::Entry::Vacant(entry) => {
                entry.insert((keys, build));
                Ok(())
            }
            _ => Err(Error::argument(format!("the kind `{name}` is registered already"))),
        }
    }

    pub(super) fn keys(&self, name: &str) -> Option<(&'static str, Keys)> {
        self.0.iter().find(|kind| kind.key().eq_ignore_ascii_case(name.trim())).map(|kind| (*kind.key(), kind.0))
    }

    pub(super) fn builder(&self, name: &str) -> Result<Arc<Build>> {
        self.0.get(name).map(|kind| kind.1.clone()).ok_or_else(|| Error::argument("the kind is not registered"))
    }
}

fn check_name<BuiltIn: std::str::FromStr>(name: &str) -> Result<()> {
    name.parse::<BuiltIn>().map_or(Ok(()), |_| Err(Error::argument(format!("`{name}` is a built-in kind"))))
}

/// Lets config files say `kind = name` for a provider, with any of `keys`. It lasts as long as the process.
pub fn register_provider_kind(
    name: &'static str,
    keys: &'static [&'static str],
    build: impl Fn(&Settings) -> Result<Arc<dyn Provider>> + Send + Sync + 'static,
) -> Result<()> {
    check_name::<ProviderKind>(name)?;
    PROVIDERS.add(name, keys, Arc::new(build))
}

/// Lets config files say `kind = name` for a pool, with any of `keys`. It lasts as long as the process.
pub fn register_pool_kind(
    name: &'static str,
    keys: &'static [&'static str],
    build: impl Fn(Arc<dyn Provider>, &Settings) -> Result<Arc<dyn Pool>> + Send + Sync + 'static,
) -> Result<()> {
    check_name::<PoolKind>(name)?;
    POOLS.add(name, keys, Arc::new(build))
}
