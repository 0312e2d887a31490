//! Where a trace's blocks were allocated. Each frame, stack and label is kept once.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::SystemTime;

/// Of a name, only this many bytes are kept.
const LONGEST: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Frame {
    Source {
        file: String,
        line: u64,
        function: String,
    },
    /// An address in a program or a library.
    Native {
        module: String,
        address: u64,
    },
}

/// The end of a name, which says most.
pub(crate) fn name(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(LONGEST)..]).into()
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    pub event: u32,
    pub stack: Option<u32>,
    pub label: Option<u32>,
    /// The bytes that the stack stands for: more than the block's own, if others like it went unsampled.
    pub weight: usize,
}

/// Items that are each kept once, and numbered from 0.
#[derive(Debug)]
pub(crate) struct Numbered<T> {
    items: Vec<T>,
    numbers: HashMap<T, u32>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self { items: Vec::new(), numbers: HashMap::new() }
    }
}

impl<T: Clone + Eq + Hash> Numbered<T> {
    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }

    pub(crate) fn add(&mut self, item: T) -> u32 {
        *self.numbers.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() as u32 - 1
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Sites {
    frames: Numbered<Frame>,
    /// Innermost first.
    stacks: Numbered<Vec<u32>>,
    labels: Numbered<String>,
    /// In the order of their events.
    origins: Vec<Origin>,
    recorded_at: Option<SystemTime>,
}

impl Sites {
    pub(crate) fn add_frame(&mut self, frame: Frame) -> u32 {
        self.frames.add(frame)
    }

    pub(crate) fn add_stack(&mut self, frames: Vec<u32>) -> Option<u32> {
        (!frames.is_empty()).then(|| self.stacks.add(frames))
    }

    pub(crate) fn add_label(&mut self, label: String) -> u32 {
        self.labels.add(label)
    }

    pub(crate) fn add_origin(&mut self, origin: Origin) {
        self.origins.extend(origin.stack.or(origin.label).map(|_| origin));
    }

    pub(crate) fn set_recorded_at(&mut self, time: Option<SystemTime>) {
        self.recorded_at = time;
    }

    pub(crate) fn recorded_at(&self) -> Option<SystemTime> {
        self.recorded_at
    }

    pub(crate) fn frames(&self) -> &[Frame] {
        &self.frames.items
    }

    pub(crate) fn stacks(&self) -> &[Vec<u32>] {
        &self.stacks.items
    }

    pub(crate) fn label(&self, number: u32) -> &str {
        &self.labels.items[number as usize]
    }

    pub(crate) fn origins(&self) -> &[Origin] {
        &self.origins
    }

    pub(crate) fn origin_of(&self, event: usize) -> Option<&Origin> {
        self.origins.binary_search_by_key(&event, |origin| origin.event as usize).ok().map(|at| &self.origins[at])
    }
}
