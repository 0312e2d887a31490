//! The C interface of Intel's Unified Memory Framework 1.2, over umpool.
//!
//! `pool` and `provider` are the handles, which work through tables of functions. `builtin` has our own tables.
//! `tracker` knows which pool took each chunk, and `opened` which has opened one. `ipc` and `ctl` work on all of these.
//! `defaults` and `logger` keep what `ctl` and `config` set, and `spaces` makes providers on NUMA nodes.
//!
//! Every function here is called from C. Its caller makes the promises that UMF's headers ask for: a handle is null or
//! alive, a pointer is null or good for its use, and a table's functions do what their names say.

mod abi;
mod builtin;
mod config;
mod ctl;
mod defaults;
mod ipc;
mod logger;
mod opened;
mod pool;
mod properties;
mod provider;
mod spaces;
mod tracker;

use abi::Code;

/// A program need not call this.
#[unsafe(no_mangle)]
extern "C" fn umfInit() -> Code {
    config::load();
    Code::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn umfTearDown() -> Code {
    Code::SUCCESS
}

/// Every 1.x release of UMF reports 1.0.
#[unsafe(no_mangle)]
extern "C" fn umfGetCurrentVersion() -> u32 {
    abi::version(0)
}
