//! Adds blocks up by the line of the program that has allocated them, and by label.

use super::frames::{Frames, Line};
use crate::Trace;
use crate::sites::{Numbered, Origin};
use std::collections::HashMap;

/// Some live blocks.
#[derive(Clone, Default)]
pub(super) struct Share {
    pub bytes: usize,
    pub blocks: usize,
    /// Whether samples stand for some of them.
    pub is_estimate: bool,
    /// The stack that has most of the bytes, and how many.
    pub heaviest: (usize, Option<u32>),
}

/// The live bytes at one moment, largest first.
#[derive(Default)]
pub(super) struct Ranking {
    pub live_bytes: usize,
    pub by_place: Vec<(usize, Share)>,
    pub by_label: Vec<(u32, Share)>,
}

impl Share {
    fn add(&mut self, bytes: usize, size: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
        self.blocks = self.blocks.saturating_add((bytes / size.max(1)).max(1));
        self.is_estimate |= bytes != size;
    }
}

fn sorted<K: Ord + Copy>(shares: HashMap<K, Share>) -> Vec<(K, Share)> {
    let mut all = Vec::from_iter(shares);
    all.sort_unstable_by_key(|(key, share)| (std::cmp::Reverse(share.bytes), *key));
    all
}

/// A *place* is the line that stands for a stack: its innermost in the program's own code.
pub(super) struct Places<'a> {
    trace: &'a Trace,
    frames: Frames,
    /// Each whole, and shortened.
    names: Numbered<(String, String)>,
    /// By stack.
    places: Vec<usize>,
}

impl<'a> Places<'a> {
    pub(super) fn new(trace: &'a Trace) -> Self {
        let (frames, mut names) = (Frames::resolve(&trace.sites), Numbered::default());
        let place = |(number, stack): (usize, &Vec<u32>)| {
            let lines = frames.of(stack);
            let name = match lines.iter().min_by_key(|line| (line.author(), !line.is_named())) {
                Some(line) if line.is_named() => (line.to_string(), line.short()),
                // Without symbols, the program's calls cannot be told from those of what it has linked.
                line => (
                    String::new(),
                    format!("{} (stack {})", line.map(ToString::to_string).unwrap_or_default(), number + 1),
                ),
            };
            names.add(name) as usize
        };
        let places = trace.sites.stacks().iter().enumerate().map(place).collect();
        Self { trace, frames, names, places }
    }

    pub(super) fn count(&self) -> usize {
        self.names.items().len()
    }

    pub(super) fn name(&self, place: usize) -> &str {
        &self.names.items()[place].1
    }

    pub(super) fn of(&self, stack: u32) -> usize {
        self.places[stack as usize]
    }

    pub(super) fn lines(&self, stack: u32) -> Vec<&Line> {
        self.frames.of(&self.trace.sites.stacks()[stack as usize])
    }

    /// The blocks with an origin that are live after so many events, each with its size and the bytes that it stands
    /// for, and all live bytes. Samples never stand for more than is there.
    pub(super) fn live(&self, events: usize) -> (Vec<(Origin, usize)>, usize) {
        let (mut found, mut live, mut unsampled) = (Vec::new(), 0, 0);
        for event in self.trace.live_after(events) {
            let (size, origin) = (self.trace.events[event].size, self.trace.sites.origin_of(event));
            live += size;
            unsampled += if origin.is_some_and(|origin| origin.stack.is_some()) { 0 } else { size };
            found.extend(origin.map(|&origin| (origin, size)));
        }
        let claimed: f64 = found.iter().map(|(origin, size)| (origin.weight - size) as f64).sum();
        let scale = (unsampled as f64 / claimed.max(1.0)).min(1.0);
        found
            .iter_mut()
            .for_each(|(origin, size)| origin.weight = *size + ((origin.weight - *size) as f64 * scale) as usize);
        (found, live)
    }

    pub(super) fn rank(&self, events: usize) -> Ranking {
        let (found, live_bytes) = self.live(events);
        let (mut places, mut labels, mut stacks) =
            (HashMap::<_, Share>::new(), HashMap::<_, Share>::new(), HashMap::new());
        for (origin, size) in found {
            origin.label.into_iter().for_each(|label| labels.entry(label).or_default().add(size, size));
            let Some(stack) = origin.stack else { continue };
            let (share, of_stack) = (places.entry(self.of(stack)).or_default(), stacks.entry(stack).or_insert(0));
            share.add(origin.weight, size);
            *of_stack += origin.weight;
            share.heaviest = share.heaviest.max((*of_stack, Some(stack)));
        }
        Ranking { live_bytes, by_place: sorted(places), by_label: sorted(labels) }
    }
}
