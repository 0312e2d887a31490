//! A built-in provider's allocations, which UMF lets a caller split and merge.

use crate::abi::{Outcome, given, pointer, require};
use std::collections::BTreeMap;
use std::sync::Arc;
use umpool::Pool;

/// A block of a proxy pool. Drivers free only whole allocations, so it goes back with the last of its parts.
pub struct Whole(pub Arc<dyn Pool>, pub usize);

impl Drop for Whole {
    fn drop(&mut self) {
        // SAFETY: no part of it is live. After a failure the pool keeps it, and tries again when it is dropped.
        let _ = pointer(self.1).map(|start| unsafe { self.0.free(start) });
    }
}

pub struct Part {
    pub size: usize,
    /// Those that it overlaps, in order.
    pub wholes: Vec<Arc<Whole>>,
}

#[derive(Default)]
pub struct Parts {
    by_start: BTreeMap<usize, Part>,
    pub bytes: usize,
    pub peak_bytes: usize,
    /// From the lowest address that was ever in a part to the highest.
    span: Option<(usize, usize)>,
}

impl Parts {
    pub fn insert(&mut self, start: usize, part: Part) {
        self.bytes += part.size;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
        let (low, high) = self.span.unwrap_or((start, start));
        self.span = Some((low.min(start), high.max(start + part.size)));
        self.by_start.insert(start, part);
    }

    /// Whether an address is certain never to have been given out.
    pub fn is_foreign(&self, address: usize) -> bool {
        !self.span.is_some_and(|(low, high)| (low..high).contains(&address))
    }

    /// `size` is the part's, give or take a page, or 0 if the caller does not know it.
    pub fn remove(&mut self, start: usize, size: usize) -> Outcome<Part> {
        let own = given(self.by_start.get(&start))?.size;
        require(size == 0 || size.div_ceil(4096) == own.div_ceil(4096))?;
        self.bytes -= own;
        given(self.by_start.remove(&start))
    }

    /// Whether the range lies in parts that are side by side, counting each to the end of its last page.
    pub fn covers(&self, start: usize, size: usize) -> bool {
        let first = self.by_start.range(..=start).next_back().map_or(start, |(&first, _)| first);
        let (mut reached, end) = (start, start.saturating_add(size));
        for (&start, part) in self.by_start.range(first..end.max(first)) {
            if start <= reached {
                reached = (start + part.size).next_multiple_of(4096).max(reached);
            }
        }
        reached >= end
    }

    pub fn split(&mut self, start: usize, total: usize, first: usize) -> Outcome {
        require(0 < first && first < given(self.by_start.get(&start))?.size)?;
        let Part { size, mut wholes } = self.remove(start, total)?;
        let high = wholes[wholes.partition_point(|whole| whole.1 <= start + first) - 1..].to_vec();
        wholes.retain(|whole| whole.1 < start + first);
        self.insert(start, Part { size: first, wholes });
        self.insert(start + first, Part { size: size - first, wholes: high });
        Ok(())
    }

    pub fn merge(&mut self, low: usize, high: usize, total: usize) -> Outcome {
        let [first, second] = [low, high].map(|start| given(self.by_start.get(&start).map(|part| part.size)));
        require(low + first? == high && first? + second? == total)?;
        let mut wholes = self.remove(low, 0)?.wholes;
        wholes.extend(self.remove(high, 0)?.wholes);
        wholes.dedup_by_key(|whole| whole.1);
        self.insert(low, Part { size: total, wholes });
        Ok(())
    }
}
