//! Tests of the library through its public interface.
//!
//! Those with `opencl` in their names need an OpenCL driver, and those with `gpu` a CUDA device. Both are ignored unless
//! asked for, and then fail without it.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the blocks and streams that it passes")]

mod bounds;
mod budgets;
mod buffers;
mod call_sites;
mod capture;
mod checkers;
mod cli;
mod config;
mod conformance;
mod containers;
mod disjoint;
mod domains;
mod failures;
mod faults;
#[cfg(feature = "cuda")]
mod gpu;
mod growth;
mod host;
mod inside;
mod ipc;
mod jemalloc;
#[cfg(feature = "opencl")]
mod opencl;
mod overflow;
mod overlap;
mod owners;
mod process;
mod providers;
mod proxy;
mod recording;
mod regions;
mod sleep;
mod snapshots;
mod stepping;
mod stitching;
mod streams;
mod support;
#[cfg(feature = "opencl")]
mod svm;
