//! Extents: runs of granules, cut from chunks and merged again when free. Each one in use is a slab or a large block.

use super::classes::{CLASSES, GRANULE, LARGE, block_size, blocks_per_slab};
use super::slab::{FREE, List, Map, Slab};
use crate::Block;
use crate::fit::{Fit, LaneId, NodeId, Tag};
use crate::meta::{Mapping, MetaVec};
use crate::source::{Chunk, Source, pointer};
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::{ErrorKind, Result, sys::HUGE_PAGE};

const RECORDS_PER_MAPPING: usize = 1 << 20;
/// How many of the largest holes are searched for a chunk that is too small.
const SHED_DEPTH: usize = 64;

#[derive(Clone, Copy, Default)]
struct Idle {
    since_ms: u64,
    /// Whether it has been used since it was new or purged.
    is_dirty: bool,
}

impl Tag for Idle {
    fn merge(self, other: Self) -> Self {
        Self { since_ms: self.since_ms.max(other.since_ms), is_dirty: self.is_dirty || other.is_dirty }
    }
}

pub(super) struct Extents {
    /// The index of the arena that they belong to.
    pub arena: usize,
    fit: Fit<Idle>,
    lane: LaneId,
    chunks: MetaVec<Chunk>,
    chunk_size: usize,
    can_purge: bool,
    spare_records: [List; CLASSES + 1],
    record_mappings: MetaVec<Mapping>,
    /// Bytes used in the last of those.
    record_bytes: usize,
    pub large_bytes: usize,
    pub large_blocks: usize,
}

impl Extents {
    pub(super) fn new(arena: usize, chunk_size: usize) -> Result<Self> {
        let mut fit = Fit::new()?;
        Ok(Self {
            arena,
            lane: fit.add_lane()?,
            fit,
            chunks: MetaVec::new(),
            chunk_size: chunk_size.next_multiple_of(GRANULE),
            can_purge: true,
            spare_records: [List::default(); _],
            record_mappings: MetaVec::new(),
            record_bytes: RECORDS_PER_MAPPING,
            large_bytes: 0,
            large_blocks: 0,
        })
    }

    fn record(&mut self, class: usize) -> Result<Slab> {
        if let Some(slab) = self.spare_records[class].pop() {
            return Ok(slab);
        }
        let size = Slab::record_size(class);
        if self.record_bytes + size > RECORDS_PER_MAPPING {
            self.record_mappings.push(Mapping::new(RECORDS_PER_MAPPING)?)?;
            self.record_bytes = 0;
        }
        let (start, offset) = (self.record_mappings[self.record_mappings.len() - 1].start::<u8>(), self.record_bytes);
        self.record_bytes += size;
        // SAFETY: these bytes lie in the mapping and were never handed out. Record sizes are multiples of 64.
        Ok(unsafe { Slab::new(start.add(offset), class) })
    }

    /// Makes a slab of `size` bytes from a hole, if one fits.
    pub(super) fn take(&mut self, map: &Map, class: usize, size: usize, align: usize) -> Result<Option<Slab>> {
        let quick =
            self.fit.find(self.lane, size).filter(|_| align <= GRANULE).map(|hole| (hole, self.fit[hole].address));
        let Some((hole, address)) = quick.or_else(|| self.fit.search(self.lane, size, align)) else { return Ok(None) };
        self.fit.prepare(2)?;
        let slab = self.record(class)?;
        slab.place(address, self.fit.take(hole, address, size));
        map.range(address, mapped_size(class, size)).for_each(|granule| granule.set(slab, self.arena));
        if class == LARGE {
            self.large_bytes += size;
            self.large_blocks += 1;
        }
        Ok(Some(slab))
    }

    pub(super) fn give(&mut self, map: &Map, slab: Slab, since_ms: u64) {
        let (class, node) = (slab.class(), self.fit[slab.node()]);
        map.range(node.address, mapped_size(class, node.size)).for_each(|granule| granule.clear());
        if class == LARGE {
            self.large_bytes -= node.size;
            self.large_blocks -= 1;
        }
        self.fit.give(slab.node(), self.lane, Idle { since_ms, is_dirty: true });
        self.spare_records[class].push(slab);
    }

    /// Chunks grow with the arena, so that few are needed and little is unused.
    pub(super) fn next_step(&self) -> usize {
        let held: usize = self.chunks.iter().map(|chunk| chunk.size).sum();
        (held / 4 + 1).next_multiple_of(HUGE_PAGE).min(self.chunk_size)
    }

