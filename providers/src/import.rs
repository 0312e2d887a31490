//! What a process gets when it maps another's memory.

use crate::{Error, Keep, Provider};
use std::sync::Arc;

/// Another process's pieces, mapped side by side until this is dropped.
pub struct Import {
    /// Where the first piece is.
    pub address: usize,
    /// Reads and writes that kind of memory.
    pub provider: Arc<dyn Provider>,
    /// Unmaps it.
    pub mapping: Option<Keep>,
}

pub(crate) fn mismatch() -> Error {
    Error::argument("the exporter's pieces do not match the handle")
}
