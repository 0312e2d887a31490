//! PyTorch's memory snapshot: the segments at its end, and a history of events for each device.

use super::builder::{Builder, MAX_EVENTS, Record};
use super::pickle::{Pickle, Value};
use super::{Trace, unreadable};
use std::collections::HashSet;
use umpool::Result;

const NO_HISTORY: &str = "the snapshot has no allocation history; call torch.cuda.memory._record_memory_history() \
                          before the work, and torch.cuda.memory._dump_snapshot(path) after it";
const MAX_DEVICES: usize = 256;
const MAX_FRAMES: usize = 12;
const MAX_NAME: usize = 200;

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
    Ignore,
    Skip(&'static str),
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
            b"oom" => Action::Skip("out-of-memory entries skipped"),
            _ => Action::Skip("entries with unknown actions skipped"),
        };
        let require = |key| match number(key) {
            None if !matches!(action, Action::Ignore | Action::Skip(_)) => {
                Err(format!("`{key}` is not a whole number"))
            }
            found => Ok(found.unwrap_or(0)),
        };
        let (stream, time_us) = (number("stream").unwrap_or(0), number("time_us"));
        Ok((action, Record { address: require("addr")?, size: require("size")?, stream, time_us }))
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
                    live.push((Record { address, size, stream: number("stream"), time_us: None }, block));
                }
                address = address.wrapping_add(whole);
            }
        }
        Ok((held, live))
    }

    /// The innermost frames of Python code or, if there are none, of any code.
    fn call_site(&self, entry: Value) -> Vec<String> {
        let pickle = &self.pickle;
        let text = |frame, key| {
            let bytes = pickle.text_at(frame, key).unwrap_or_default();
            String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(MAX_NAME)..])
        };
        let frames = pickle.list_at(entry, "frames").iter().copied().take(1000);
        let python: Vec<_> = frames.clone().filter(|&frame| text(frame, "filename").ends_with(".py")).collect();
        let chosen = if python.is_empty() { frames.collect() } else { python };
        let line = |frame| pickle.number_at(frame, "line").unwrap_or(0);
        let describe = |frame| format!("{}:{} in {}", text(frame, "filename"), line(frame), text(frame, "name"));
        chosen.into_iter().take(MAX_FRAMES).map(describe).collect()
    }

    fn device(&self, name: String, device: usize, history: &[Value], segments: &[Value]) -> Result<Trace, String> {
        let at = |index: usize, why: &str| format!("device {device}, entry {}: {why}", index + 1);
        let read = |(index, &entry)| self.entry(entry).map_err(|why| at(index, &why));
        let entries = self.visit(history)?.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
        let growth = |&(action, record): &(Action, Record)| match action {
            Action::Grow => i128::from(record.size),
            Action::Shrink => -i128::from(record.size),
            _ => 0,
        };

        // The history is a ring. A block is older than it if it is first seen being freed, or is never seen at all.
        let (final_held, final_blocks) = self.final_state(segments, device)?;
        let (mut seen, mut older) = (HashSet::new(), Vec::new());
        for (&(action, record), &entry) in entries.iter().zip(history) {
            if matches!(action, Action::Alloc | Action::Free) && seen.insert(record.address) && action == Action::Free {
                older.push((record, entry));
            }
        }
        older.extend(final_blocks.into_iter().filter(|(record, _)| seen.insert(record.address)));

        let (mut builder, mut origins) = (Builder::default(), Vec::new());
        let time_us = entries.first().and_then(|(_, record)| record.time_us);
        for (record, entry) in older {
            builder.skip("blocks older than the history, counted as live from its start");
            builder.alloc(Record { time_us, ..record })?;
            origins.resize(builder.trace.events.len(), entry);
        }
        let mut held = (final_held - entries.iter().map(growth).sum::<i128>()).max(0);
        let in_bytes = |held: i128| held.clamp(0, isize::MAX as i128) as usize;
        builder.trace.recorded_held.push((0, in_bytes(held)));
        for (index, (entry, &origin)) in entries.iter().zip(history).enumerate() {
            match entry.0 {
                Action::Alloc => builder.alloc(entry.1).map_err(|why| at(index, why))?,
                Action::Free => builder.free(entry.1).map_err(|why| at(index, why))?,
                Action::Skip(what) => builder.skip(what),
                Action::Ignore => {}
                Action::Grow | Action::Shrink => {
                    held += growth(entry);
                    builder.trace.recorded_held.push((builder.trace.events.len(), in_bytes(held)));
                }
            }
            origins.resize(builder.trace.events.len(), origin);
        }
        let mut trace = builder.finish(name);
        trace.recorded_held.retain(|&(_, bytes)| bytes > 0 || final_held > 0 || held > 0);
        let sites = trace.largest_at_peak().into_iter().map(|event| (event, self.call_site(origins[event])));
        trace.call_sites = sites.collect();
        Ok(trace)
    }

    fn traces(&self, name: &str, top: Value) -> Result<Vec<Trace>, String> {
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
                let name = format!("{name} (device {device})");
                traces.push(self.device(name, device, history, pickle.list_at(top, "segments"))?);
            } else {
                self.visit(history)?;
            }
        }
        traces.retain(|trace| trace.allocations > 0);
        match &mut traces[..] {
            [] => return Err(NO_HISTORY.into()),
            [only] => only.name = name.into(),
            _ => {}
        }
        Ok(traces)
    }
}

/// One trace for each device that has a history.
pub(super) fn read(file: &str, name: &str, bytes: &[u8]) -> Result<Vec<Trace>> {
    let (pickle, top) = Pickle::read(bytes).map_err(|(at, why)| unreadable(file, format_args!("byte {at}: {why}")))?;
    Reader { pickle, entries_left: MAX_EVENTS.into() }.traces(name, top).map_err(|why| unreadable(file, why))
}
