//! The `disjoint` pool: a bucket of slabs for each power of two and each midpoint, as in UMF.

mod bucket;

use crate::page_map::{Entry, PageMap};
use crate::params::PoolParams;
use crate::pool::not_live;
use crate::proxy::Proxy;
use crate::source::{Chunk, Source, persist};
use crate::strategy::{Request, Strategy, Usage, last_byte};
use crate::sync::{Lock, platform::thread_number};
use crate::{Block, BucketStats, PoolKind, Stats};
use bucket::{Bucket, PAGE};
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use umpool_providers::{ErrorKind, Result};

/// Once threads collide on a bucket of small blocks, they spread over this many copies of it.
const COPIES: usize = 16;

/// The slabs on one page of addresses. Slabs are at least a page long, so there are at most two.
struct PageSlabs {
    /// The slab that starts on this page, and the one that starts before it. Each is 0 or a packed `Place`.
    starting: AtomicU64,
    entering: AtomicU64,
}

// SAFETY: zeros are numbers.
unsafe impl Entry for PageSlabs {}

/// Where to look for a block. It is only a hint: the bucket checks it under its lock.
#[derive(Clone, Copy)]
struct Place {
    bucket: usize,
    slab: usize,
}

impl Place {
    fn pack(self, start: usize) -> u64 {
        (self.slab as u64) << 32 | (self.bucket as u64 + 1) << 16 | (start % PAGE) as u64
    }
}

/// Counts half doublings: a float's exponent and first mantissa bit.
#[inline(always)]
fn half_octave(last_byte: usize) -> usize {
    ((last_byte as i64 as f64).to_bits() >> 51) as usize
}

#[doc(hidden)]
pub struct Disjoint {
    map: PageMap<PageSlabs, 12>,
    /// By size. Where slabs are not page-aligned anyway, a second set follows whose slabs are padded to be.
    /// Then come the copies of the first set.
    buckets: Box<[Lock<Bucket>]>,
    sizes: usize,
    first_copy: usize,
    /// Buckets below this index have several blocks in a slab.
    small_sizes: usize,
    smallest: usize,
    /// The bucket for each 8 bytes of the common sizes.
    table: [u8; 512],
    least_mask: usize,
    slab_alignment: usize,
    max_poolable_size: usize,
    /// Serves what no bucket does, and owns the source.
    direct: Proxy,
}

impl Disjoint {
    pub(crate) fn new(source: Source, params: &PoolParams) -> Result<Self> {
        let values = &params.values;
        let smallest = values.min_bucket_size.max(source.info.alignment).max(8);
        let following = |&size: &usize| Some(if size.is_power_of_two() { size / 2 * 3 } else { size / 3 * 4 });
        let sizes = half_octave((values.max_poolable_size.max(smallest) - 1) | 7) - half_octave(smallest - 1) + 1;
        let slab_alignment = source.info.max_alignment.min(PAGE);
        let alignments = [slab_alignment].into_iter().chain((slab_alignment < PAGE).then_some(PAGE));
        let first_copy = alignments.clone().count() * sizes;
        let set = |align| {
            let bucket = move |size| Lock::new(Bucket::new(size, align, params));
            std::iter::successors(Some(smallest), following).take(sizes).map(bucket)
        };
        let mut buckets: Box<[_]> = alignments.chain([slab_alignment; COPIES]).flat_map(set).collect();
        let small_sizes = buckets[..sizes].iter_mut().map(Lock::get_mut).take_while(|bucket| bucket.is_small()).count();
        Ok(Self {
            map: PageMap::new()?,
            buckets,
            first_copy,
            small_sizes,
            sizes,
            smallest,
            table: std::array::from_fn(|step| {
                (half_octave((step * 8 + 7).max(smallest - 1)) - half_octave(smallest - 1)) as u8
            }),
            least_mask: source.info.alignment - 1,
            slab_alignment,
            max_poolable_size: values.max_poolable_size,
            direct: Proxy::new(source, 0),
        })
    }

