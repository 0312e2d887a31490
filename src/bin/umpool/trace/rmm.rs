//! RMM's allocation log: CSV with the columns Thread, Time, Action, Pointer, Size and Stream.

use super::builder::{Builder, Record};
use super::{Trace, unreadable};
use csv::ByteRecord;
use std::io::{self, Read};
use umpool::{Error, Result};

/// Passes text through with every line ended by LF, the only end by which the CSV reader counts lines.
struct Text<R> {
    input: R,
    /// Counts up from the last row, so that an unclosed quote or a flood of empty lines ends early.
    since_row: usize,
    last_byte: u8,
}

impl<R: Read> Read for Text<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.since_row > 1 << 20 {
            return Err(io::Error::other("there is more than 1 MiB without a row; is a quote left open?"));
        }
        let (count, mut kept) = (self.input.read(buffer)?, 0);
        self.since_row += count;
        if count > 0 && self.last_byte != b'\r' && !buffer[..count].contains(&b'\r') {
            self.last_byte = buffer[count - 1];
            return Ok(count);
        }
        for index in 0..count {
            let byte = buffer[index];
            buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += ((std::mem::replace(&mut self.last_byte, byte), byte) != (b'\r', b'\n')) as usize;
        }
        if kept == 0 && count > 0 { self.read(buffer) } else { Ok(kept) }
    }
}

struct Columns {
    action: usize,
    pointer: usize,
    size: usize,
    stream: Option<usize>,
    time: Option<usize>,
}

fn quote(field: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&field[..field.len().min(60)]))
}

/// A number in decimal or, after `0x`, in hexadecimal. C's `(nil)` is 0.
fn number(field: &[u8]) -> Option<u64> {
    match field {
        [b'0', b'x' | b'X', digits @ ..] => u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok(),
        _ if field.eq_ignore_ascii_case(b"(nil)") => Some(0),
        _ => str::from_utf8(field).ok()?.parse().ok(),
    }
}

/// `HH:MM:SS.ffffff` in microseconds.
fn time_of_day(field: &[u8]) -> Option<u64> {
    let add = |seconds: f64, part: &str| Some(seconds * 60.0 + part.parse::<f64>().ok()?);
    Some((str::from_utf8(field).ok()?.split(':').try_fold(0.0, add)? * 1e6).round() as u64)
}

impl Columns {
    fn new(header: &ByteRecord) -> Result<Self, String> {
        let find =
            |name: &str| header.iter().position(|field| field.trim_ascii().eq_ignore_ascii_case(name.as_bytes()));
        let require = |name| {
            find(name).ok_or_else(|| {
                let first = quote(header.get(0).unwrap_or_default());
                format!("no {name} column in the header, which starts {first}; expected Thread,Time,Action,Pointer,Size,Stream")
            })
        };
        Ok(Self {
            action: require("Action")?,
            pointer: require("Pointer")?,
            size: require("Size")?,
            stream: find("Stream"),
            time: find("Time"),
        })
    }

    fn apply(&self, row: &ByteRecord, builder: &mut Builder) -> Result<(), String> {
        let field = |column: usize, name: &str| {
            row.get(column).map(<[u8]>::trim_ascii).ok_or_else(|| format!("the row has no {name}"))
        };
        let numeric = |column: usize, name: &str| {
            let text = field(column, name)?;
            number(text)
                .ok_or_else(|| format!("{name} is {}, which is not a whole number in plain digits", quote(text)))
        };
        let action = field(self.action, "Action")?;
        let add = match action {
            _ if action.eq_ignore_ascii_case(b"allocate") => Builder::alloc,
            _ if action.eq_ignore_ascii_case(b"free") => Builder::free,
            _ if action.eq_ignore_ascii_case(b"allocate failure") => {
                builder.skip("failed allocations skipped");
                return Ok(());
            }
            _ if action.eq_ignore_ascii_case(b"action") => {
                builder.skip("repeated headers skipped");
                return Ok(());
            }
            _ => return Err(format!("Action is {}; expected allocate, free or allocate failure", quote(action))),
        };
        let record = Record {
            address: numeric(self.pointer, "Pointer")?,
            size: numeric(self.size, "Size")?,
            stream: self.stream.map_or(Ok(0), |column| numeric(column, "Stream"))?,
            time_us: self.time.and_then(|column| time_of_day(row.get(column)?.trim_ascii())),
        };
        Ok(add(builder, record)?)
    }
}

pub(super) fn read(file: &str, name: &str, input: impl Read) -> Result<Trace> {
    let (mut text, mut start) =
        (encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(input), Vec::new());
    text.by_ref().take(4096).read_to_end(&mut start).map_err(|error| unreadable(file, error))?;
    // Spreadsheets choose the separator by locale. The header has no other use for these characters.
    let separator = start.iter().copied().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let text = Text { input: start.chain(text), since_row: 0, last_byte: 0 };
    let mut rows = csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text);
    let (mut row, mut builder, mut columns) = (ByteRecord::new(), Builder::default(), None);
    let at = |line: u64, why: &dyn std::fmt::Display| Error::input(format!("{file}:{line}: {why}"));
    while rows.read_byte_record(&mut row).map_err(|error| at(rows.position().line(), &error))? {
        if row.as_slice().trim_ascii().is_empty() {
            continue;
        }
        rows.get_mut().since_row = 0;
        let applied = match &columns {
            None => Columns::new(&row).map(|found| columns = Some(found)),
            Some(columns) => columns.apply(&row, &mut builder),
        };
        if let Err(why) = applied {
            let (next_line, inner_ends) =
                (rows.position().line(), row.as_slice().iter().filter(|&&byte| byte == b'\n').count());
            let is_last = !rows.read_byte_record(&mut ByteRecord::new()).unwrap_or(true);
            let is_cut_off = is_last && !b"\r\n".contains(&rows.get_ref().last_byte);
            if !is_cut_off || columns.is_none() || inner_ends > 0 {
                return Err(at((next_line - inner_ends as u64 - !is_cut_off as u64).max(1), &why));
            }
            builder.skip("cut-off last lines skipped");
        }
    }
    match builder.trace.allocations {
        0 => Err(unreadable(file, "the trace has no allocations")),
        _ => Ok(builder.finish(name.into())),
    }
}
