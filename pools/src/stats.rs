//! Statistics.

use std::collections::BTreeMap;

/// A pool's statistics. They are exact when no other thread is inside the pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Usable bytes of the blocks that callers have.
    pub live_bytes: usize,
    /// The number of those blocks.
    pub live_blocks: usize,
    /// Bytes of freed blocks that wait for device work, a graph or another process.
    pub pending_bytes: usize,
    /// Bytes taken from the provider.
    pub held_bytes: usize,
    /// The most that were held at once.
    pub peak_held_bytes: usize,
    /// The largest block that the pool could give without growing or stitching.
    pub largest_free_bytes: usize,
    /// The limit on `held_bytes`.
    pub limit_bytes: Option<usize>,
    /// Calls that took, mapped, purged or returned memory.
    pub provider_calls: u64,
    /// Requests that failed for lack of memory.
    pub out_of_memory_errors: u64,
    /// Figures that only this kind of pool has.
    #[serde(flatten)]
    pub details: BTreeMap<&'static str, u64>,
    /// For a `disjoint` pool, each bucket that has been used.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub buckets: Vec<BucketStats>,
}

/// One bucket of a `disjoint` pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct BucketStats {
    /// The size of its blocks.
    pub block_bytes: usize,
    /// Blocks given out.
    pub allocations: u64,
    /// Blocks taken back.
    pub frees: u64,
    /// Allocations that needed a new slab.
    pub misses: u64,
    /// Slabs with live blocks.
    pub slabs_in_use: usize,
    /// Empty slabs that are kept.
    pub slabs_kept: usize,
    /// The most slabs that were in use. Where threads have copies of the bucket, it is the sum of their peaks.
    pub peak_slabs_in_use: usize,
    /// The most slabs that were kept, in the same way.
    pub peak_slabs_kept: usize,
}

impl Stats {
    /// Every single figure, by name. An absent limit is left out.
    pub fn figures(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let common = [
            ("live_bytes", self.live_bytes as u64),
            ("live_blocks", self.live_blocks as u64),
            ("pending_bytes", self.pending_bytes as u64),
            ("held_bytes", self.held_bytes as u64),
            ("peak_held_bytes", self.peak_held_bytes as u64),
            ("largest_free_bytes", self.largest_free_bytes as u64),
            ("provider_calls", self.provider_calls),
            ("out_of_memory_errors", self.out_of_memory_errors),
        ];
        let limit = self.limit_bytes.map(|limit| ("limit_bytes", limit as u64));
        common.into_iter().chain(limit).chain(self.details.iter().map(|(&name, &value)| (name, value)))
    }

    /// One of the `figures`.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.figures().find_map(|(known, value)| (known == name).then_some(value))
    }
}
