//! UMF's result codes and tables of functions, as they lie in memory.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr::NonNull;

/// `umf_result_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Code(pub i32);

pub type Outcome<T = ()> = Result<T, Code>;

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(1);
    pub const PROVIDER_SPECIFIC: Self = Self(2);
    pub const INVALID: Self = Self(3);
    pub const ALIGNMENT: Self = Self(4);
    pub const UNSUPPORTED: Self = Self(5);
    pub const USER_SPECIFIC: Self = Self(6);
    pub const UNAVAILABLE: Self = Self(7);
    pub const OUT_OF_RESOURCES: Self = Self(8);
    pub const NO_PATH: Self = Self(9);

    pub fn check(self) -> Outcome {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl From<umpool::Error> for Code {
    fn from(error: umpool::Error) -> Self {
        use umpool::ErrorKind::*;
        match error.kind() {
            OutOfMemory => Self::OUT_OF_MEMORY,
            InvalidArgument | InvalidPointer | InvalidInput => Self::INVALID,
            Unsupported | Forked => Self::UNSUPPORTED,
            Unavailable => Self::UNAVAILABLE,
            _ => Self::PROVIDER_SPECIFIC,
        }
    }
}

pub fn status(work: impl FnOnce() -> Outcome) -> Code {
    work().err().unwrap_or(Code::SUCCESS)
}

pub fn require(holds: bool) -> Outcome {
    if holds { Ok(()) } else { Err(Code::INVALID) }
}

/// An argument that must not be null.
pub fn given<T>(argument: Option<T>) -> Outcome<T> {
    argument.ok_or(Code::INVALID)
}

/// Where a call puts what it gives.
pub type Out<'a, T> = Option<&'a mut T>;

/// Runs `work` only if its result has somewhere to go.
pub fn answer<T>(out: Out<T>, work: impl FnOnce() -> Outcome<T>) -> Code {
    status(|| given(out).and_then(|out| work().map(|value| *out = value)))
}

/// What a call puts in its last argument.
pub fn fetch<T: Default>(call: impl FnOnce(Out<T>) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(Some(&mut value)).map(|()| value)
}

/// Blocks, and other pointers that are only passed on, are kept as addresses.
pub fn pointer(address: usize) -> Outcome<NonNull<u8>> {
    given(NonNull::new(std::ptr::with_exposed_provenance_mut(address)))
}

pub fn address<T>(pointer: *const T) -> usize {
    pointer.expose_provenance()
}

/// Copies an array, which may be null if it is empty.
///
/// # Safety
/// `start` is null or has `count` elements.
pub unsafe fn array<T: Copy>(start: *const T, count: usize) -> Outcome<Vec<T>> {
    require(count == 0 || !start.is_null())?;
    // SAFETY: the caller's promise.
    Ok((0..count).map(|index| unsafe { start.add(index).read_unaligned() }).collect())
}

/// Calls an entry of `$owner.ops` on `$owner.state`, if it is there. The arguments are the C caller's, or made here.
macro_rules! invoke {
    ($owner:ident.$entry:ident($($argument:expr),*)) => {
        // SAFETY: the state came from this table and is alive, and the C caller vouches for what it passed.
        $owner.ops.$entry.map(|entry| unsafe { entry($owner.state, $($argument),*) })
    };
}

/// The same for an entry that gives a result code. An absent one is "not supported".
macro_rules! call {
    ($($call:tt)+) => {
        $crate::abi::invoke!($($call)+).unwrap_or($crate::abi::Code::UNSUPPORTED).check()
    };
}
pub(crate) use {call, invoke};

pub const fn version(minor: u32) -> u32 {
    1 << 16 | minor
}

/// A `va_list`. Both x86-64 and AArch64 pass one as its address.
pub type Arguments = *mut c_void;
pub type Control<S> = unsafe extern "C" fn(S, c_int, *const c_char, usize, usize, c_int, Arguments) -> Code;

/// `umf_memory_pool_ops_t`, for functions whose first argument is `S`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PoolOps<S = usize> {
    pub version: u32,
    pub initialize: Option<unsafe extern "C" fn(Option<&crate::provider::Provider>, usize, Out<usize>) -> Code>,
    pub finalize: Option<unsafe extern "C" fn(usize) -> Code>,
    pub malloc: Option<unsafe extern "C" fn(S, usize) -> usize>,
    pub calloc: Option<unsafe extern "C" fn(S, usize, usize) -> usize>,
    pub realloc: Option<unsafe extern "C" fn(S, usize, usize) -> usize>,
    pub aligned_malloc: Option<unsafe extern "C" fn(S, usize, usize) -> usize>,
    pub usable_size: Option<unsafe extern "C" fn(S, usize, Out<usize>) -> Code>,
    pub free: Option<unsafe extern "C" fn(S, usize) -> Code>,
    pub last_error: Option<unsafe extern "C" fn(S) -> Code>,
    pub name: Option<unsafe extern "C" fn(usize, Out<usize>) -> Code>,
    pub ctl: Option<Control<S>>,
    pub trim: Option<unsafe extern "C" fn(S, usize) -> Code>,
}

