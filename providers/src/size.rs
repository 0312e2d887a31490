//! Sizes as people write them.

use crate::{Error, Result};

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
