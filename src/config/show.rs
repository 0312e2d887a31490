//! A `Config` with its defaults filled in, as data and as TOML.

use super::parse::Builder;
use super::{Config, Spec};
use crate::{Limit, Value};
use serde::ser::{Serialize, SerializeMap, Serializer};
use std::fmt;
use umpool_providers::settings::{Codec, Plain, Size};

/// A map that keeps its order.
struct Table<'a, T>(Vec<(&'a str, T)>);

impl<T: Serialize> Serialize for Table<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// The kind, then the keys that name other entries, then the settings.
fn table<'a>(spec: &Spec<impl Builder>, links: &[(&'a str, Option<&String>)]) -> Table<'a, Value> {
    let (kind, settings) = match spec {
        Spec::BuiltIn(params) => (params.kind_name(), params.settings()),
        Spec::Custom(kind, settings) => (*kind, settings.clone().into_iter().collect()),
    };
    let links = links.iter().filter_map(|(key, name)| Some((*key, Value::Text((*name)?.clone()))));
    Table([("kind", Value::Text(kind.into()))].into_iter().chain(links).chain(settings).collect())
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let providers = self.providers.iter().map(|provider| {
            (&*provider.name, table(&provider.spec, &[("pool", provider.pool.map(|index| &self.pools[index].name))]))
        });
        let pools = self.pools.iter().map(|pool| {
            let shared = pool.shared_limit.map(|index| &self.shared_limits[index].0);
            let budget = pool.budget.map(|index| &self.budgets[index].0);
            let links =
                [("provider", Some(&self.providers[pool.provider].name)), ("shared_limit", shared), ("budget", budget)];
            let mut table = table(&pool.spec, &links);
            if let Some(trace) = &pool.trace {
                table.0.push(("trace", Plain::show(&trace.path)));
                table.0.push(("flight_recorder", Plain::show(&trace.flight_recorder)));
                table.0.extend(trace.call_sites.then(|| ("call_sites", Plain::show(&true))));
            }
            (&*pool.name, table)
        });
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &1)?;
        if !self.shared_limits.is_empty() {
            let limits = self.shared_limits.iter().map(|(name, size)| (name.as_str(), Size::show(size)));
            map.serialize_entry("shared_limits", &Table(limits.collect()))?;
        }
        if !self.budgets.is_empty() {
            let budgets = self.budgets.iter().map(|(name, limit)| (name.as_str(), Limit::show(limit)));
            map.serialize_entry("budgets", &Table(budgets.collect()))?;
        }
        map.serialize_entry("providers", &Table(providers.collect()))?;
        map.serialize_entry("pools", &Table(pools.collect()))?;
        map.end()
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}
