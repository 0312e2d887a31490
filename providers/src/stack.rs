//! The calling thread's native stack. Nothing here uses the global allocator.

use std::ffi::{CStr, c_int, c_void};

type Visit = extern "C" fn(*mut c_void, &mut (&mut [usize], usize)) -> c_int;

// The unwinder that Rust's standard library links to.
unsafe extern "C" {
    #[allow(improper_ctypes, reason = "it only passes the second argument on")]
    fn _Unwind_Backtrace(visit: Visit, argument: &mut (&mut [usize], usize)) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

/// An address within each call that is under way, innermost first, for as many as there is room for.
pub fn calls(room: &mut [usize]) -> &[usize] {
    #[allow(improper_ctypes_definitions, reason = "as above")]
    extern "C" fn visit(context: *mut c_void, (room, count): &mut (&mut [usize], usize)) -> c_int {
        const END_OF_STACK: c_int = 5;
        // SAFETY: the context is the unwinder's.
        let (Some(place), after @ 1..) = (room.get_mut(*count), unsafe { _Unwind_GetIP(context) }) else {
            return END_OF_STACK;
        };
        (*place, *count) = (after - 1, *count + 1);
        0
    }
    let mut found = (room, 0);
    // SAFETY: `visit` takes this argument.
    unsafe { _Unwind_Backtrace(visit, &mut found) };
    &found.0[..found.1]
}

/// Puts the path of the program or library that has this code in `room`. Gives that, and the code's address in the file.
pub fn locate(code: usize, room: &mut [u8]) -> Option<(&[u8], usize)> {
    struct Search<'a> {
        code: usize,
        room: &'a mut [u8],
        len: usize,
    }
    unsafe extern "C" fn visit(module: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes a module that stays loaded meanwhile, and passes the search on.
        let (search, base, name, segments) = unsafe {
            let libc::dl_phdr_info { dlpi_addr, dlpi_name, dlpi_phdr, dlpi_phnum, .. } = *module;
            let segments = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
            (&mut *search.cast::<Search<'_>>(), dlpi_addr as usize, CStr::from_ptr(dlpi_name).to_bytes(), segments)
        };
        let in_file = search.code.wrapping_sub(base);
        let mut loaded = segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        if !loaded.any(|segment| in_file.wrapping_sub(segment.p_vaddr as usize) < segment.p_memsz as usize) {
            return 0;
        }
        (search.code, search.len) = (in_file, name.len().min(search.room.len()));
        search.room[..search.len].copy_from_slice(&name[..search.len]);
        1
    }
    let mut search = Search { code, room, len: 0 };
    // SAFETY: `visit` takes this argument. Unlike `dladdr`, the call does not wait for a library's constructors.
    (unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) } != 0).then_some(())?;
    let Search { code, room, mut len } = search;
    if len == 0 {
        // SAFETY: it writes at most that many bytes.
        let read = unsafe { libc::readlink(c"/proc/self/exe".as_ptr(), room.as_mut_ptr().cast(), room.len()) };
        len = read.try_into().ok()?;
    }
    Some((&room[..len], code))
}
