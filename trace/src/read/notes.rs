//! The file that umpool's recorder writes beside a trace: its device, call sites, labels, and the state at each failure.

use super::builder::{Builder, Record};
use super::rows::{self, number};
use super::{MAX_BYTES, TOO_LARGE, unreadable};
use crate::Trace;
use crate::sites::{Frame, Sites, name};
use csv::ByteRecord;
use std::collections::HashMap;
use std::path::Path;
use umpool_providers::Result;

enum Note {
    Origin {
        address: u64,
        stack: u64,
        weight: usize,
        label: u64,
    },
    /// Held bytes, the limit, and free bytes.
    Failure([Option<usize>; 3]),
}

#[derive(Default)]
pub(super) struct Notes {
    provider: Option<(String, String)>,
    device_bytes: Option<usize>,
    recorded_at: Option<std::time::SystemTime>,
    texts: HashMap<u64, ByteRecord>,
    /// Each with its row of the trace, in order.
    notes: Vec<(u64, Note)>,
    /// How many rows and notes have been seen, and the numbers that texts have got in the trace.
    row: u64,
    used: usize,
    stacks: HashMap<u64, Option<u32>>,
    labels: HashMap<u64, Option<u32>>,
    is_of_another_trace: bool,
}

fn stack(text: &ByteRecord, sites: &mut Sites) -> Option<u32> {
    let fields: Vec<_> = text.iter().skip(2).collect();
    let frame = |fields: &[&[u8]]| {
        let (place, at) = (name(fields[0]), number(fields[1]).unwrap_or(0));
        sites.add_frame(match fields[1].starts_with(b"0x") {
            true => Frame::Native { module: place, address: at },
            false => Frame::Source { file: place, line: at, function: name(fields[2]) },
        })
    };
    let frames = fields.chunks_exact(3).map(frame).collect();
    sites.add_stack(frames)
}

impl Notes {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let label = path.display().to_string();
        let file = std::fs::File::open(path).map_err(|error| unreadable(&label, error))?;
        let about = file.metadata().map_err(|error| unreadable(&label, error))?;
        (about.len() <= MAX_BYTES).then_some(()).ok_or_else(|| unreadable(&label, TOO_LARGE))?;
        let (mut notes, mut is_first) = (Self { recorded_at: about.modified().ok(), ..Self::default() }, true);
        let add = |row: &ByteRecord| match std::mem::take(&mut is_first) {
            true if row.iter().ne([&b"umpool-notes"[..], b"1"]) => Err("these are not notes of version 1".into()),
            _ => notes.add(row).ok_or_else(|| "the note is damaged".into()),
        };
        rows::for_each(&label, file, rows::Layout::Tabs, add).map(|_| notes)
    }

    fn add(&mut self, row: &ByteRecord) -> Option<()> {
        let at = |index| number(row.get(index)?);
        let size = |index| at(index).map(|size| size as usize);
        let note = match row.get(0)? {
            b"provider" => {
                (self.provider, self.device_bytes) = (Some((name(row.get(1)?), name(row.get(2)?))), size(3));
                None
            }
            b"text" => {
                self.texts.insert(at(1)?, row.clone());
                None
            }
            b"origin" => {
                Some((at(1)?, Note::Origin { address: at(2)?, stack: at(3)?, weight: size(4)?, label: at(5)? }))
            }
            b"failure" => Some((at(1)?, Note::Failure([Some(size(2)?), size(3), size(4)]))),
            // A later release may add kinds.
            _ => None,
        };
        self.notes.extend(note);
        Some(())
    }

    /// Adds what it has on the trace's next row.
    pub(super) fn complete(&mut self, record: &mut Record, builder: &mut Builder) {
        self.row += 1;
        while let Some((_, note)) = self.notes.get(self.used).filter(|(row, _)| *row <= self.row) {
            self.used += 1;
            match *note {
                Note::Origin { address, stack: text, weight, label } => {
                    self.is_of_another_trace |= address != record.address;
                    let (texts, sites) = (&self.texts, builder.sites());
                    record.stack = *self.stacks.entry(text).or_insert_with(|| stack(texts.get(&text)?, sites));
                    record.label = *self.labels.entry(label).or_insert_with(|| {
                        let parts: Vec<_> = texts.get(&label)?.iter().skip(2).collect();
                        Some(sites.add_label(name(&parts.join(&b'/'))))
                    });
                    record.weight = weight;
                }
                Note::Failure(state) => {
                    self.is_of_another_trace |= record.address != 0;
                    [record.held_bytes, record.limit_bytes, record.free_bytes] = state;
                }
            }
        }
    }

    pub(super) fn finish(self, trace: &mut Trace) {
        if self.is_of_another_trace {
            trace.skipped.insert("files of notes left out, as they do not match the rows", 1);
            trace.sites = Sites::default();
            for failure in &mut trace.failures {
                (failure.held_bytes, failure.limit_bytes, failure.free_bytes, failure.stack) = (None, None, None, None);
            }
        } else {
            (trace.provider, trace.device_bytes) = (self.provider, self.device_bytes);
            trace.sites.set_recorded_at(self.recorded_at);
        }
    }
}
