//! Text that comes from a file.

/// Spells out control characters, so that it cannot steer a terminal.
pub fn plain(text: impl std::fmt::Display) -> String {
    text.to_string()
        .chars()
        .map(|c| if c.is_control() { c.escape_debug().collect() } else { String::from(c) })
        .collect()
}
