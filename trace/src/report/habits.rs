//! What each place does from step to step: whether its live bytes keep rising, and how large its blocks usually are.
//!
//! A trace does not mark its steps. But what a step only borrows, it gives back, so the *least* that a place has live
//! in a stretch of the trace stays level unless it leaks. Activations pile up within one call of a model too, and the
//! stacks tell those apart.

use super::places::Places;
use crate::Trace;
use crate::sites::Numbered;
use std::collections::HashMap;

const STRETCHES: usize = 8;
/// A place must have allocated in this many passes to have a habit.
const FEWEST_PASSES: usize = 4;
/// One call of these, in Python, is one pass however much it allocates.
const PASSES: [&str; 7] =
    ["forward", "_call_impl", "backward", "_apply", "from_pretrained", "load_state_dict", "_init_group"];

/// A place whose live bytes have risen from step to step.
pub(super) struct Growth {
    pub place: usize,
    pub from_bytes: usize,
    pub to_bytes: usize,
}

#[derive(Clone, Default)]
struct History {
    /// Its live bytes after each of these events.
    levels: Vec<(usize, usize)>,
    sizes: Vec<usize>,
    passes: usize,
    last_pass: usize,
}

impl History {
    fn level(&self) -> usize {
        self.levels.last().map_or(0, |&(_, level)| level)
    }

    fn add(&mut self, event: usize, size: usize, weight: usize) {
        let level = self.level().saturating_add(weight);
        // A block that is resized is freed and at once allocated again.
        if matches!(self.levels[..], [.., (_, before), (last, after)] if last + 1 == event && after < before) {
            self.levels.pop();
        }
        self.levels.push((event, level));
        self.sizes.push(size);
    }

    fn remove(&mut self, event: usize, weight: usize) {
        self.levels.push((event, self.level().saturating_sub(weight)));
    }

    /// The least that it has live in each equal stretch from its first event to `end`, along some axis.
    fn floors(&self, end: usize, axis: &dyn Fn(usize) -> u64) -> Option<[usize; STRETCHES]> {
        let start = axis(self.levels.first()?.0);
        let stretch =
            |event| ((axis(event) - start) as u128 * STRETCHES as u128 / (axis(end) - start + 1) as u128) as usize;
        let (mut floors, mut current, mut level) = ([usize::MAX; STRETCHES], 0, usize::MAX);
        for &(event, next) in &self.levels {
            floors[current + 1..=stretch(event).max(current)].fill(level);
            (current, level) = (stretch(event), next);
            floors[current] = floors[current].min(level);
        }
        floors[current + 1..].fill(level);
        Some(floors)
    }
}

fn keeps_rising(floors: &[usize; STRETCHES]) -> bool {
    let count =
        |is_counted: fn(usize, usize) -> bool| floors.windows(2).filter(|pair| is_counted(pair[0], pair[1])).count();
    let (rises, falls, last) =
        (count(|before, after| after > before), count(|before, after| after < before), floors[STRETCHES - 1]);
    rises >= 3 + 2 * falls && last > floors[STRETCHES / 2] && last / 3 >= floors[0] / 2
}

pub(super) struct Habits<'a> {
    trace: &'a Trace,
    end: usize,
    /// By place.
    histories: Vec<History>,
}

impl<'a> Habits<'a> {
    /// Over so many events.
    pub(super) fn new(trace: &'a Trace, places: &Places<'_>, end: usize) -> Self {
        let mut calls = Numbered::default();
        // The calls that lead to a pass, if the stack is in one.
        let mut call_of = |stack: u32| {
            let lines = places.lines(stack);
            let pass = lines.iter().rposition(|line| line.module.is_empty() && PASSES.contains(&&*line.function))?;
            Some(calls.add(lines[pass + 1..].to_vec()))
        };
        let calls: Vec<_> = (0..trace.sites.stacks().len() as u32).map(&mut call_of).collect();
        let (mut histories, mut live) = (vec![History::default(); places.count()], HashMap::new());
        let (mut origins, mut pass, mut last_call) = (trace.sites.origins().iter().peekable(), 0, None);
        for (index, event) in trace.events[..if places.count() > 0 { end } else { 0 }].iter().enumerate() {
            let origin = origins.next_if(|origin| origin.event as usize == index);
            if let Some((stack, weight)) = origin.and_then(|origin| Some((origin.stack?, origin.weight))) {
                let (history, call) = (&mut histories[places.of(stack)], calls[stack as usize]);
                pass += usize::from(std::mem::replace(&mut last_call, call) != call || call.is_none());
                history.passes += usize::from(std::mem::replace(&mut history.last_pass, pass) != pass);
                history.add(index, event.size, weight);
                live.insert(event.slot, (places.of(stack), weight));
            } else if let Some((place, weight)) = live.remove(&event.slot) {
                histories[place].remove(index, weight);
            }
        }
        Self { trace, end, histories }
    }

    /// How the place's live bytes have risen, if they have kept doing so.
    pub(super) fn growth(&self, place: usize, live_bytes: usize) -> Option<Growth> {
        let history = Some(&self.histories[place]).filter(|history| history.passes >= FEWEST_PASSES)?;
        // A flight recorder has few events from long ago, but it has their times.
        let axes: [&dyn Fn(usize) -> u64; 2] =
            [&|event| event as u64, &|event| self.trace.times.get(event).copied().unwrap_or(0)];
        let floors = axes.into_iter().filter_map(|axis| history.floors(self.end - 1, axis)).find(keeps_rising)?;
        (floors[0] < live_bytes).then(|| Growth { place, from_bytes: floors[0], to_bytes: live_bytes })
    }

    /// The largest block in the first half of the place's life, if that has had a few passes.
    pub(super) fn usual_size(&self, place: usize) -> Option<usize> {
        let History { sizes, passes, .. } = &self.histories[place];
        sizes[..sizes.len() / 2].iter().copied().max().filter(|&size| size > 0 && *passes + 1 >= FEWEST_PASSES)
    }

    pub(super) fn largest_size(&self, place: usize) -> usize {
        self.histories[place].sizes.iter().copied().max().unwrap_or(0)
    }
}
