//! The driver's own calls. Only the program loads the driver.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use umpool::{Error, ErrorKind, Stream};

/// A `CUresult`.
pub type Code = i32;
/// A context, a memory pool or a stream.
pub type Handle = usize;
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const NOT_FOUND: Code = 500;

/// The driver's own call, with the arguments that the program gave.
pub trait Real: Fn() -> Code + Copy {}
impl<T: Fn() -> Code + Copy> Real for T {}

pub fn code_of(error: &Error) -> Code {
    if error.kind() == ErrorKind::OutOfMemory { OUT_OF_MEMORY } else { error.native_code().unwrap_or(INVALID_VALUE) }
}

pub fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Threads may all look at once: a lock held around the loader's would deadlock with a library's initialiser.
fn remember(known: &AtomicUsize, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if known.load(Relaxed) == 0 {
        match find() {
            // SAFETY: this has no conditions. The program must not be told of our failure.
            found if found.is_null() => _ = unsafe { libc::dlerror() },
            found => known.store(found as usize, Relaxed),
        }
    }
    known.load(Relaxed) as *mut c_void
}

/// The C library's `dlsym`.
pub fn next_dlsym() -> Dlsym {
    const FIRST_VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the names are C strings, and every glibc has that symbol, with this signature.
    unsafe {
        let next = remember(&NEXT, || libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr()));
        std::mem::transmute::<*mut c_void, Dlsym>(next)
    }
}

/// One of the driver's symbols.
pub struct Entry {
    pub name: &'static CStr,
    address: AtomicUsize,
}

impl Entry {
    pub const fn new(name_and_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_and_nul.as_bytes()) else { panic!("it is not a C string") };
        Self { name, address: AtomicUsize::new(0) }
    }

    /// Null if the driver is not loaded, or lacks it.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        static LIBRARY: AtomicUsize = AtomicUsize::new(0);
        // SAFETY: the names are C strings, nothing is loaded, and the handle is never closed.
        remember(&self.address, || unsafe {
            let library =
                remember(&LIBRARY, || libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD));
            if library.is_null() { library } else { next_dlsym()(library, self.name.as_ptr()) }
        })
    }
}

/// Calls an `Entry` that has these arguments. The caller supplies the `unsafe`.
macro_rules! call {
    ($entry:expr, $($argument:expr => $type:ty),*) => {
        std::mem::transmute::<*mut std::ffi::c_void, Option<unsafe extern "C" fn($($type),*) -> $crate::driver::Code>>($entry.address())
            .map_or($crate::driver::NOT_FOUND, |call| call($($argument),*))
    };
}
pub(crate) use call;

/// Makes a call that writes one value, to `$out`, and gives that value or the code.
macro_rules! ask {
    ($out:ident: $result:ty = $name:ident($($argument:expr => $type:ty),*)) => {{
        static ENTRY: Entry = Entry::new(concat!(stringify!($name), "\0"));
        let $out = &mut <$result>::default();
        // SAFETY: the signature is the driver's, and the outputs are writable. Each handle is one that the program has
        // just passed, or that the driver has given and not taken back.
        match unsafe { call!(ENTRY, $($argument => $type),*) } {
            SUCCESS => Ok(*$out),
            code => Err(code),
        }
    }};
}

pub fn current_context() -> Result<Handle, Code> {
    ask!(out: Handle = cuCtxGetCurrent(out => &mut Handle))
}

pub fn current_device() -> Result<i32, Code> {
    ask!(out: i32 = cuCtxGetDevice(out => &mut i32))
}

pub fn context_of(stream: Stream) -> Result<Handle, Code> {
    ask!(out: Handle = cuStreamGetCtx(stream => Stream, out => &mut Handle))
}

pub fn is_capturing(stream: Stream) -> Result<bool, Code> {
    ask!(out: u32 = cuStreamIsCapturing(stream => Stream, out => &mut u32)).map(|status| status != 0)
}

pub fn devices() -> std::ops::Range<i32> {
    0..ask!(out: i32 = cuDeviceGetCount(out => &mut i32)).unwrap_or(0)
}

pub fn is_primary_active(device: i32) -> bool {
    ask!(out: i32 = cuDevicePrimaryCtxGetState(device => i32, &mut 0 => &mut u32, out => &mut i32))
        .is_ok_and(|is| is != 0)
}

/// The device's primary context, if it is active.
pub fn primary_context(device: i32) -> Option<Handle> {
    is_primary_active(device).then_some(())?;
    let context = ask!(out: Handle = cuDevicePrimaryCtxRetain(out => &mut Handle, device => i32)).ok()?;
    ask!(_none: () = cuDevicePrimaryCtxRelease_v2(device => i32)).ok().map(|()| context)
}

pub fn default_pool(device: i32) -> Result<Handle, Code> {
    ask!(out: Handle = cuDeviceGetDefaultMemPool(out => &mut Handle, device => i32))
}

pub fn current_pool(device: i32) -> Result<Handle, Code> {
    ask!(out: Handle = cuDeviceGetMemPool(out => &mut Handle, device => i32))
}

/// The start of the driver's allocation that holds an address.
pub fn base_of(address: usize) -> Result<usize, Code> {
    ask!(out: usize = cuMemGetAddressRange_v2(out => &mut usize, &mut 0 => &mut usize, address => usize))
}

thread_local!(static IS_OPENING: Cell<bool> = const { Cell::new(false) });

/// Opens one of this library's own providers, which must find nothing but the driver's calls.
pub fn opening<T>(open: impl FnOnce() -> T) -> T {
    IS_OPENING.set(true);
    let opened = open();
    IS_OPENING.set(false);
    opened
}

pub fn is_opening() -> bool {
    IS_OPENING.get()
}
