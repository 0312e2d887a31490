//! `PoolParams`, the one road to a built-in pool.

use crate::limit::MAX_SIZE;
use crate::{Budget, Contract, Limit, OwnerStreamReuse, SharedLimit};
use umpool_providers::settings::{Plain, Size};
use umpool_providers::{Error, MemoryKind, Result, choices, settings};

choices! {
    /// The built-in pools.
    pub enum PoolKind {
        /// Size classes and thread caches, for many small blocks and many threads.
        Jemalloc = "jemalloc",
        /// Buckets of slabs, with the parameters of UMF's disjoint pool.
        Disjoint = "disjoint",
        /// Each block is a chunk of its own, from the provider.
        Proxy = "proxy",
        /// Stream-ordered good fit with page stitching, for GPU tensors and buffers.
        Stream = "stream",
    }
}

impl PoolKind {
    /// The kind that suits this memory best: `Stream` on a device, and `Jemalloc` elsewhere.
    pub fn default_for(memory: MemoryKind) -> Self {
        if memory == MemoryKind::Device { Self::Stream } else { Self::Jemalloc }
    }
}

/// Describes a pool. A setting that does not apply to the kind is an error.
///
/// ```
/// # use umpool_pools::{Limit, PoolKind, PoolParams};
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// let device = ProviderParams::new(ProviderKind::Sim).size(10 << 30).build()?;
/// let pool = PoolParams::new(PoolKind::Stream).limit(Limit::Percent(90.0)).build(device)?;
/// assert_eq!(pool.stats().limit_bytes, Some(9 << 30));
/// # Ok::<(), umpool_providers::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PoolParams {
    kind: PoolKind,
    pub(crate) values: Values,
    pub(crate) shared_limit: Option<SharedLimit>,
    pub(crate) budget: Option<Budget>,
    pub(crate) has_small_slabs: bool,
}

settings! {
    PoolParams(PoolKind) {
        /// The most bytes to hold from the provider; none by default.
        limit: Limit as Limit = Limit::None, for Jemalloc | Disjoint | Proxy | Stream;
        /// What callers of `alloc_async` and `free_async` promise; `StreamOrdered` by default.
        contract: Contract as Plain = Contract::StreamOrdered, for Jemalloc | Disjoint | Proxy | Stream;
        /// When memory that was freed under the owner-stream contract can go to others; `WhenFull` by default.
        owner_stream_reuse: OwnerStreamReuse as Plain = OwnerStreamReuse::WhenFull, for Jemalloc | Disjoint | Proxy | Stream;
        /// Whether `alloc_async` may give a stream a block that it has just freed, on any memory. The host must then
        /// wait for the stream before it touches the block. Off by default; a `stream` pool on a device always does so.
        reuse_on_stream: bool as Plain = false, for Jemalloc | Disjoint | Proxy | Stream;
        /// The most bytes of freed blocks to keep, for later requests of about their size; 0 by default.
        cache: usize as Size = 0, for Proxy;
        /// The largest step by which a pool grows when it grows by chunks; 64 MiB by default.
        chunk_size: usize as Size = 64 << 20, for Jemalloc | Stream;
        /// How many arenas threads are spread over; 0, the default, is four for each processor.
        arenas: u32 as Plain = 0, for Jemalloc;
        /// The most bytes that each thread caches; 8 MiB by default.
        thread_cache: usize as Size = 8 << 20, for Jemalloc;
        /// The most that all threads cache together, beyond 128 KiB each; 64 MiB by default.
        all_thread_caches: usize as Size = 64 << 20, for Jemalloc;
        /// Whether a thread gives idle OS memory back while nobody calls the pool. With `None`, the default, one does,
        /// except under `libumpool_malloc.so`.
        decay_thread: Option<bool> as Plain = None, for Jemalloc;
        /// Whether a bad free ends the process, where the pool is its heap. With `None`, the default, it does under
        /// `libumpool_malloc.so`, and `GlobalPool` only reports it.
        abort_on_bad_free: Option<bool> as Plain = None, for Jemalloc;
        /// How long memory stays unused before it is given back; 10,000 by default.
        decay_ms: u32 as Plain = 10_000, for Jemalloc;
        /// The least size of a slab, rounded up to 4 KiB; 64 KiB by default.
        slab_min_size: usize as Size = 64 << 10, for Disjoint;
        /// Larger blocks go straight to the provider; 2 MiB by default.
        max_poolable_size: usize as Size = 2 << 20, for Disjoint;
        /// Empty slabs kept by each bucket; 4 by default. Buckets up to half a slab keep at most one.
        capacity: u32 as Plain = 4, for Disjoint;
        /// The smallest bucket, a power of two; 64 by default.
        min_bucket_size: usize as Size = 64, for Disjoint;
        /// Whether to use the provider's pages, if it has them, instead of chunks. On by default.
        pages: bool as Plain = true, for Stream;
        /// The size of each page; 0, the default, lets it grow with the pool.
        page_size: usize as Size = 0, for Stream;
        /// Whether to map scattered free pages side by side instead of growing. On by default.
        stitch: bool as Plain = true, for Stream;
        /// The most stitched views to keep mapped; 1,024 by default.
        max_views: u32 as Plain = 1024, for Stream;
        /// Whether a stream waits, on the device, for a block that another has freed in stream order, instead of
        /// growing the pool. On by default. Turn it off if kernels on different streams wait for each other.
        cross_stream_wait: bool as Plain = true, for Stream;
        /// Whether streams whose waits keep holding work up get caches of their own, and so overlap. The pool may
        /// then hold up to twice the peak live bytes. On by default.
        overlap_streams: bool as Plain = true, for Stream;
        /// The most bytes of host pages with which to back requests that would otherwise fail; 0 by default.
        overflow: usize as Size = 0, for Stream;
    }
}

