//! What the process's NCCL makes of memory that spans pages.

use libloading::os::unix::{Library, RTLD_LAZY};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The first version, 2.28.3, that registers every page of a buffer and not only the first.
const SEES_EVERY_PAGE: i32 = 22803;

fn loaded_version() -> Option<i32> {
    let mut version = 0;
    // SAFETY: nothing is loaded that was not, the signature is NCCL's own, and `version` is writable.
    let status = unsafe {
        let library = Library::open(Some("libnccl.so.2"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        library.get::<unsafe extern "C" fn(*mut i32) -> i32>("ncclGetVersion").ok()?(&mut version)
    };
    (status == 0).then_some(version)
}

/// A warning, once, if NCCL would register only part of a buffer that a captured collective uses.
pub(super) fn capture_warning() -> Option<String> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let registers = std::env::var_os("NCCL_GRAPH_REGISTER").is_none_or(|value| value != "0");
    let version = registers.then(loaded_version)?.filter(|&version| version < SEES_EVERY_PAGE)?;
    (!HAS_WARNED.swap(true, Relaxed)).then(|| {
        format!(
            "NCCL {}.{}.{} registers only the first page of a buffer in a captured collective. If graphs have \
             collectives, set NCCL_GRAPH_REGISTER=0, or use NCCL 2.28.3 or later, or a pool with pages = false",
            version / 10000,
            version / 100 % 100,
            version % 100
        )
    })
}
