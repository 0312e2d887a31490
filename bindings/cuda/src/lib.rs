//! `libumpool_cuda.so`, which stands in for the CUDA driver's allocation calls. `docs/preload.md` says what it promises.
//!
//! Whatever it cannot honour, it passes to the driver. Each module imports only those before it in this order: `driver`,
//! `settings`, `captures`, `home`, `homes`, `accounts`, `blocks`, `pressure`, `lifetimes`, `alloc`, `free`, `hooks` and
//! `dlsym`.

mod accounts;
mod alloc;
mod blocks;
mod captures;
mod dlsym;
mod driver;
mod free;
mod home;
mod homes;
mod hooks;
mod lifetimes;
mod pressure;
mod settings;