    #[inline(always)]
    fn bucket_for(&self, size: usize, align: usize) -> Option<usize> {
        let last = last_byte(size, align, self.least_mask).filter(|&last| last < self.max_poolable_size)?;
        let computed = || half_octave(last.max(self.smallest - 1)) - half_octave(self.smallest - 1);
        let bucket = self.table.get(last / 8).map_or_else(computed, |&bucket| bucket as usize);
        if align > self.slab_alignment {
            (align <= PAGE).then_some(bucket + self.sizes)
        } else if self.buckets.get(bucket)?.is_contended() && bucket < self.small_sizes {
            Some(self.first_copy + thread_number() % COPIES * self.sizes + bucket)
        } else {
            Some(bucket)
        }
    }

    /// A slab of one block is found only from its first page.
    #[inline(always)]
    fn place_of(&self, address: usize) -> Option<Place> {
        let page = self.map.get(address)?;
        let starting = page.starting.load(Relaxed);
        let is_past_start = starting != 0 && address % PAGE >= starting as usize % PAGE;
        let packed = if is_past_start { starting } else { page.entering.load(Relaxed) };
        Some(Place { bucket: ((packed >> 16) as u16).checked_sub(1)? as usize, slab: (packed >> 32) as usize })
    }

    fn set_place(&self, chunk: &Chunk, bucket: &Bucket, packed: u64) {
        let mut pages = self.map.range(chunk.address, bucket.mapped_bytes());
        pages.next().into_iter().for_each(|page| page.starting.store(packed, Relaxed));
        pages.for_each(|page| page.entering.store(packed, Relaxed));
    }

    fn add_slab(&self, index: usize, bucket: &mut Bucket, chunk: Chunk) {
        let slab = bucket.add_slab(chunk);
        self.set_place(&chunk, bucket, Place { bucket: index, slab }.pack(chunk.address));
    }

    /// Returns an empty slab. Its entries go first, since the provider may give its addresses to another bucket.
    fn return_slab(&self, index: usize, bucket: &mut Bucket, slab: usize) -> Result<()> {
        let Some(chunk) = bucket.remove_slab(slab) else { return Ok(()) };
        self.set_place(&chunk, bucket, 0);
        self.source().give(&chunk).inspect_err(|_| self.add_slab(index, bucket, chunk))
    }

    fn take_or_grow(&self, index: usize) -> Result<usize> {
        let mut bucket = self.buckets[index].lock();
        loop {
            if let Some(address) = bucket.take() {
                return Ok(address.get());
            }
            bucket.prepare()?;
            let chunk = self.source().take(bucket.slab_size, bucket.slab_alignment)?;
            self.map
                .prepare(chunk.address, bucket.mapped_bytes())
                .inspect_err(|_| persist(|| self.source().give(&chunk)))?;
            bucket.misses += 1;
            self.add_slab(index, &mut bucket, chunk);
        }
    }
}

impl Strategy for Disjoint {
    const KIND: PoolKind = PoolKind::Disjoint;

    #[inline(always)]
    fn source(&self) -> &Source {
        self.direct.source()
    }

    fn is_locked_by_caller(&self) -> bool {
        self.buckets.iter().any(Lock::is_mine) || self.direct.is_locked_by_caller()
    }

    #[inline(always)]
    fn take(&self, size: usize, align: usize) -> Option<NonZeroUsize> {
        let index = self.bucket_for(size, align).filter(|_| !self.source().is_forked())?;
        self.buckets.get(index)?.lock_if_biased()?.take()
    }

    #[inline(always)]
    fn put(&self, address: usize) -> bool {
        let place = self.place_of(address).filter(|_| !self.source().is_forked());
        place
            .and_then(|place| self.buckets.get(place.bucket)?.lock_if_biased()?.put(place.slab, address, false))
            .is_some()
    }

    fn alloc(&self, request: Request) -> Result<usize> {
        let Some(index) = self.bucket_for(request.size, request.align) else { return self.direct.alloc(request) };
        self.take_or_grow(index).or_else(|error| {
            // Another copy of the bucket may have room.
            let copies = self.buckets.iter().skip(index % self.sizes).step_by(self.sizes);
            let mut usable =
                copies.filter(|_| error.kind() == ErrorKind::OutOfMemory && request.align <= self.slab_alignment);
            let found = usable.find_map(|bucket| bucket.lock().take());
            found.map(NonZeroUsize::get).ok_or(error)
        })
    }

