//! Plans how a large block grows without a copy: into what lies above it, or in a new view of its pages and further ones.
//!
//! Its last page may have neighbours, or free bytes that others can take. So the part of the block on that page is copied.

use super::parts::Parts;
use crate::fit::NodeId;
use crate::stream::policy;
use crate::stream::terms::{FrontId, Growth, Outlook, UNIT, Zone, total};
use std::ops::Range;

/// A live block of the large zone.
pub(super) struct Body {
    pub front: FrontId,
    /// Its bytes in the heap.
    pub runs: Vec<Range<usize>>,
    /// Its node, unless it is stitched.
    pub node: Option<NodeId>,
}

pub(super) enum Plan {
    /// Take the front of the hole above.
    Extend,
    Grow(Growth),
    /// Map the block's first `kept` bytes, and then these parts of holes.
    Remap {
        kept: usize,
        added: Vec<(Range<usize>, NodeId)>,
    },
}

/// Whole pages of these fronts' caches: `wanted` bytes of them, or else all.
fn whole_pages(parts: &Parts<'_>, caches: &[FrontId], unit: usize, mut wanted: usize) -> Vec<(Range<usize>, NodeId)> {
    let (fit, mut chosen) = (&*parts.fit, Vec::new());
    let holes_of = |&cache: &FrontId| {
        fit.largest_first(parts.fronts[cache].lane(Zone::Large)).take_while(|&hole| fit[hole].size >= unit)
    };
    for hole in caches.iter().flat_map(holes_of) {
        let pages = parts.territory.whole_pages(fit[hole].address..fit[hole].end());
        let run = pages.start..parts.territory.page_end(pages.start + wanted).min(pages.end);
        wanted = wanted.saturating_sub(run.len());
        chosen.extend((!run.is_empty()).then_some((run, hole)));
        if wanted == 0 {
            break;
        }
    }
    chosen
}

/// `caches` are those that the block may take from, and `unit` is that of pages if a view may be made.
pub(super) fn plan(
    parts: &Parts<'_>,
    (body, size): (&Body, usize),
    caches: &[FrontId],
    unit: Option<usize>,
    outlook: &impl Outlook,
) -> Option<Plan> {
    let (old, last) = (total(&body.runs), body.runs.last()?);
    let growth = |at, bytes| Plan::Grow(Growth { zone: Zone::Large, at, bytes, block: size, align: UNIT });
    let above = body.node.map(|node| &parts.fit[parts.fit[node].above]);
    let is_usable = |lane| above.is_some_and(|above| above.is_in(lane));
    let is_free_above = caches.iter().any(|&cache| is_usable(parts.fronts[cache].lane(Zone::Large)));
    let end = above.filter(|_| is_free_above).map_or(last.end, |above| above.end());
    let missing = (last.end + size - old).saturating_sub(end);
    if missing == 0 {
        return Some(Plan::Extend);
    }
    let has_gap = body.node.is_some() && outlook.granularity().is_some() && outlook.gap_at(end) >= missing;
    let kept = old - (last.end - parts.territory.page_start(last.end).max(last.start));
    let added = unit
        .filter(|_| policy::is_remap_worthwhile(kept, old))
        .map(|unit| whole_pages(parts, caches, unit, size - kept));
    let lacking =
        added.as_ref().map(|added| (size - kept).saturating_sub(added.iter().map(|(run, _)| run.len()).sum()));
    match lacking {
        _ if has_gap && lacking.is_none_or(|lacking| policy::prefers_extension(missing, lacking)) => {
            Some(growth(Some(end), missing))
        }
        Some(0) => added.map(|added| Plan::Remap { kept, added }),
        lacking => lacking.map(|lacking| growth(None, lacking)),
    }
}
