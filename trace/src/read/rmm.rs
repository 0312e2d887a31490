//! RMM's allocation log: CSV with the columns Thread, Time, Action, Pointer, Size and Stream, or those of 2019.

use super::builder::{Builder, FAILED, MAX_DEVICES, Record};
use super::clock::Clock;
use super::notes::Notes;
use super::rows::{self, Layout, number};
use super::unreadable;
use crate::Trace;
use crate::sites::{Frame, name};
use csv::ByteRecord;
use std::collections::BTreeMap;
use std::io::Read;
use umpool_providers::Result;

struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    time: Option<usize>,
    device: Option<usize>,
    device_size: Option<usize>,
    location: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Allocate,
    Free,
    Failure,
    Header,
}

/// `Realloc` gives only the new address, so the old block stays live unless that is the same.
const ACTIONS: [(&str, Action); 8] = [
    ("allocate", Action::Allocate),
    ("free", Action::Free),
    ("allocate failure", Action::Failure),
    ("deallocate", Action::Free),
    ("alloc", Action::Allocate),
    ("realloc", Action::Allocate),
    ("action", Action::Header),
    ("event type", Action::Header),
];

fn quote(field: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&field[..field.len().min(60)]))
}

impl Columns {
    fn new(header: &ByteRecord) -> Result<Self, String> {
        let find =
            |name: &str| header.iter().position(|field| field.trim_ascii().eq_ignore_ascii_case(name.as_bytes()));
        let require = |name, older| {
            find(name).or_else(|| find(older)).ok_or_else(|| {
                let first = quote(header.get(0).unwrap_or_default());
                format!("no {name} column in the header, which starts {first}; expected Thread,Time,Action,Pointer,Size,Stream")
            })
        };
        let older = |name| find(name).filter(|_| find("Action").is_none());
        Ok(Self {
            action: require("Action", "Event Type")?,
            pointer: require("Pointer", "Address")?,
            size: require("Size", "Size (bytes)")?,
            stream: find("Stream"),
            time: find("Time").or(older("Start")),
            device: older("Device ID"),
            device_size: older("Total Memory"),
            location: older("Location"),
        })
    }
}

/// `file:line`.
fn location(field: &[u8], builder: &mut Builder) -> Option<u32> {
    let text = name(field);
    let (file, line) = text.rsplit_once(':').filter(|(file, _)| !file.is_empty())?;
    let frame =
        builder.sites().add_frame(Frame::Source { file: file.into(), line: line.parse().ok()?, function: "".into() });
    builder.sites().add_stack(vec![frame])
}

struct Log {
    devices: BTreeMap<u64, Builder>,
    clock: Clock,
    notes: Option<Notes>,
    repeated_headers: u64,
}

impl Log {
    fn apply(&mut self, columns: &Columns, row: &ByteRecord) -> Result<(), String> {
        let optional = |column: Option<usize>| row.get(column?).map(<[u8]>::trim_ascii);
        let field = |column: usize, name: &str| optional(Some(column)).ok_or_else(|| format!("the row has no {name}"));
        let numeric = |column: usize, name: &str| {
            let text = field(column, name)?;
            number(text)
                .ok_or_else(|| format!("{name} is {}, which is not a whole number in plain digits", quote(text)))
        };
        let word = field(columns.action, "Action")?;
        // These two words are of 2019's layout alone.
        let known = ACTIONS.iter().filter(|(name, _)| columns.device.is_some() || !["alloc", "realloc"].contains(name));
        let action = match known.into_iter().find(|(name, _)| word.eq_ignore_ascii_case(name.as_bytes())) {
            Some((_, Action::Header)) => {
                self.repeated_headers += 1;
                return Ok(());
            }
            Some(&(_, action)) => action,
            None => return Err(format!("Action is {}; expected allocate, free or allocate failure", quote(word))),
        };
        let device = columns.device.map_or(Ok(0), |column| numeric(column, "Device ID"))?;
        if self.devices.len() == MAX_DEVICES && !self.devices.contains_key(&device) {
            return Err("a log may have at most 256 devices".into());
        }
        // A failure has no pointer, and one that says nothing else is still counted.
        let needed =
            |found: Result<u64, String>| if action == Action::Failure { Ok(found.unwrap_or(0)) } else { found };
        let mut record = Record {
            address: if action == Action::Failure { 0 } else { numeric(columns.pointer, "Pointer")? },
            size: needed(numeric(columns.size, "Size"))?,
            stream: needed(columns.stream.map_or(Ok(0), |column| numeric(column, "Stream")))?,
            time_us: optional(columns.time).and_then(|time| self.clock.read(time)),
            ..Record::default()
        };
        let builder = self.devices.entry(device).or_default();
        builder.note_device_size(optional(columns.device_size).and_then(number));
        record.stack =
            optional(columns.location).filter(|_| action != Action::Free).and_then(|at| location(at, builder));
        self.notes.iter_mut().for_each(|notes| notes.complete(&mut record, builder));
        match action {
            Action::Failure => builder.fail(record, FAILED),
            Action::Free => builder.free(record)?,
            _ => builder.alloc(record)?,
        }
        Ok(())
    }
}

pub(super) fn read(file: &str, input: impl Read, notes: Option<Notes>) -> Result<Vec<(usize, Trace)>> {
    let (mut log, mut columns) =
        (Log { devices: BTreeMap::new(), clock: Clock::default(), notes, repeated_headers: 0 }, None);
    let is_cut_off = rows::for_each(file, input, Layout::Spreadsheet, |row| match &columns {
        None => Columns::new(row).map(|found| {
            log.notes.take_if(|_| found.device.is_some());
            columns = Some(found);
        }),
        Some(columns) => log.apply(columns, row),
    })?;
    let finished = log.devices.into_iter().filter_map(|(device, builder)| Some((device as usize, builder.finish()?)));
    let mut traces: Vec<_> = finished.collect();
    let (_, first) = traces.first_mut().ok_or_else(|| unreadable(file, "the trace has no allocations"))?;
    let skipped =
        [("repeated headers skipped", log.repeated_headers), ("cut-off last lines skipped", is_cut_off.into())];
    first.skipped.extend(skipped.into_iter().filter(|&(_, count)| count > 0));
    log.notes.into_iter().for_each(|notes| notes.finish(first));
    Ok(traces)
}