    fn free(&self, address: usize) -> Result<()> {
        if let Some(place) = self.place_of(address) {
            let mut bucket = self.buckets[place.bucket].lock();
            if let Some(is_spare) = bucket.put(place.slab, address, true) {
                // After a failure the slab stays in the bucket, for reuse or a later trim.
                let _ = is_spare.then(|| self.return_slab(place.bucket, &mut bucket, place.slab));
                return Ok(());
            }
        }
        self.direct.free(address)
    }

    fn alloc_noting_zeros(&self, request: Request) -> Result<(usize, bool)> {
        match self.bucket_for(request.size, request.align) {
            Some(_) => self.alloc(request).map(|address| (address, false)),
            None => self.direct.alloc_noting_zeros(request),
        }
    }

    fn resize(&self, address: usize, request: Request) -> Result<Option<usize>> {
        if self.bucket_for(request.size, request.align).is_some() {
            Ok(None)
        } else {
            self.direct.resize(address, request)
        }
    }

    fn mark(&self, address: usize, marked: bool) -> Result<usize> {
        let pooled = self
            .place_of(address)
            .and_then(|place| self.buckets[place.bucket].lock().mark(place.slab, address, marked));
        pooled.ok_or_else(|| not_live(address)).or_else(|_| self.direct.mark(address, marked))
    }

    fn block_at(&self, address: usize) -> Option<Block> {
        let mapped =
            self.place_of(address).and_then(|place| self.buckets[place.bucket].lock().block_at(place.slab, address));
        let searched = || self.buckets.iter().find_map(|bucket| bucket.lock().search_single_blocks(address));
        mapped.or_else(|| self.direct.block_at(address)).or_else(searched)
    }

    fn blocks(&self) -> Vec<Block> {
        let mut blocks = self.direct.blocks();
        self.buckets.iter().for_each(|bucket| blocks.extend(bucket.lock().blocks()));
        blocks
    }

    fn release(&self, keep: usize) -> Result<()> {
        for (index, bucket) in self.buckets.iter().enumerate().rev() {
            let (mut bucket, mut next) = (bucket.lock(), 0);
            while let Some(slab) = bucket.empty_slab_from(next).filter(|_| self.source().held() > keep) {
                self.return_slab(index, &mut bucket, slab)?;
                next = slab + 1;
            }
        }
        Ok(())
    }

    fn usage(&self) -> Usage {
        let mut usage = self.direct.usage();
        for bucket in &self.buckets {
            let bucket = bucket.lock();
            let stats = bucket.stats();
            let live = (stats.allocations - stats.frees) as usize;
            usage.live_blocks += live;
            usage.live_bytes += live * stats.block_bytes;
            usage.largest_free_bytes =
                usage.largest_free_bytes.max(if bucket.has_room() { stats.block_bytes } else { 0 });
        }
        usage
    }

    fn describe(&self, stats: &mut Stats) {
        let of_size = |index: usize| {
            let sets = self.buckets.iter().skip(index).step_by(self.sizes).map(|bucket| bucket.lock().stats());
            sets.reduce(|a, b| BucketStats {
                allocations: a.allocations + b.allocations,
                frees: a.frees + b.frees,
                misses: a.misses + b.misses,
                slabs_in_use: a.slabs_in_use + b.slabs_in_use,
                slabs_kept: a.slabs_kept + b.slabs_kept,
                peak_slabs_in_use: a.peak_slabs_in_use + b.peak_slabs_in_use,
                peak_slabs_kept: a.peak_slabs_kept + b.peak_slabs_kept,
                ..a
            })
        };
        stats.buckets = (0..self.sizes).filter_map(of_size).filter(|bucket| bucket.allocations > 0).collect();
    }
}

impl Drop for Disjoint {
    fn drop(&mut self) {
        for bucket in &mut self.buckets {
            bucket.get_mut().chunks().for_each(|chunk| persist(|| self.direct.source().give(chunk)));
        }
    }
}
