//! Byte counts as people read them.

use std::fmt;

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Shows a byte count for reading, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.max(1).ilog2() as usize / 10 {
            0 => write!(f, "{} B", self.0),
            unit => write!(f, "{:.2} {}", self.0 as f64 / (1u64 << (10 * unit)) as f64, UNITS[unit]),
        }
    }
}

/// Spells a size so that it reads back unchanged, such as `64KiB`.
pub(crate) fn exact(size: usize) -> String {
    let unit = if size == 0 { 0 } else { size.trailing_zeros() as usize / 10 };
    format!("{}{}", size >> (10 * unit), UNITS[unit])
}
