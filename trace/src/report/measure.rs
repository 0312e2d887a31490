//! The figures behind a report. Each has a fixed size, however long the trace is.

use crate::pass::{Observer, Runner};
use crate::trace::{Event, Trace};
use std::ops::Range;
use std::ptr::NonNull;
use umpool_pools::Pool;
use umpool_providers::{Error, ErrorKind, Result, sim::Sim};

/// The points of a curve, and the columns of an address map.
pub(super) const COLUMNS: usize = 900;
/// Sizes go by powers of 16 from 256 B, and lifetimes by powers of 10 events, with one more for "never freed".
pub(super) const SIZES: usize = 8;
pub(super) const LIFETIMES: usize = 7;

/// The highest value in each stretch of events.
pub(super) struct Curve {
    events: usize,
    pub points: Vec<usize>,
}

impl Curve {
    fn new(trace: &Trace) -> Self {
        Self { events: trace.events.len(), points: Vec::new() }
    }

    fn note(&mut self, event: usize, bytes: usize) {
        let column = event * COLUMNS.min(self.events) / self.events;
        match self.points.get_mut(column) {
            Some(point) => *point = bytes.max(*point),
            None if event < self.events => self.points.push(bytes),
            None => {}
        }
    }

    pub(super) fn peak(&self) -> usize {
        self.points.iter().copied().max().unwrap_or(0)
    }

    pub(super) fn live(trace: &Trace) -> Self {
        let (mut curve, mut live) = (Self::new(trace), 0);
        for (index, event) in trace.events.iter().enumerate() {
            live = if event.is_alloc { live + event.size } else { live - event.size };
            curve.note(index, live);
        }
        curve
    }

    /// What the allocator under the recorded program held, if the trace says.
    pub(super) fn recorded(trace: &Trace) -> Option<Self> {
        let (mut curve, mut held, mut steps) = (Self::new(trace), 0, trace.recorded_held.iter().peekable());
        steps.peek()?;
        for index in 0..trace.events.len() {
            let is_last = index + 1 == trace.events.len();
            while let Some(&(_, bytes)) = steps.next_if(|(event, _)| *event <= index || is_last) {
                held = bytes;
                curve.note(index, held);
            }
            curve.note(index, held);
        }
        Some(curve)
    }
}

/// A pool's memory at the peak of live bytes, with its pieces laid end to end.
#[derive(Default)]
pub(super) struct AddressMap {
    pub held_bytes: usize,
    /// The live share of each column.
    pub columns: Vec<f64>,
    /// The pieces of the largest blocks, each with the block's rank.
    pub largest: Vec<(usize, Range<usize>)>,
}

pub(super) struct Run {
    pub name: String,
    pub held: Curve,
    pub peak_held_bytes: usize,
    pub provider_calls: u64,
    pub map: Option<AddressMap>,
    /// Why the pool could not finish the trace.
    pub failure: Option<String>,
}

struct Watcher<'a> {
    trace: &'a Trace,
    sim: &'a Sim,
    held: Curve,
    /// By slot.
    blocks: Vec<Option<(NonNull<u8>, usize)>>,
    map: Option<AddressMap>,
}

impl Watcher<'_> {
    fn address_map(&self) -> AddressMap {
        let (mut starts, mut held_bytes) = (Vec::new(), 0);
        for piece in self.sim.pieces() {
            starts.push((piece.start, held_bytes));
            held_bytes += (piece.end - piece.start) as usize;
        }
        let place = |range: Range<u64>| {
            let (physical, offset) = starts[starts.partition_point(|&(start, _)| start <= range.start) - 1];
            offset + (range.start - physical) as usize..offset + (range.end - physical) as usize
        };
        let ranges = |(block, size)| self.sim.physical(block, size).unwrap_or_default().into_iter().map(place);
        let (mut columns, width) = (vec![0.0; COLUMNS], held_bytes.div_ceil(COLUMNS).max(1));
        for range in self.blocks.iter().flatten().copied().flat_map(ranges) {
            for (column, share) in
                columns.iter_mut().enumerate().take(range.end.div_ceil(width)).skip(range.start / width)
            {
                *share += (range.end.min((column + 1) * width) - range.start.max(column * width)) as f64 / width as f64;
            }
        }
        let mut largest: Vec<(usize, Range<usize>)> = Vec::new();
        for (rank, event) in self.trace.largest_at_peak().into_iter().enumerate() {
            for range in self.blocks[self.trace.events[event].slot as usize].into_iter().flat_map(ranges) {
                match largest.last_mut() {
                    Some((known, last)) if *known == rank && last.end == range.start => last.end = range.end,
                    _ => largest.push((rank, range)),
                }
            }
        }
        AddressMap { held_bytes, columns, largest }
    }
}

impl Observer for Watcher<'_> {
    fn allocated(&mut self, index: usize, event: &Event, block: NonNull<u8>) -> Result<()> {
        self.held.note(index, self.sim.usage().used_bytes);
        self.blocks[event.slot as usize] = Some((block, event.size));
        if index == self.trace.peak_event {
            self.map = Some(self.address_map());
        }
        Ok(())
    }

    fn freeing(&mut self, index: usize, event: &Event, _block: NonNull<u8>) -> Result<()> {
        self.held.note(index, self.sim.usage().used_bytes);
        self.blocks[event.slot as usize] = None;
        Ok(())
    }
}

pub(super) fn run(trace: &Trace, name: &str, pool: &dyn Pool, advance: &dyn Fn(usize)) -> Result<Run> {
    let sim =
        Sim::of(&**pool.provider()).ok_or_else(|| Error::new(ErrorKind::Unsupported, "the pool is not on sim"))?;
    let mut watcher = Watcher { trace, sim, held: Curve::new(trace), blocks: vec![None; trace.slots], map: None };
    let failure = Runner::new(trace, pool)?.pass(&mut watcher, advance).err().map(|error| error.to_string());
    let (stats, Watcher { held, map, .. }) = (pool.stats(), watcher);
    let (peak_held_bytes, provider_calls) = (stats.peak_held_bytes, stats.provider_calls);
    Ok(Run { name: name.into(), held, peak_held_bytes, provider_calls, map, failure })
}

/// Blocks of one range of sizes.
#[derive(Clone, Copy, Default)]
pub(super) struct SizeClass {
    pub by_lifetime: [usize; LIFETIMES],
    pub bytes_at_peak: usize,
}

pub(super) fn size_classes(trace: &Trace) -> [SizeClass; SIZES] {
    let class = |size: usize| ((size.max(2) - 1).ilog2().saturating_sub(4) as usize / 4).min(SIZES - 1);
    let (mut classes, mut born) = ([SizeClass::default(); SIZES], vec![0; trace.slots]);
    for (index, event) in trace.events.iter().enumerate() {
        let (counts, born) = (&mut classes[class(event.size)].by_lifetime, &mut born[event.slot as usize]);
        if event.is_alloc {
            *born = index;
            counts[LIFETIMES - 1] += 1;
        } else {
            counts[LIFETIMES - 1] -= 1;
            counts[((index - *born).ilog10() as usize).min(LIFETIMES - 2)] += 1;
        }
    }
    for size in trace.live_at_peak().map(|event| trace.events[event].size) {
        classes[class(size)].bytes_at_peak += size;
    }
    classes
}
