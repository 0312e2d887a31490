//! PyTorch's memory snapshot: the segments at its end, and a history of events for each device.

use super::builder::{Builder, MAX_DEVICES, MAX_EVENTS, Record};
use super::pickle::{Pickle, Value};
use crate::Trace;
use crate::sites::{Frame, Sites, name};
use std::collections::{HashMap, HashSet};

const NO_HISTORY: &str = "the snapshot has no allocation history; call torch.cuda.memory._record_memory_history() \
                          before the work, and torch.cuda.memory._dump_snapshot(path) after it";
const MAX_FRAMES: usize = 128;

struct Reader<'a> {
    pickle: Pickle<'a>,
    /// A pickle can name one long list many times, so the entries that are looked at are counted.
    entries_left: std::cell::Cell<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Alloc,
    Free,
    Grow,
    Shrink,
    Fail,
    Ignore,
    Unknown,
}

/// The numbers that one device's trace has given to the pickle's lists of frames, and to its frames, each with whether
/// that is Python's.
#[derive(Default)]
struct Known {
    stacks: HashMap<Value, Option<u32>>,
    frames: HashMap<Value, (u32, bool)>,
}

impl Reader<'_> {
    fn visit<'v>(&self, list: &'v [Value]) -> Result<&'v [Value], String> {
        let left = self.entries_left.get().checked_sub(list.len());
        self.entries_left.set(left.ok_or("a snapshot may have at most 30 million entries")?);
        Ok(list)
    }

    fn entry(&self, entry: Value) -> Result<(Action, Record), String> {
        let number = |key| self.pickle.number_at(entry, key);
        let action = match self.pickle.text_at(entry, "action").ok_or("it has no `action`")? {
            b"alloc" => Action::Alloc,
            // Until then, other streams may still use the block.
            b"free_completed" => Action::Free,
            b"segment_alloc" | b"segment_map" => Action::Grow,
            b"segment_free" | b"segment_unmap" => Action::Shrink,
            b"free_requested" | b"snapshot" => Action::Ignore,
            b"oom" => Action::Fail,
            _ => Action::Unknown,
        };
        let require = |key| match number(key) {
            None if !matches!(action, Action::Fail | Action::Ignore | Action::Unknown) => {
                Err(format!("`{key}` is not a whole number"))
            }
            found => Ok(found.unwrap_or(0)),
        };
        let (stream, time_us) = (number("stream").unwrap_or(0), number("time_us"));
        let free_bytes = number("device_free").map(|bytes| bytes as usize);
        Ok((
            action,
            Record {
                address: require("addr")?,
                size: require("size")?,
                stream,
                time_us,
                free_bytes,
                ..Record::default()
            },
        ))
    }

    /// The bytes that PyTorch held at the end, and the blocks that were live then.
    fn final_state(&self, segments: &[Value], device: usize) -> Result<(i128, Vec<(Record, Value)>), String> {
        let (pickle, mut held, mut live) = (&self.pickle, 0, Vec::new());
        for &segment in self.visit(segments)? {
            let number = |key| pickle.number_at(segment, key).unwrap_or(0);
            if number("device") != device as u64 {
                continue;
            }
            held += i128::from(number("total_size"));
            let mut address = number("address");
            for &block in self.visit(pickle.list_at(segment, "blocks"))? {
                let whole = pickle.number_at(block, "size").unwrap_or(0);
                address = pickle.number_at(block, "address").unwrap_or(address);
                if pickle.text_at(block, "state").is_some_and(|state| state.starts_with(b"active")) {
                    let size = pickle.number_at(block, "requested_size").unwrap_or(whole);
                    live.push((Record { address, size, stream: number("stream"), ..Record::default() }, block));
                }
                address = address.wrapping_add(whole);
            }
        }
        Ok((held, live))
    }

    /// The innermost frames of Python code or, if there are none, of any code.
    fn stack(&self, entry: Value, known: &mut Known, sites: &mut Sites) -> Option<u32> {
        let (pickle, list) = (&self.pickle, self.pickle.get(entry, "frames")?);
        *known.stacks.entry(list).or_insert_with(|| {
            let number = |&frame: &Value| {
                *known.frames.entry(frame).or_insert_with(|| {
                    let [file, function] =
                        ["filename", "name"].map(|key| name(pickle.text_at(frame, key).unwrap_or_default()));
                    let (is_python, line) = (file.ends_with(".py"), pickle.number_at(frame, "line").unwrap_or(0));
                    (sites.add_frame(Frame::Source { file, line, function }), is_python)
                })
            };
            let frames: Vec<_> = pickle.list(list)?.iter().take(1000).map(number).collect();
            let has_python = frames.iter().any(|&(_, is_python)| is_python);
            let chosen = frames.into_iter().filter(|&(_, is_python)| is_python == has_python);
            sites.add_stack(chosen.map(|(frame, _)| frame).take(MAX_FRAMES).collect())
        })
    }

    fn device(&self, device: usize, history: &[Value], segments: &[Value]) -> Result<Option<Trace>, String> {
        let at = |index: usize, why: &str| format!("device {device}, entry {}: {why}", index + 1);
        let history = self.visit(history)?;
        let read = |(index, &entry)| self.entry(entry).map_err(|why| at(index, &why));
        let growth = |action: Action, record: Record| match action {
            Action::Grow => i128::from(record.size),
            Action::Shrink => -i128::from(record.size),
            _ => 0,
        };

        // The history is a ring. A block is older than it if it is first seen being freed, or is never seen at all.
        let (final_held, final_blocks) = self.final_state(segments, device)?;
        let (mut seen, mut older, mut held) = (HashSet::new(), Vec::new(), final_held);
        for (index, entry) in history.iter().enumerate() {
            let (action, record) = read((index, entry))?;
            held -= growth(action, record);
            if matches!(action, Action::Alloc | Action::Free) && seen.insert(record.address) && action == Action::Free {
                older.push((record, *entry));
            }
        }
        older.extend(final_blocks.into_iter().filter(|(record, _)| seen.insert(record.address)));

        let (mut builder, mut known, mut held) = (Builder::default(), Known::default(), held.max(0));
        let in_bytes = |held: i128| held.clamp(0, isize::MAX as i128) as usize;
        let time_us = history.first().and_then(|&entry| self.pickle.number_at(entry, "time_us"));
        let mut with_stack = |record, entry, builder: &mut Builder| Record {
            stack: self.stack(entry, &mut known, builder.sites()),
            ..record
        };
        builder.note_held(in_bytes(held));
        for (record, entry) in older {
            builder.skip("blocks older than the history, counted as live from its start");
            let record = with_stack(Record { time_us, ..record }, entry, &mut builder);
            builder.alloc(record)?;
        }
        for (index, entry) in history.iter().enumerate() {
            let (action, mut record) = read((index, entry))?;
            if matches!(action, Action::Alloc | Action::Fail) {
                record = with_stack(record, *entry, &mut builder);
            }
            match action {
                Action::Alloc => builder.alloc(record).map_err(|why| at(index, why))?,
                Action::Free => builder.free(record).map_err(|why| at(index, why))?,
                Action::Fail => {
                    builder.fail(Record { held_bytes: Some(in_bytes(held)), ..record }, "out-of-memory entries skipped")
                }
                Action::Unknown => builder.skip("entries with unknown actions skipped"),
                Action::Ignore => {}
                Action::Grow | Action::Shrink => {
                    held += growth(action, record);
                    builder.note_held(in_bytes(held));
                }
            }
        }
        Ok(builder.finish().map(|mut trace| {
            // Without segments, a snapshot does not say what was held.
            trace.recorded_held.retain(|&(_, bytes)| bytes > 0 || final_held > 0 || held > 0);
            for failure in &mut trace.failures {
                failure.held_bytes.take_if(|held| *held < failure.live_bytes);
            }
            trace
        }))
    }

    fn traces(&self, top: Value) -> Result<Vec<(usize, Trace)>, String> {
        let pickle = &self.pickle;
        // The oldest snapshots are a bare list of segments.
        let is_segments = |list: &[Value]| list.first().is_some_and(|&first| pickle.get(first, "blocks").is_some());
        let is_snapshot = ["segments", "device_traces"].iter().any(|key| pickle.get(top, key).is_some());
        if !is_snapshot && !pickle.list(top).is_some_and(is_segments) {
            return Err("the pickle is not a PyTorch memory snapshot: it has no `segments` or `device_traces`".into());
        }
        let histories = pickle.list_at(top, "device_traces");
        if histories.len() > MAX_DEVICES {
            return Err("a snapshot may have at most 256 devices".into());
        }
        let mut traces = Vec::new();
        for (device, &history) in histories.iter().enumerate() {
            let history = pickle.list(history).ok_or_else(|| format!("the history of device {device} is no list"))?;
            if history.iter().take(MAX_EVENTS).any(|&entry| pickle.text_at(entry, "action") != Some(b"snapshot")) {
                traces.extend(
                    self.device(device, history, pickle.list_at(top, "segments"))?.map(|trace| (device, trace)),
                );
            } else {
                self.visit(history)?;
            }
        }
        if traces.is_empty() { Err(NO_HISTORY.into()) } else { Ok(traces) }
    }
}

/// One trace for each device that has a history.
pub(super) fn read(input: &mut dyn std::io::Read) -> Result<Vec<(usize, Trace)>, String> {
    let (pickle, top) = Pickle::read(input)?;
    Reader { pickle, entries_left: MAX_EVENTS.into() }.traces(top)
}
