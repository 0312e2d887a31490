//! A domain's free memory, as those see it that move it between caches.

use super::fronts::Fronts;
use super::order::Order;
use super::stitch::FreeRuns;
use super::territory::Territory;
use super::want::{Taker, Want};
use crate::fit::NodeId;
use crate::inside::Stranded;
use crate::source::Source;
use crate::stream::policy::HOLES_PER_CALL;
use crate::stream::terms::{Fit, FrontId, Pending, UNIT, Zone, Zoned};
use std::ops::Range;
use umpool_providers::Result;

pub(super) struct Parts<'a> {
    pub fit: &'a mut Fit,
    pub fronts: &'a mut Fronts,
    pub order: &'a mut Order,
    pub territory: &'a Territory,
    pub source: &'a Source,
}

impl Parts<'_> {
    pub(super) fn bytes(&self, front: FrontId, zone: Zone) -> usize {
        self.fit.bytes(self.fronts[front].lane(zone))
    }

    pub(super) fn holes(&self, front: FrontId, zone: Zone, most: usize) -> Vec<NodeId> {
        self.fit.largest_first(self.fronts[front].lane(zone)).take(most).collect()
    }

    pub(super) fn hole_for(&self, front: FrontId, want: Want) -> Option<(NodeId, usize)> {
        self.fit.search(self.fronts[front].lane(want.zone), want.size, want.align)
    }

    /// How many bytes the taker's cache is short of serving the block.
    pub(super) fn lacking(&self, Taker { front, want, unit, .. }: Taker) -> usize {
        let free = |unit| FreeRuns::of(self.fit, self.territory, self.fronts[front].lane(want.zone), want, unit);
        if self.hole_for(front, want).is_some() {
            0
        } else {
            want.size.saturating_sub(unit.map_or(0, |unit| free(unit).bytes()))
        }
    }

    /// The least part of another's hole that makes one of the taker's, next to it, large enough.
    pub(super) fn bridge(&self, Taker { front, want, .. }: Taker, other: FrontId) -> Option<(NodeId, Range<usize>)> {
        let (fit, lane) = (&*self.fit, self.fronts[other].lane(want.zone));
        let sides = self.holes(front, want.zone, HOLES_PER_CALL).into_iter().flat_map(|own| {
            let (own, missing) = (&fit[own], (want.size + want.align - UNIT).saturating_sub(fit[own].size));
            [(own.above, own.end()..own.end() + missing), (own.below, own.address.saturating_sub(missing)..own.address)]
        });
        let possible =
            sides.filter(|(hole, part)| fit[*hole].is_in(lane) && (1..=fit[*hole].size).contains(&part.len()));
        possible.min_by_key(|(_, part)| part.len())
    }

    /// A part of another's hole that serves the block with no view.
    pub(super) fn part_for(&self, taker: Taker, other: FrontId) -> Option<(NodeId, Range<usize>)> {
        let whole = || self.hole_for(other, taker.want).map(|(hole, start)| (hole, start..start + taker.want.size));
        self.bridge(taker, other).or_else(whole)
    }

    /// Gives the taker a part of a hole, out to the ends of its pages, so that both can still stitch all that they have.
    pub(super) fn pass_part(
        &mut self,
        hole: NodeId,
        part: Range<usize>,
        to: Taker,
        tag: impl Fn(Pending) -> Pending,
    ) -> Result<()> {
        self.fit.prepare(2)?;
        let start = self.territory.page_start(part.start).max(self.fit[hole].address);
        let end = self.territory.page_end(part.end).min(self.fit[hole].end());
        let (tag, node) = (tag(self.fit[hole].tag), self.fit.take(hole, start, end - start));
        self.fronts.give(self.fit, to.front, to.want.zone, node, tag);
        Ok(())
    }

    /// Adds the free bytes that are not whole pages or chunks.
    pub(super) fn count_stranded(&self, sum: &mut Zoned<Stranded>) {
        for front in self.fronts.ids() {
            self.fronts[front].free_in_slabs().for_each(|(bytes, zone)| sum[zone].add(bytes));
            for zone in Zone::ALL {
                for hole in self.fit.largest_first(self.fronts.own_lane(front, zone)).map(|hole| &self.fit[hole]) {
                    sum[zone].add(hole.size - self.territory.releasable(hole));
                }
            }
        }
    }

    pub(super) fn pass(&mut self, holes: Vec<NodeId>, to: FrontId, zone: Zone, tag: impl Fn(Pending) -> Pending) {
        holes.into_iter().for_each(|hole| self.fronts.pass(self.fit, to, zone, hole, tag(self.fit[hole].tag)));
    }
}
