//! Which granules are dirty: one bit for each.

use super::classes::{GRANULE, GRANULE_SHIFT};
use crate::page_map::PageMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use umpool_providers::Result;

const WORD_SHIFT: u32 = GRANULE_SHIFT + u64::BITS.ilog2();

pub(super) struct Dirt {
    words: PageMap<AtomicU64, WORD_SHIFT>,
    bytes: usize,
}

fn bytes_of(bits: u64) -> usize {
    bits.count_ones() as usize * GRANULE
}

impl Dirt {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { words: PageMap::new()?, bytes: 0 })
    }

    pub(super) fn prepare(&self, address: usize, size: usize) -> Result<()> {
        self.words.prepare(address, size)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each word that has bits for a range of whole granules, with those bits and the address of its first.
    #[inline(always)]
    fn parts(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = (&AtomicU64, u64, usize)> {
        (range.start >> WORD_SHIFT..range.end.div_ceil(1 << WORD_SHIFT)).filter_map(move |index| {
            let start = index << WORD_SHIFT;
            let below =
                |address: usize| !u64::MAX.unbounded_shl((address.saturating_sub(start) / GRANULE).min(64) as u32);
            Some((self.words.get(start)?, below(range.end) & !below(range.start), start))
        })
    }

    /// The dirty bytes in a range.
    #[inline]
    pub(super) fn within(&self, range: Range<usize>) -> usize {
        self.parts(range).map(|(word, bits, _)| bytes_of(word.load(Relaxed) & bits)).sum()
    }

    /// Changes a range's bits, and gives the bytes whose bits were otherwise.
    #[inline(always)]
    fn change(&self, range: Range<usize>, to: impl Fn(u64, u64) -> u64) -> usize {
        let change = |(word, bits, _): (&AtomicU64, u64, usize)| {
            let old = word.load(Relaxed);
            word.store(to(old, bits), Relaxed);
            bytes_of(old ^ to(old, bits))
        };
        self.parts(range).map(change).sum()
    }

    /// Gives the bytes that were clean.
    #[inline]
    pub(super) fn set(&mut self, range: Range<usize>) -> usize {
        let added = self.change(range, |word, bits| word | bits);
        self.bytes += added;
        added
    }

    pub(super) fn clear(&mut self, range: Range<usize>) {
        self.bytes -= self.change(range, |word, bits| word & !bits);
    }

    /// The shortest end of a range that has `wanted` dirty bytes, or else all that it has.
    pub(super) fn top(&self, range: Range<usize>, mut wanted: usize) -> Range<usize> {
        let mut start = range.end;
        for (word, bits, first) in self.parts(range.clone()).rev() {
            let mut dirty = word.load(Relaxed) & bits;
            while dirty != 0 && wanted > 0 {
                (start, wanted) = (first + dirty.ilog2() as usize * GRANULE, wanted.saturating_sub(GRANULE));
                dirty ^= 1 << dirty.ilog2();
            }
        }
        start..range.end
    }
}

#[test]
fn it_counts_across_words() {
    let (mut dirt, at) = (Dirt::new().unwrap(), |granule: usize| (1 << 32) - 70 * GRANULE + granule * GRANULE);
    dirt.prepare(at(0), 200 * GRANULE).unwrap();
    assert_eq!((dirt.set(at(3)..at(10)), dirt.set(at(5)..at(140))), (7 * GRANULE, 130 * GRANULE));
    dirt.clear(at(6)..at(134));
    assert_eq!((dirt.bytes(), dirt.within(at(4)..at(135)), dirt.within(at(4)..at(4))), (9 * GRANULE, 3 * GRANULE, 0));
    assert_eq!(
        [1, 7 * GRANULE, usize::MAX].map(|wanted| dirt.top(at(0)..at(200), wanted).start),
        [at(139), at(5), at(3)]
    );
}
