//! The heap, which all arenas share: runs of granules, cut from chunks and merged again when free. Each such extent that
//! is in use is a slab or a large block.
//!
//! A granule is *dirty* from its first use until it is purged. The heap keeps about as many dirty as it has lately had in
//! use at once: it purges the rest when it starts on clean ones, and as that peak ages.

use super::chunks::Chunks;
use super::classes::{CLASSES, GRANULE, LARGE, blocks_per_slab};
use super::dirt::Dirt;
use super::huge::Postponed;
use super::peaks::Peaks;
use super::slab::{FREE, List, Map, Slab};
use crate::Block;
use crate::fit::{Fit, LaneId, NodeId, Tag};
use crate::meta::{Mapping, MetaVec};
use crate::source::{Chunk, Source, pointer};
use crate::strategy::Usage;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use umpool_providers::{ErrorKind, MemoryKind, Result};

const RECORDS_PER_MAPPING: usize = 1 << 20;
/// How many of the largest holes an allocation looks at for something to purge.
const PURGE_DEPTH: usize = 256;

/// Whether a hole may have dirty granules.
#[derive(Clone, Copy, Default)]
struct Used(bool);

impl Tag for Used {
    fn merge(self, other: Self) -> Self {
        Self(self.0 || other.0)
    }
}

/// A new extent.
pub(super) struct Cut {
    pub slab: Slab,
    /// Whether none of it was dirty.
    pub is_clean: bool,
}

/// What an extent is for.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub class: usize,
    pub arena: usize,
    pub size: usize,
    pub align: usize,
}

pub(super) struct Heap {
    fit: Fit<Used>,
    lane: LaneId,
    chunks: Chunks,
    postponed: Postponed,
    dirt: Dirt,
    peaks: Peaks,
    in_use: usize,
    can_purge: bool,
    spare_records: [List; CLASSES + 1],
    record_mappings: MetaVec<Mapping>,
    /// Bytes used in the last of those.
    record_bytes: usize,
    large_bytes: usize,
    large_blocks: usize,
}

