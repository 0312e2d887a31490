//! A checked part of a buffer.

use crate::{Error, Result};
use std::ops::{Bound, Range, RangeBounds};

/// The indexes that `part` names, counted from the start of `whole`, as indexes of the buffer.
pub(crate) fn part_of(whole: &Range<usize>, part: impl RangeBounds<usize>) -> Result<Range<usize>> {
    let start = match part.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match part.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(whole.len()),
    };
    let inside = start.zip(end).filter(|&(start, end)| start <= end && end <= whole.len());
    let outside = || Error::argument(format!("the range does not lie within {} values", whole.len()));
    inside.map(|(start, end)| whole.start + start..whole.start + end).ok_or_else(outside)
}
