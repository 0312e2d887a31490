//! Size classes: steps of 16 up to 128, then eight for each doubling up to 8 KiB, and four up to 256 KiB.
//!
//! The class of a size that is a multiple of some power of two is a multiple of it too. Slabs start on a granule, so
//! rounding a request up to its alignment is all that alignment needs.

pub(super) const GRANULE_SHIFT: u32 = 16;
/// Extents are multiples of this, and aligned to it.
pub(super) const GRANULE: usize = 1 << GRANULE_SHIFT;
pub(super) const CLASSES: usize = 76;
/// The first class above 8 KiB.
const FIRST_COARSE: usize = 56;
/// The class of a block that has an extent to itself.
pub(super) const LARGE: usize = CLASSES;
pub(super) const MAX_SMALL: usize = block_size(CLASSES - 1);
const MAX_TABLED: usize = 32 << 10;

#[inline(always)]
pub(super) const fn block_size(class: usize) -> usize {
    match class {
        0..8 => 16 * (class + 1),
        8..FIRST_COARSE => (9 + class % 8) << (3 + class / 8),
        _ => (5 + class % 4) << (class / 4 - 3),
    }
}

/// The fewest granules of which at most a 16th is left over.
pub(super) const fn slab_size(class: usize) -> usize {
    let mut size = GRANULE;
    while size % block_size(class) * 16 > size {
        size += GRANULE;
    }
    size
}

pub(super) const fn blocks_per_slab(class: usize) -> usize {
    if class == LARGE { 1 } else { slab_size(class) / block_size(class) }
}

const fn compute(last_byte: usize) -> usize {
    if last_byte < 128 {
        return last_byte / 16;
    }
    let doubling = last_byte.ilog2() as usize;
    if doubling < 13 {
        8 * (doubling - 7) + (last_byte >> (doubling - 3))
    } else {
        4 * doubling + (last_byte >> (doubling - 2))
    }
}

static TABLE: [u8; MAX_TABLED / 16] = {
    let (mut table, mut index) = ([0; _], 0);
    while index < MAX_TABLED / 16 {
        table[index] = compute(index * 16) as u8;
        index += 1;
    }
    table
};

/// The class of a common size, given the offset of its last byte.
#[inline(always)]
pub(super) fn tabled_class(last_byte: usize) -> Option<usize> {
    TABLE.get(last_byte / 16).map(|&class| class as usize)
}

pub(super) fn class_of(last_byte: usize) -> Option<usize> {
    (last_byte < MAX_SMALL).then(|| compute(last_byte))
}

#[test]
fn each_size_gets_the_least_class_that_holds_it_and_keeps_its_alignment() {
    for size in 1..=MAX_SMALL {
        let class = class_of(size - 1).unwrap();
        assert!(block_size(class) >= size && (class == 0 || block_size(class - 1) < size));
        assert!(block_size(class).trailing_zeros() >= size.trailing_zeros());
        assert!(tabled_class(size - 1).is_none_or(|tabled| tabled == class));
        assert!(slab_size(class) <= 7 * GRANULE && (1..=4096).contains(&blocks_per_slab(class)));
    }
    assert_eq!(MAX_SMALL, 256 << 10);
}
