//! Chooses the pages for a new view.
//!
//! Runs of a view meet at the ends of pages. Only the first may start inside a page, and the last end inside one.

use super::territory::Territory;
use super::want::Want;
use crate::fit::{LaneId, NodeId};
use crate::stream::policy::HOLES_PER_CALL;
use crate::stream::terms::Fit;
use std::ops::Range;

/// A hole that reaches the end of a page.
#[derive(Clone)]
struct Piece {
    hole: NodeId,
    /// Its whole pages, which may be none.
    pages: Range<usize>,
    /// The bytes before those that a block can start in, and the bytes after them.
    head: usize,
    tail: usize,
}

/// What a view could have of a lane's largest holes.
pub(super) struct FreeRuns {
    /// Highest first. The top hole of a heap always ends in the same place, so a view that starts with it serves again.
    pieces: Vec<Piece>,
    in_pages: usize,
}

impl FreeRuns {
    /// Finds enough for the block if the lane has that. The work grows with its size, and not with the lane.
    pub(super) fn of(fit: &Fit, territory: &Territory, lane: LaneId, want: Want, unit: usize) -> Self {
        let (mut pieces, mut in_pages, mut useless) = (Vec::new(), 0, 0);
        for hole in fit.largest_first(lane).take_while(|&hole| fit[hole].size >= unit) {
            let (start, end) = (fit[hole].address.next_multiple_of(want.align), fit[hole].end());
            let pages = territory.page_end(start)..territory.page_start(end);
            useless += (pages.is_empty() || in_pages >= want.size) as usize;
            if useless > HOLES_PER_CALL {
                break;
            } else if pages.start <= pages.end {
                in_pages += pages.len();
                pieces.push(Piece { hole, head: pages.start - start, tail: end - pages.end, pages });
            }
        }
        pieces.sort_by_key(|piece| std::cmp::Reverse(piece.pages.start));
        Self { pieces, in_pages }
    }

    /// The two pieces that add the most as the first and the last.
    fn ends(&self) -> Option<(usize, usize)> {
        let best = |part: fn(&Piece) -> usize, but| {
            (0..self.pieces.len()).filter(|&index| Some(index) != but).max_by_key(|&index| part(&self.pieces[index]))
        };
        let (first, last) = (best(|piece| piece.head, None)?, best(|piece| piece.tail, None)?);
        let pairs = [(first, best(|piece| piece.tail, Some(first))?), (best(|piece| piece.head, Some(last))?, last)];
        pairs.into_iter().max_by_key(|&(first, last)| self.pieces[first].head + self.pieces[last].tail)
    }

    /// The largest block that they can serve.
    pub(super) fn bytes(&self) -> usize {
        self.in_pages + self.ends().map_or(0, |(first, last)| self.pieces[first].head + self.pieces[last].tail)
    }

    /// The runs for a block, each with its hole. The last goes on to the end of its page.
    pub(super) fn choose(mut self, territory: &Territory, size: usize) -> Option<Vec<(Range<usize>, NodeId)>> {
        // A view of whole pages is the likelier to serve again.
        let needs_ends = self.in_pages < size;
        if needs_ends {
            let (first, last) = self.ends()?;
            self.pieces[first].pages.start -= self.pieces[first].head;
            self.pieces[last].pages.end += self.pieces[last].tail;
            let [first, last] = [first, last].map(|index| self.pieces[index].hole);
            self.pieces.sort_by_key(|piece| (piece.hole != first, piece.hole == last));
        }
        let (mut runs, mut rest) = (Vec::<(Range<usize>, NodeId)>::new(), size);
        for (index, piece) in self.pieces.iter().enumerate().filter(|(_, piece)| !piece.pages.is_empty()) {
            if piece.pages.len() >= rest {
                let lowest = self.pieces[index..].iter().rfind(|other| !needs_ends && other.pages.len() >= rest);
                let Piece { pages, hole, .. } = lowest.unwrap_or(piece);
                // The view may start in the page that it ends in, and must not have those bytes twice.
                let first = runs.first().map(|(run, _)| run.start).filter(|&first| first > pages.start);
                runs.push((
                    pages.start..territory.page_end(pages.start + rest).min(first.unwrap_or(usize::MAX)),
                    *hole,
                ));
                return Some(runs);
            }
            rest -= piece.pages.len();
            runs.push((piece.pages.clone(), piece.hole));
        }
        None
    }
}
