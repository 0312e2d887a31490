//! The disjoint pool's paths under `umfCtlGet`.

use super::pool::Pool;
use super::pool_params::Params;
use crate::abi::{Code, Outcome, given};
use crate::ctl::{Query, WRITE};
use umpool::BucketStats;

/// The buckets as UMF numbers them: powers of two up to 2 GiB, and the midpoints that are multiples of the smallest.
fn bucket_sizes(params: &Params) -> impl Iterator<Item = usize> {
    let smallest = params.min_bucket_size.max(8);
    let sizes = (smallest.ilog2()..=31).flat_map(|shift| [2 << shift >> 1, 3 << shift >> 1]);
    sizes.filter(move |size| *size <= 1 << 31 && size % params.min_bucket_size == 0)
}

/// One figure of a bucket. UMF counts slabs from trace level 1, and calls from level 2.
fn figure(params: &Params, name: &str) -> Outcome<impl Fn(&BucketStats) -> usize> {
    let (level, get): (_, fn(&BucketStats) -> usize) = match name {
        "stats.alloc_num" => (2, |bucket| bucket.allocations as usize),
        "stats.alloc_pool_num" => (2, |bucket| (bucket.allocations - bucket.misses) as usize),
        "stats.free_num" => (2, |bucket| bucket.frees as usize),
        "stats.curr_slabs_in_use" => (1, |bucket| bucket.slabs_in_use),
        "stats.curr_slabs_in_pool" => (1, |bucket| bucket.slabs_kept),
        "stats.max_slabs_in_use" => (1, |bucket| bucket.peak_slabs_in_use),
        "stats.max_slabs_in_pool" => (1, |bucket| bucket.peak_slabs_kept),
        _ => return Err(Code::NO_PATH),
    };
    let is_counted = params.trace >= level;
    if params.trace == 0 {
        Err(Code::UNSUPPORTED)
    } else {
        Ok(move |bucket: &_| if is_counted { get(bucket) } else { 0 })
    }
}

pub fn answer(own: &Pool, mut query: Query) -> Outcome {
    let (params, buckets) = (&own.params, own.pool.stats().buckets);
    let unit = if params.has_small_slabs() { 1 } else { 4096 };
    let slab_size = |bucket: &BucketStats| bucket.block_bytes.max(params.slab_min_size.next_multiple_of(unit));
    let group = query.word();
    let bucket = (group == "buckets").then(|| query.number()).flatten();
    let leaf = query.leaf();
    if let Some(index) = bucket {
        let size = given(bucket_sizes(params).nth(index))?;
        let own = buckets.iter().filter(|it| it.block_bytes == size);
        return query.give(if leaf == "size" { size } else { own.map(figure(params, &leaf)?).sum() });
    }
    let value = match format!("{group}.{leaf}").as_str() {
        _ if group == "params" && query.kind == WRITE => return Err(Code::UNSUPPORTED),
        "params.slab_min_size" => params.slab_min_size,
        "params.max_poolable_size" => params.max_poolable_size,
        "params.capacity" => params.capacity,
        "params.min_bucket_size" => params.min_bucket_size,
        "params.pool_trace" => return query.give(params.trace),
        "buckets.count" => bucket_sizes(params).count(),
        "stats.used_memory" => buckets.iter().map(|it| (it.allocations - it.frees) as usize * it.block_bytes).sum(),
        "stats.reserved_memory" => buckets.iter().map(|it| (it.slabs_in_use + it.slabs_kept) * slab_size(it)).sum(),
        name => buckets.iter().map(figure(params, name)?).sum(),
    };
    query.give(value)
}
