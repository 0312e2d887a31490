//! `cuGetProcAddress`, which gives the same addresses as the library exports.

use crate::*;
use std::ffi::c_void;

const PER_THREAD_STREAM: u64 = 2;

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> usize;

fn find(name: &CStr, version: i32, flags: u64) -> Option<usize> {
    let name = name.to_str().ok()?;
    let versions = if name == "cuGetProcAddress" && version < 12000 { &[""][..] } else { &["_v2", ""] };
    let streams = if flags == PER_THREAD_STREAM { &["_ptsz", ""][..] } else { &[""] };
    let mut symbols =
        versions.iter().flat_map(|version| streams.iter().map(move |stream| format!("{name}{version}{stream}\0")));
    let oldest = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    // SAFETY: the names are C strings. Asking by version finds the C library's own `dlsym`, whatever is preloaded.
    unsafe {
        let dlsym = std::mem::transmute::<*mut c_void, Dlsym>(libc::dlvsym(
            libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY),
            c"dlsym".as_ptr(),
            oldest.as_ptr(),
        ));
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        symbols.find_map(|symbol| Some(dlsym(library, symbol.as_ptr().cast())).filter(|&found| found != 0))
    }
}

calls! {
    fn cuGetProcAddress(_driver, name: *const c_char, out: Out<'_, usize>, version: i32, flags: u64) {
        // SAFETY: the program passes a C string.
        put(out, find(unsafe { CStr::from_ptr(name) }, version, flags).ok_or(NOT_FOUND)?)
    }

    fn cuGetProcAddress_v2(_driver, name: *const c_char, out: Out<'_, usize>, version: i32, flags: u64) {
        // SAFETY: as above.
        put(out, find(unsafe { CStr::from_ptr(name) }, version, flags).unwrap_or(0))
    }
}