    pub(super) fn add(&mut self, map: &Map, chunk: Chunk, is_dirty: bool, since_ms: u64) -> Result<()> {
        self.fit.prepare(1)?;
        self.chunks.reserve(1)?;
        map.prepare(chunk.address, chunk.size)?;
        let node = self.fit.add(chunk.address, chunk.size / GRANULE * GRANULE);
        self.fit.give(node, self.lane, Idle { since_ms, is_dirty });
        self.chunks.push(chunk)
    }

    /// The place in `chunks` of the one that is exactly this hole.
    fn whole_chunk(&self, hole: NodeId) -> Option<usize> {
        let node = Some(&self.fit[hole]).filter(|node| node.is_whole_region())?;
        self.chunks.iter().position(|chunk| chunk.address == node.address)
    }

    pub(super) fn give_up_chunk(&mut self, size: usize, align: usize) -> Option<Chunk> {
        let fitting = self.fit.holes(self.lane, size).filter(|&hole| self.fit[hole].place(size, align).is_some());
        let (hole, index) = fitting.filter_map(|hole| Some((hole, self.whole_chunk(hole)?))).next()?;
        self.fit.remove(hole);
        Some(self.chunks.swap_remove(index))
    }

    /// Returns empty chunks that are smaller than `size`, until `most` bytes are gone. Gives the bytes.
    pub(super) fn release_small_chunks(&mut self, source: &Source, size: usize, most: usize) -> Result<usize> {
        let mut released = 0;
        while released < most {
            let small = self.fit.largest_first(self.lane).take(SHED_DEPTH).filter(|&hole| self.fit[hole].size < size);
            let Some((hole, index)) = small.filter_map(|hole| Some((hole, self.whole_chunk(hole)?))).next() else {
                break;
            };
            source.give(&self.chunks[index])?;
            released += self.chunks.swap_remove(index).size;
            self.fit.remove(hole);
        }
        Ok(released)
    }

    /// While more than `keep` is held, returns whole chunks and then purges holes, if idle since `cutoff_ms` or before.
    pub(super) fn release(&mut self, source: &Source, keep: usize, cutoff_ms: u64) -> Result<()> {
        let lane = self.lane;
        let is_due = |fit: &Fit<Idle>, id: NodeId| {
            fit[id].is_in(lane) && fit[id].tag.since_ms <= cutoff_ms && source.held() > keep
        };
        for id in self.fit.ids() {
            if is_due(&self.fit, id)
                && let Some(index) = self.whole_chunk(id)
            {
                source.give(&self.chunks[index])?;
                self.chunks.swap_remove(index);
                self.fit.remove(id);
            }
        }
        for id in self.fit.ids() {
            let hole = self.fit[id];
            if self.can_purge && hole.tag.is_dirty && is_due(&self.fit, id) {
                // SAFETY: a hole lies in one chunk, and nobody can take it while the lock is held.
                match source.call(|| unsafe { source.provider.purge(pointer(hole.address), hole.size) }) {
                    Err(error) if error.kind() == ErrorKind::Unsupported => self.can_purge = false,
                    other => other?,
                }
                self.fit[id].tag.is_dirty = false;
            }
        }
        Ok(())
    }

    pub(super) fn block_size(&self, slab: Slab) -> usize {
        if slab.class() == LARGE { self.fit[slab.node()].size } else { block_size(slab.class()) }
    }

    fn block(&self, slab: Slab, index: usize) -> Option<Block> {
        let size = self.block_size(slab);
        (slab.state(index)?.load(Relaxed) != FREE).then(|| Block::new(slab.base.load(Relaxed) + index * size, size))
    }

    pub(super) fn block_at(&self, map: &Map, address: usize) -> Option<Block> {
        let chunk = self.chunks.iter().find(|chunk| Block::new(chunk.address, chunk.size).contains(address))?;
        let slab = map.range(chunk.address, address - chunk.address + 1).rev().find_map(|granule| granule.slab())?;
        self.block(slab, (address - slab.base.load(Relaxed)) / self.block_size(slab))
    }

    pub(super) fn blocks(&self, map: &Map) -> Vec<Block> {
        let slabs =
            self.fit.ids().filter(|&id| self.fit.is_taken(id)).filter_map(|id| map.get(self.fit[id].address)?.slab());
        slabs
            .flat_map(|slab| (0..blocks_per_slab(slab.class())).filter_map(move |index| self.block(slab, index)))
            .collect()
    }

    pub(super) fn largest_hole(&self) -> usize {
        self.fit.largest(self.lane)
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.fit.metadata_bytes() + self.record_mappings.len() * RECORDS_PER_MAPPING + self.record_bytes
            - RECORDS_PER_MAPPING
    }

    pub(super) fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }
}

/// A large block is entered only at its first granule, so that its cost does not grow with its size.
fn mapped_size(class: usize, size: usize) -> usize {
    if class == LARGE { 1 } else { size }
}
