//! The sizes of blocks in slabs: steps of one unit up to eight, then four for each doubling.

use crate::stream::terms::{SPAN, UNIT};

pub(in crate::stream) const CLASSES: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::stream) struct Class(u8);

impl Class {
    /// For a block whose last byte lies in the first span.
    #[inline(always)]
    pub(in crate::stream) fn of(last_byte: usize) -> Self {
        static TABLE: [Class; SPAN / UNIT] = {
            let (mut table, mut index, mut class) = ([Class(0); _], 0, Class(0));
            while index < SPAN / UNIT {
                class.0 += (class.block_size() <= index * UNIT) as u8;
                table[index] = class;
                index += 1;
            }
            table
        };
        TABLE[last_byte / UNIT % TABLE.len()]
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }

    pub(super) const fn block_size(self) -> usize {
        let class = self.0 as usize;
        UNIT * if class < 8 { class + 1 } else { (5 + class % 4) << (class / 4 - 1) }
    }

    pub(in crate::stream) fn slab_size(self) -> usize {
        (self.block_size() * 8).max(2 * SPAN).min(self.block_size() * 64).next_multiple_of(SPAN)
    }
}
