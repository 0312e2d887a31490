//! The C library. `include/umpool.h` documents each function, and what its caller promises.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "the header is the documentation")]

mod blocks;
mod cupy;
mod devices;
mod errors;
mod labels;
mod lookup;
mod moving;
mod private;
mod python;
mod sets;
mod sharing;
mod shield;
mod stats;
mod streams;
