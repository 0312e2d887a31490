//! A fake `libcuda` that enforces the driver's rules for contexts, access and graph capture. It holds no data.
//!
//! Work is queued by launches and copies, and stays pending until something waits for it. A call that breaks a
//! rule gets the driver's error. One that the real driver would punish with a crash or with wrong data is noted as a
//! violation, which `fakeViolations` gives.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FAKE_CUDA_DEVICES` | How many devices there are, up to 16; 1 by default |
//! | `FAKE_CUDA_PEERS` | Devices are peers within groups of this many; 1 by default. Each may have eight in use. |
#![allow(non_snake_case, reason = "the driver's names")]
#![allow(clippy::missing_safety_doc, reason = "the driver's documents say what each call needs")]

/// Defines exported calls, each of which runs with the driver's state locked. An output is an optional reference.
macro_rules! calls {
    ($(fn $name:ident($driver:ident $(, $argument:ident: $type:ty)*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let run = |$driver: &mut $crate::Driver| -> $crate::Result { $body };
            run(&mut $crate::driver()).err().unwrap_or(0)
        }
    )+};
}

mod contexts;
mod graphs;
mod lookup;
mod memory;
mod modules;
mod pools;
mod streams;
mod unsupported;

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

type Result<T = ()> = std::result::Result<T, i32>;
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;
type Handle = usize;

macro_rules! codes {
    ($($name:ident = $code:literal,)+) => {
        $(const $name: i32 = $code;)+
        const NAMES: &[(i32, &str)] = &[$(($code, concat!("CUDA_ERROR_", stringify!($name), "\0")),)+];
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    TOO_MANY_PEERS = 711,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_IMPLICIT = 906,
}

#[derive(Default)]
struct Driver {
    contexts: contexts::Contexts,
    streams: streams::Streams,
    graphs: graphs::Graphs,
    memory: memory::Memory,
    pools: pools::Pools,
    last_handle: Handle,
    violations: Vec<String>,
}

fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn put<T>(out: Out<'_, T>, value: T) -> Result {
    out.map(|out| _ = out.write(value)).ok_or(INVALID_VALUE)
}

/// What a `_ptsz` call makes of a stream's handle.
fn per_thread(handle: Handle) -> Handle {
    if handle == 0 { streams::PER_THREAD } else { handle }
}

impl Driver {
    /// Also serves as an id, since none is used twice.
    fn new_handle(&mut self) -> Handle {
        self.last_handle += 0x100;
        self.last_handle
    }

    fn violation(&mut self, text: String, code: i32) -> i32 {
        self.violations.push(text);
        code
    }
}

calls! {
    fn cuGetErrorName(_driver, code: i32, out: Out<'_, *const c_char>) {
        let (_, name) = NAMES.iter().find(|known| known.0 == code).ok_or(INVALID_VALUE)?;
        put(out, name.as_ptr().cast())
    }

    fn cuGetErrorString(_driver, _code: i32, out: Out<'_, *const c_char>) {
        put(out, c"an error of the fake driver".as_ptr())
    }

    fn fakeViolations(driver, out: Out<'_, *const c_char>) {
        let text = CString::new(std::mem::take(&mut driver.violations).join("\n")).or(Err(INVALID_VALUE))?;
        put(out, Box::<CStr>::leak(text.into()).as_ptr())
    }
}
