//! Checks that live blocks never overlap, and that their contents survive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use umpool_providers::{Access, Error, ErrorKind, MemoryKind, Provider, Result, sim::Sim};

/// Blocks up to this size are read back whole; of larger ones, both ends and some page starts.
const WHOLE: usize = 64 << 10;
const WINDOW: usize = 256;
const PAGE: usize = 2 << 20;
const PAGE_SAMPLES: usize = 6;

/// Ranges that must not overlap, as start to end.
#[derive(Default)]
struct Claims(BTreeMap<u64, u64>);

impl Claims {
    fn claim(&mut self, range: Range<u64>) -> Result<()> {
        if let Some((start, end)) = self.0.range(..range.end).next_back().filter(|(_, end)| **end > range.start) {
            return Err(corrupt(format!("the new block {range:#x?} overlaps the live block {start:#x}..{end:#x}")));
        }
        self.0.insert(range.start, range.end);
        Ok(())
    }

    fn release(&mut self, start: u64) {
        self.0.remove(&start);
    }
}

pub fn corrupt(text: String) -> Error {
    Error::new(ErrorKind::Corruption, text)
}

/// A live block and the byte that it is filled with.
#[derive(Clone, Copy)]
pub struct Stamped {
    pub block: NonNull<u8>,
    pub size: usize,
    pub byte: u8,
}

impl Stamped {
    fn windows(self) -> Vec<(NonNull<u8>, usize)> {
        let at = |offset: usize, len: usize| (self.block.map_addr(|address| address.saturating_add(offset)), len);
        if self.size <= WHOLE {
            return vec![at(0, self.size)];
        }
        let (first_page, last) = (self.block.addr().get().wrapping_neg() % PAGE, self.size - WINDOW);
        let stride = (self.size / PAGE).div_ceil(PAGE_SAMPLES).max(1);
        let pages = (first_page..last).step_by(PAGE).skip(self.byte as usize % stride).step_by(stride);
        [0, last].into_iter().chain(pages).map(|offset| at(offset, WINDOW)).collect()
    }

    /// # Safety
    /// The block is live, and nothing else uses it.
    pub unsafe fn write(self, provider: &dyn Provider) -> Result<()> {
        // A device fills a whole block quicker than it takes a second call, and then any overlap spoils an end.
        let windows = match provider.info() {
            info if info.access == Access::None || self.size == 0 => Vec::new(),
            info if info.memory == MemoryKind::Device => vec![(self.block, self.size)],
            _ => self.windows(),
        };
        // SAFETY: each window lies in the caller's block.
        windows.into_iter().try_for_each(|(start, len)| unsafe { provider.fill(start, self.byte, len) })
    }

    /// # Safety
    /// As for `write`, which came before.
    pub unsafe fn check(self, provider: &dyn Provider) -> Result<()> {
        for (start, len) in
            self.windows().into_iter().filter(|_| provider.info().access != Access::None && self.size > 0)
        {
            let mut bytes = vec![0; len];
            // SAFETY: the window lies in the caller's block, and was written.
            unsafe { provider.read(&mut bytes, start) }?;
            if bytes.iter().fold(0, |wrong, byte| wrong | byte ^ self.byte) != 0 {
                return Err(corrupt(format!(
                    "the block of {} bytes at {:p} has changed near {start:p}",
                    self.size, self.block
                )));
            }
        }
        Ok(())
    }
}

/// Follows the addresses of live blocks and, on `sim`, the physical bytes behind them.
#[derive(Default)]
pub struct Overlaps {
    addresses: Claims,
    physical: Claims,
}

fn physical(provider: &dyn Provider, block: NonNull<u8>, size: usize) -> Result<Vec<Range<u64>>> {
    let ranges = Sim::of(provider).map_or(Some(Vec::new()), |sim| sim.physical(block, size.max(1)));
    ranges.ok_or_else(|| corrupt(format!("the block of {size} bytes at {block:p} is not all mapped")))
}

impl Overlaps {
    pub fn add(&mut self, provider: &dyn Provider, block: NonNull<u8>, size: usize) -> Result<()> {
        let start = block.addr().get() as u64;
        self.addresses.claim(start..start + size.max(1) as u64)?;
        physical(provider, block, size)?.into_iter().try_for_each(|range| self.physical.claim(range))
    }

    /// After a wake, other bytes lie behind the same addresses.
    pub fn renew(&mut self, provider: &dyn Provider) -> Result<()> {
        let Claims(live) = std::mem::take(self).addresses;
        live.into_iter().try_for_each(|(start, end)| {
            let block = NonNull::new(std::ptr::without_provenance_mut(start as usize));
            block.map_or(Ok(()), |block| self.add(provider, block, (end - start) as usize))
        })
    }

    pub fn remove(&mut self, provider: &dyn Provider, block: NonNull<u8>, size: usize) -> Result<()> {
        self.addresses.release(block.addr().get() as u64);
        physical(provider, block, size)?.into_iter().for_each(|range| self.physical.release(range.start));
        Ok(())
    }
}

/// Both checks, for a replay.
pub(crate) struct Verifier<'a> {
    provider: &'a dyn Provider,
    overlaps: Overlaps,
    /// By slot.
    bytes: Vec<u8>,
}

impl<'a> Verifier<'a> {
    pub(crate) fn new(provider: &'a dyn Provider, slots: usize) -> Self {
        Self { provider, overlaps: Overlaps::default(), bytes: vec![0; slots] }
    }
}

impl crate::pass::Observer for Verifier<'_> {
    fn allocated(&mut self, index: usize, event: &crate::trace::Event, block: NonNull<u8>) -> Result<()> {
        self.overlaps.add(self.provider, block, event.size)?;
        let byte = (index % 255) as u8 + 1;
        self.bytes[event.slot as usize] = byte;
        // SAFETY: the block is live, and a replay queues no work that could still be using its bytes.
        unsafe { Stamped { block, size: event.size, byte }.write(self.provider) }
    }

    fn freeing(&mut self, _index: usize, event: &crate::trace::Event, block: NonNull<u8>) -> Result<()> {
        // SAFETY: as in `allocated`.
        unsafe { Stamped { block, size: event.size, byte: self.bytes[event.slot as usize] }.check(self.provider) }?;
        self.overlaps.remove(self.provider, block, event.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_and_changed_bytes_are_caught() {
        let provider = umpool_providers::ProviderParams::new(umpool_providers::ProviderKind::Os).build().unwrap();
        let (size, mut overlaps) = (5 << 20, Overlaps::default());
        let block = provider.alloc(size, 4096).unwrap();
        let last = block.map_addr(|address| address.saturating_add(size - 1));
        overlaps.add(&*provider, block, size).unwrap();
        assert_eq!(overlaps.add(&*provider, last, 0).unwrap_err().kind(), ErrorKind::Corruption);
        overlaps.remove(&*provider, block, size).unwrap();
        overlaps.add(&*provider, last, 1).unwrap();
        let stamped = Stamped { block, size, byte: 7 };
        // SAFETY: the chunk is ours.
        unsafe {
            stamped.write(&*provider).and_then(|()| stamped.check(&*provider)).unwrap();
            last.write(8);
            assert_eq!(stamped.check(&*provider).unwrap_err().kind(), ErrorKind::Corruption);
        }
    }
}
