//! The rows of a text file, as users really save it.

use super::unreadable;
use csv::ByteRecord;
use std::io::{self, Read};
use umpool_providers::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// With a header, quotes, and any of the usual separators.
    Spreadsheet,
    Tabs,
}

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

/// A number in decimal or, after `0x`, in hexadecimal. C's `(nil)` is 0.
pub(super) fn number(field: &[u8]) -> Option<u64> {
    match field {
        [b'0', b'x' | b'X', digits @ ..] => u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok(),
        _ if field.eq_ignore_ascii_case(b"(nil)") => Some(0),
        _ => str::from_utf8(field).ok()?.parse().ok(),
    }
}

/// Applies each row that is not empty. Says whether it has skipped a last one that was cut off.
pub(super) fn for_each(
    file: &str,
    input: impl Read,
    layout: Layout,
    mut apply: impl FnMut(&ByteRecord) -> Result<(), String>,
) -> Result<bool> {
    let (mut text, mut start) =
        (encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(input), Vec::new());
    text.by_ref().take(4096).read_to_end(&mut start).map_err(|error| unreadable(file, error))?;
    // Spreadsheets choose the separator by locale. The header has no other use for these characters.
    let separator = start.iter().copied().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let text = Text { input: start.chain(text), since_row: 0, last_byte: 0 };
    let mut reader = csv::ReaderBuilder::new();
    reader.delimiter(separator).quoting(layout == Layout::Spreadsheet).has_headers(false).flexible(true);
    let (mut rows, mut row, mut is_first) = (reader.from_reader(text), ByteRecord::new(), true);
    let at = |line: u64, why: &dyn std::fmt::Display| Error::input(format!("{file}:{line}: {why}"));
    while rows.read_byte_record(&mut row).map_err(|error| at(rows.position().line(), &error))? {
        if row.as_slice().trim_ascii().is_empty() {
            continue;
        }
        rows.get_mut().since_row = 0;
        if let Err(why) = apply(&row) {
            let (next_line, inner_ends) =
                (rows.position().line(), row.as_slice().iter().filter(|&&byte| byte == b'\n').count());
            let is_last = !rows.read_byte_record(&mut ByteRecord::new()).unwrap_or(true);
            let is_cut_off = is_last && !b"\r\n".contains(&rows.get_ref().last_byte);
            if !is_cut_off || is_first || inner_ends > 0 {
                return Err(at((next_line - inner_ends as u64 - !is_cut_off as u64).max(1), &why));
            }
            return Ok(true);
        }
        is_first = false;
    }
    Ok(false)
}