impl PoolParams {
    /// A pool of this kind with every setting at its default.
    pub fn new(kind: PoolKind) -> Self {
        Self { kind, values: Values::default(), shared_limit: None, budget: None, has_small_slabs: false }
    }

    /// Counts the empty slabs that this `disjoint` pool keeps against a cap that it shares with others.
    #[must_use]
    pub fn shared_limit(mut self, limit: SharedLimit) -> Self {
        self.shared_limit = Some(limit);
        self
    }

    /// Counts what the pool holds against a limit that it shares with others, as well as against its own.
    #[must_use]
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Leaves a `slab_min_size` below 4 KiB as it is, where the provider can start each slab on a page.
    #[doc(hidden)]
    #[must_use]
    pub fn small_slabs(mut self) -> Self {
        self.has_small_slabs = true;
        self
    }

    /// `decay_thread` and `abort_on_bad_free`.
    #[doc(hidden)]
    pub fn heap_choices(&self) -> [Option<bool>; 2] {
        [self.values.decay_thread, self.values.abort_on_bad_free]
    }

    /// The kind given to `new`.
    pub fn kind(&self) -> PoolKind {
        self.kind
    }

    /// Checks the settings without touching a provider.
    pub fn validate(&self) -> Result<()> {
        self.check_keys()?;
        let values = &self.values;
        values.limit.validate()?;
        self.budget.iter().try_for_each(Budget::validate)?;
        let is_page = |size: usize| size.is_power_of_two() && (2 << 20..=1 << 30).contains(&size);
        let rules = [
            (
                "shared_limit",
                self.shared_limit.is_none() || self.kind == PoolKind::Disjoint,
                "is only for kind disjoint",
            ),
            ("chunk_size", (64 << 10..=1 << 40).contains(&values.chunk_size), "must be from 64KiB to 1TiB"),
            ("arenas", values.arenas <= 1024, "must be at most 1024"),
            ("all_thread_caches", values.all_thread_caches <= MAX_SIZE, "must be at most 128TiB"),
            ("thread_cache", values.thread_cache <= 1 << 30, "must be at most 1GiB"),
            ("slab_min_size", (1..=1 << 30).contains(&values.slab_min_size), "must be from 1 to 1GiB"),
            ("max_poolable_size", values.max_poolable_size <= MAX_SIZE, "must be at most 128TiB"),
            ("min_bucket_size", values.min_bucket_size.is_power_of_two(), "must be a power of two"),
            ("min_bucket_size", values.min_bucket_size <= 1 << 30, "must be at most 1GiB"),
            (
                "page_size",
                values.page_size == 0 || is_page(values.page_size),
                "must be 0, or a power of two from 2MiB to 1GiB",
            ),
            ("page_size", values.page_size == 0 || values.pages, "needs pages = true"),
            ("overflow", values.overflow == 0 || values.pages, "needs pages = true"),
            ("overflow", values.overflow <= MAX_SIZE, "must be at most 128TiB"),
            ("max_views", values.max_views <= 65536, "must be at most 65536"),
        ];
        rules.into_iter().find(|(_, holds, _)| !holds).map_or(Ok(()), |(key, _, why)| Err(Error::setting(key, why)))
    }
}