impl Heap {
    pub(super) fn new(decay_ms: u64) -> Result<Self> {
        let mut fit = Fit::new()?;
        Ok(Self {
            lane: fit.add_lane()?,
            fit,
            chunks: Chunks::new(),
            postponed: Postponed::default(),
            dirt: Dirt::new()?,
            peaks: Peaks::new(decay_ms),
            in_use: 0,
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

    fn range(&self, node: NodeId) -> Range<usize> {
        self.fit[node].address..self.fit[node].end()
    }

    fn set_in_use(&mut self, bytes: usize, now_ms: u64) {
        self.peaks.note(self.in_use, bytes, now_ms);
        self.in_use = bytes;
    }

    /// Makes an extent from a hole, if one fits. Unless `may_grow`, that must be dirty already.
    pub(super) fn take(&mut self, map: &Map, order: Order, may_grow: bool, now_ms: u64) -> Result<Option<Cut>> {
        let Order { class, arena, size, align } = order;
        let quick =
            self.fit.find(self.lane, size).filter(|_| align <= GRANULE).map(|hole| (hole, self.fit[hole].address));
        let Some((hole, address)) = quick.or_else(|| self.fit.search(self.lane, size, align)) else { return Ok(None) };
        if !may_grow && self.dirt.within(address..address + size) < size {
            return Ok(None);
        }
        self.fit.prepare(2)?;
        let slab = self.record(class)?;
        slab.place(address, size, self.fit.take(hole, address, size));
        map.range(address, mapped_size(class, size)).for_each(|granule| granule.set(slab, arena));
        if class == LARGE {
            self.large_bytes += size;
            self.large_blocks += 1;
        }
        self.set_in_use(self.in_use + size, now_ms);
        Ok(Some(Cut { slab, is_clean: may_grow && self.dirt.set(address..address + size) == size }))
    }

    pub(super) fn give(&mut self, map: &Map, slab: Slab, now_ms: u64) {
        let (class, node) = (slab.class(), self.fit[slab.node()]);
        map.range(node.address, mapped_size(class, node.size)).for_each(|granule| granule.clear());
        if class == LARGE {
            self.large_bytes -= node.size;
            self.large_blocks -= 1;
        }
        self.set_in_use(self.in_use - node.size, now_ms);
        self.fit.give(slab.node(), self.lane, Used(true));
        self.spare_records[class].push(slab);
    }

    /// Changes a large block's size, if the hole above it allows that.
    pub(super) fn resize_in_place(&mut self, slab: Slab, size: usize, now_ms: u64) -> Result<bool> {
        self.fit.prepare(1)?;
        let (node, old) = (slab.node(), self.fit[slab.node()]);
        let resized = if size < old.size {
            let kept = self.fit.split(node, size);
            self.fit.give(node, self.lane, Used(true));
            kept
        } else if size > old.size && self.fit[old.above].is_in(self.lane) && old.size + self.fit[old.above].size >= size
        {
            let added = self.fit.take_front(old.above, size - old.size);
            self.dirt.set(self.range(added));
            self.fit.extend_down(added);
            added
        } else {
            return Ok(size == old.size);
        };
        self.note_resize(slab, resized, old.size, now_ms);
        Ok(true)
    }

    fn note_resize(&mut self, slab: Slab, node: NodeId, old_size: usize, now_ms: u64) {
        let size = self.fit[node].size;
        slab.place(self.fit[node].address, size, node);
        self.large_bytes = self.large_bytes + size - old_size;
        self.set_in_use(self.in_use + size - old_size, now_ms);
    }

    /// Has the provider grow a large block that is alone at the start of its chunk. Its pages may move, and nothing is copied.
    pub(super) fn remap(&mut self, map: &Map, source: &Source, slab: Slab, size: usize, now_ms: u64) -> Result<bool> {
        let (node, old) = (slab.node(), self.fit[slab.node()]);
        let tail = Some(old.above).filter(|&above| self.fit[above].is_in(self.lane));
        let chunk =
            self.chunks.holding(old.address).filter(|chunk| chunk.address == old.address && source.is_elastic());
        let Some(chunk) = chunk.filter(|chunk| chunk.size == old.size + tail.map_or(0, |tail| self.fit[tail].size))
        else {
            return Ok(false);
        };
        self.fit.prepare(1)?;
        let prepare = |address| map.prepare(address, size).and_then(|()| self.dirt.prepare(address, size));
        // The provider may give the old address to another thread at once, but that thread needs our lock to use it.
        let Ok(moved) = source.resize(&chunk, size, GRANULE, &prepare) else { return Ok(false) };
        self.dirt.clear(chunk.address..chunk.address + chunk.size);
        self.dirt.set(moved.address..moved.address + size);
        self.chunks.replace(chunk.address, moved);
        let whole = self.fit.give(node, self.lane, Used(true));
        self.fit.remove(whole);
        let node = self.fit.add(moved.address, size);
        map.range(old.address, 1).for_each(|granule| granule.clear());
        self.note_resize(slab, node, old.size, now_ms);
        map.range(moved.address, 1).for_each(|granule| granule.set(slab, 0));
        Ok(true)
    }

    /// `is_slow` is known if the chunk's first huge page has been timed.
    pub(super) fn add(&mut self, map: &Map, chunk: Chunk, is_slow: Option<bool>) -> Result<()> {
        self.fit.prepare(1)?;
        map.prepare(chunk.address, chunk.size)?;
        self.dirt.prepare(chunk.address, chunk.size)?;
        self.chunks.insert(chunk)?;
        is_slow.inspect(|&is_slow| self.postponed.pass_to(&self.chunks, &chunk, is_slow));
        let node = self.fit.add(chunk.address, chunk.size / GRANULE * GRANULE);
        self.fit.give(node, self.lane, Used(false));
        Ok(())
    }

    /// Gives the provider a hole: its whole chunk, or a part of an elastic one.
    fn return_hole(&mut self, source: &Source, hole: NodeId) -> Result<()> {
        let range = self.range(hole);
        self.chunks.give_back(source, range.clone(), self.fit[hole].is_whole_region())?;
        self.dirt.clear(range);
        self.fit.remove(hole);
        Ok(())
    }

    /// Cleans about `wanted` bytes of a hole, from its top, since blocks are cut from its bottom.
    fn clean(&mut self, source: &Source, hole: NodeId, wanted: usize, may_return: bool) -> Result<()> {
        let (whole, range) = (self.range(hole), self.dirt.top(self.range(hole), wanted));
        let is_all = self.dirt.within(whole.start..range.start) == 0;
        if self.fit[hole].is_whole_region() && (may_return || is_all && self.can_purge) {
            return self.return_hole(source, hole);
        }
        if self.can_purge && !range.is_empty() {
            // SAFETY: a hole lies in one chunk, and nobody can take it while the lock is held.
            match source.call(|| unsafe { source.provider.purge(pointer(range.start), range.len()) }) {
                Err(error) if error.kind() == ErrorKind::Unsupported => self.can_purge = false,
                purged => purged.map(|()| self.dirt.clear(range))?,
            }
            self.fit[hole].tag = Used(!is_all || !self.can_purge);
        }
        Ok(())
    }

    /// For after an allocation. Where nothing can be purged, only `may_return` lets empty chunks go instead.
    #[inline]
    pub(super) fn keep_near_peak(&mut self, source: &Source, may_return: bool) {
        if self.dirt.bytes() > self.peaks.allowance()
            && (may_return || self.can_purge && matches!(source.info.memory, MemoryKind::System | MemoryKind::Shared))
        {
            self.purge_for_growth(source);
        }
    }

    #[cold]
    fn purge_for_growth(&mut self, source: &Source) {
        let (before, goal) = (self.dirt.bytes(), self.peaks.goal());
        while self.dirt.bytes() > goal {
            let is_useful =
                |&hole: &NodeId| self.fit[hole].tag.0 && (self.can_purge || self.fit[hole].is_whole_region());
            let hole = self.fit.largest_first(self.lane).take(PURGE_DEPTH).find(is_useful);
            // What the provider fails to take stays, for the next time.
            if hole.is_none_or(|hole| self.clean_or_forget(source, hole, goal).is_err()) {
                break;
            }
        }
        self.peaks.note_purge(before - self.dirt.bytes());
    }

    fn clean_or_forget(&mut self, source: &Source, hole: NodeId, goal: usize) -> Result<()> {
        if self.dirt.within(self.range(hole)) == 0 {
            self.fit[hole].tag = Used(false);
            return Ok(());
        }
        self.clean(source, hole, self.dirt.bytes() - goal, !self.can_purge)
    }

    /// Gives back what has not been needed for `decay_ms`.
    pub(super) fn decay(&mut self, source: &Source, now_ms: u64) -> Result<()> {
        self.set_in_use(self.in_use, now_ms);
        let (goal, is_quiet) = (self.peaks.recent(), self.peaks.recent() == self.in_use);
        for hole in self.fit.ids() {
            let excess = self.dirt.bytes().saturating_sub(goal);
            let node = self.fit[hole];
            if node.is_in(self.lane) && (node.tag.0 && excess > 0 || node.is_whole_region() && is_quiet) {
                let is_mostly_idle = self.dirt.within(self.range(hole)) / 4 * 3 <= excess;
                self.clean(source, hole, excess, is_mostly_idle)?;
            }
        }
        Ok(())
    }

    /// While more than `keep` is held, returns whole chunks and then purges holes.
    pub(super) fn release(&mut self, source: &Source, keep: usize) -> Result<()> {
        for only_whole in [true, false] {
            for hole in self.fit.ids().take_while(|_| source.held() > keep) {
                let node = self.fit[hole];
                if node.is_in(self.lane) && if only_whole { node.is_whole_region() } else { node.tag.0 } {
                    self.clean(source, hole, usize::MAX, true)?;
                }
            }
        }
        Ok(())
    }

    /// Takes the largest holes out of an elastic provider's chunks, until `wanted` bytes are gone. Says whether any are.
    pub(super) fn return_holes(&mut self, source: &Source, wanted: usize) -> Result<bool> {
        let mut returned = 0;
        while returned < wanted && source.is_elastic() {
            let Some(hole) = self.fit.largest_first(self.lane).next() else { break };
            returned += self.fit[hole].size;
            self.return_hole(source, hole)?;
        }
        Ok(returned > 0)
    }

    fn block(&self, slab: Slab, index: usize) -> Option<Block> {
        let size = slab.block_size();
        (slab.state(index)?.load(Relaxed) != FREE).then(|| Block::new(slab.base.load(Relaxed) + index * size, size))
    }

    pub(super) fn block_at(&self, map: &Map, address: usize) -> Option<Block> {
        let chunk = self.chunks.holding(address)?;
        let slab = map.range(chunk.address, address - chunk.address + 1).rev().find_map(|granule| granule.slab())?;
        self.block(slab, (address - slab.base.load(Relaxed)) / slab.block_size())
    }

    pub(super) fn blocks(&self, map: &Map) -> Vec<Block> {
        let slabs =
            self.fit.ids().filter(|&id| self.fit.is_taken(id)).filter_map(|id| map.get(self.fit[id].address)?.slab());
        slabs
            .flat_map(|slab| (0..blocks_per_slab(slab.class())).filter_map(move |index| self.block(slab, index)))
            .collect()
    }

    /// Adds its large blocks and its holes.
    pub(super) fn count(&self, usage: &mut Usage) {
        usage.live_bytes += self.large_bytes;
        usage.live_blocks += self.large_blocks;
        usage.largest_free_bytes = self.fit.largest(self.lane);
    }

    pub(super) fn dirty_bytes(&self) -> usize {
        self.dirt.bytes()
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.fit.metadata_bytes() + self.record_mappings.len() * RECORDS_PER_MAPPING + self.record_bytes
            - RECORDS_PER_MAPPING
    }

    pub(super) fn chunks(&self) -> &[Chunk] {
        self.chunks.all()
    }
}

/// A large block is entered only at its first granule, so that its cost does not grow with its size.
fn mapped_size(class: usize, size: usize) -> usize {
    if class == LARGE { 1 } else { size }
}
