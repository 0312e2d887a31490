//! Named pools, and their statistics together.

use crate::{Pool, Result, Stats};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The figures that only ever rise. All others are gauges.
const COUNTERS: [&str; 5] =
    ["provider_calls", "out_of_memory_errors", "views_made", "stitched_blocks", "cross_stream_waits"];

/// Pools by name: those of a config, or any that are collected into one.
///
/// ```
/// let pools = umpool::Config::parse("providers.ram.kind = 'os'\n[pools.main]")?.open()?;
/// assert_eq!(pools.stats()["main"].live_bytes, 0);
/// assert!(pools.prometheus().contains(r#"umpool_live_bytes{pool="main",kind="jemalloc"} 0"#));
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PoolSet {
    pools: Vec<(String, Arc<dyn Pool>)>,
}

impl FromIterator<(String, Arc<dyn Pool>)> for PoolSet {
    fn from_iter<I: IntoIterator<Item = (String, Arc<dyn Pool>)>>(pools: I) -> Self {
        Self { pools: pools.into_iter().collect() }
    }
}

impl PoolSet {
    /// The pool of this name.
    pub fn get(&self, name: &str) -> Result<&Arc<dyn Pool>> {
        Ok(&self.pools[crate::config::find("pool", name, self.iter().map(|(name, _)| name))?].1)
    }

    /// Every pool with its name, in the order of the file.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Arc<dyn Pool>)> + Clone {
        self.pools.iter().map(|(name, pool)| (name.as_str(), pool))
    }

    /// Every pool's statistics, ready for any serde format.
    pub fn stats(&self) -> BTreeMap<String, Stats> {
        self.iter().map(|(name, pool)| (name.to_string(), pool.stats())).collect()
    }

    /// Every pool's statistics, in Prometheus's text format.
    pub fn prometheus(&self) -> String {
        let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let mut families: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (name, pool) in self.iter() {
            for (figure, value) in pool.stats().figures() {
                let sample = format!("{{pool=\"{}\",kind=\"{}\"}} {value}\n", escape(name), escape(pool.kind()));
                families.entry(figure).or_default().push(sample);
            }
        }
        let family = |(figure, samples): (&str, Vec<String>)| {
            let (suffix, kind) = if COUNTERS.contains(&figure) { ("_total", "counter") } else { ("", "gauge") };
            let name = format!("umpool_{figure}{suffix}");
            samples.iter().fold(format!("# TYPE {name} {kind}\n"), |text, sample| text + &name + sample)
        };
        families.into_iter().map(family).collect()
    }
}
