//! Sizes as people write and read them.

use crate::{Error, Result};
use std::fmt;

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Reads a size. Units are binary whatever their spelling: `64M`, `64 mb` and `64MiB` are equal.
///
/// ```
/// assert_eq!(umpool_providers::parse_size("64 mb")?, 64 << 20);
/// # Ok::<(), umpool_providers::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text.trim());
    parsed.ok().and_then(|size| usize::try_from(size).ok()).ok_or_else(|| {
        Error::input(format!("{text:?} is not a size below 16 EiB; write it like 4096, \"64KiB\" or \"1.5GiB\""))
    })
}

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
