//! glibc's statistics, from the pool's.

use crate::front::Malloc;
use std::ffi::{CStr, c_int};
use umpool::{Stats, heap};
use umpool_providers::sys;

fn stats() -> Stats {
    heap::pool::<Malloc>().map(|pool| pool.stats()).unwrap_or_default()
}

/// Says whether any memory went back to the system.
pub fn trim(pad: usize) -> bool {
    let (before, figures) = (stats(), |stats: &Stats| (stats.held_bytes, stats.get("dirty_bytes")));
    heap::pool::<Malloc>().map(|pool| pool.trim(before.live_bytes.saturating_add(pad)));
    figures(&stats()) < figures(&before)
}

/// From 2.38 on, `aligned_alloc` refuses an alignment that it used to round up.
pub fn is_glibc_strict() -> bool {
    // SAFETY: it gives a static C string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_str().unwrap_or_default();
    version.split('.').map(|part| part.parse().unwrap_or(0u32)).ge([2, 38])
}

/// `arena`, `uordblks` and `fordblks`, among the ten fields.
fn figures() -> [usize; 10] {
    let Stats { held_bytes, live_bytes, .. } = stats();
    [held_bytes, 0, 0, 0, 0, 0, 0, live_bytes, held_bytes.saturating_sub(live_bytes), 0]
}

#[repr(C)]
struct Info<T>([T; 10]);

#[unsafe(no_mangle)]
extern "C" fn mallinfo2() -> Info<usize> {
    Info(figures())
}

#[unsafe(no_mangle)]
extern "C" fn mallinfo() -> Info<c_int> {
    Info(figures().map(|figure| figure as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn malloc_stats() {
    let Stats { held_bytes, live_bytes, .. } = stats();
    sys::complain(format_args!("system bytes = {held_bytes}, in use bytes = {live_bytes}"));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_info(options: c_int, file: *mut libc::FILE) -> c_int {
    if options != 0 {
        return libc::EINVAL;
    }
    let Stats { held_bytes, peak_held_bytes, live_bytes, .. } = stats();
    let free = held_bytes.saturating_sub(live_bytes);
    let text = format!(
        "<malloc version=\"1\">\n<total type=\"rest\" count=\"0\" size=\"{free}\"/>\n\
         <system type=\"current\" size=\"{held_bytes}\"/>\n<system type=\"max\" size=\"{peak_held_bytes}\"/>\n</malloc>\n"
    );
    // SAFETY: the program passes an open file.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), file) };
    0
}