/// `umf_memory_provider_ops_t`, in the same way.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProviderOps<S = usize> {
    pub version: u32,
    pub initialize: Option<unsafe extern "C" fn(usize, Out<usize>) -> Code>,
    pub finalize: Option<unsafe extern "C" fn(usize) -> Code>,
    pub alloc: Option<unsafe extern "C" fn(S, usize, usize, Out<usize>) -> Code>,
    pub free: Option<unsafe extern "C" fn(S, usize, usize) -> Code>,
    pub last_error: Option<unsafe extern "C" fn(S, Out<usize>, Out<i32>) -> Code>,
    pub recommended_page_size: Option<unsafe extern "C" fn(S, usize, Out<usize>) -> Code>,
    pub min_page_size: Option<unsafe extern "C" fn(S, usize, Out<usize>) -> Code>,
    pub name: Option<unsafe extern "C" fn(usize, Out<usize>) -> Code>,
    pub purge_lazy: Option<unsafe extern "C" fn(S, usize, usize) -> Code>,
    pub purge_force: Option<unsafe extern "C" fn(S, usize, usize) -> Code>,
    pub merge: Option<unsafe extern "C" fn(S, usize, usize, usize) -> Code>,
    pub split: Option<unsafe extern "C" fn(S, usize, usize, usize) -> Code>,
    pub ipc_size: Option<unsafe extern "C" fn(S, Out<usize>) -> Code>,
    pub ipc_get: Option<unsafe extern "C" fn(S, usize, usize, usize) -> Code>,
    pub ipc_put: Option<unsafe extern "C" fn(S, usize) -> Code>,
    pub ipc_open: Option<unsafe extern "C" fn(S, usize, Out<usize>) -> Code>,
    pub ipc_close: Option<unsafe extern "C" fn(S, usize, usize) -> Code>,
    pub ctl: Option<Control<S>>,
    pub property: Option<unsafe extern "C" fn(S, usize, c_int, usize) -> Code>,
    pub property_size: Option<unsafe extern "C" fn(S, c_int, Out<usize>) -> Code>,
    pub cache_line_size: Option<unsafe extern "C" fn(S, Out<usize>) -> Code>,
}

/// Copies as much of a table as its version has. `sizes` has the size of each minor version.
///
/// # Safety
/// `table` is null, or starts with its version and is as long as that says.
unsafe fn read_table<T: Default>(table: *const T, sizes: &[usize]) -> Outcome<T> {
    // SAFETY: the caller's promise.
    let given = *given(unsafe { table.cast::<u32>().as_ref() })?;
    let (size, mut copy) = (sizes.get(given.wrapping_sub(version(0)) as usize).ok_or(Code::UNSUPPORTED)?, T::default());
    // SAFETY: both sides have that many bytes.
    unsafe { table.cast::<u8>().copy_to_nonoverlapping((&raw mut copy).cast(), *size) };
    Ok(copy)
}

impl PoolOps {
    /// # Safety
    /// As for `read_table`.
    pub unsafe fn read(table: *const Self) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let ops = unsafe { read_table(table, &[offset_of!(Self, trim), size_of::<Self>()]) }?;
        let needed = ops.initialize.and(ops.finalize).and(ops.malloc).and(ops.calloc).and(ops.realloc);
        given(needed.and(ops.aligned_malloc).and(ops.usable_size).and(ops.free).and(ops.last_error).and(ops.name))?;
        Ok(ops)
    }
}

impl ProviderOps {
    /// # Safety
    /// As for `read_table`.
    pub unsafe fn read(table: *const Self) -> Outcome<Self> {
        let sizes = [offset_of!(Self, property), offset_of!(Self, cache_line_size), size_of::<Self>()];
        // SAFETY: the caller's promise.
        let ops = unsafe { read_table(table, &sizes) }?;
        let needed = ops.initialize.and(ops.finalize).and(ops.alloc).and(ops.free).and(ops.last_error);
        given(needed.and(ops.recommended_page_size).and(ops.min_page_size).and(ops.name))?;
        require(ops.version < version(2) || ops.cache_line_size.is_some())?;
        let ipc = [ops.ipc_get.is_some(), ops.ipc_put.is_some(), ops.ipc_open.is_some(), ops.ipc_close.is_some()];
        require(ipc == [ops.ipc_size.is_some(); 4] && ops.merge.is_some() == ops.split.is_some())?;
        Ok(ops)
    }
}
