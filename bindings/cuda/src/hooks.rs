//! The calls that stand in for the driver's, and how a program comes to get them.
#![allow(non_snake_case, reason = "the driver's names")]

use crate::accounts::{self, Access, Properties};
use crate::driver::{self, Code, Entry, Handle, Real, SUCCESS, call};
use crate::free::{Call, free};
use crate::pressure::{self, retry};
use crate::{alloc, blocks, homes, lifetimes};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use umpool::Stream;

/// An integer or a pointer that is only passed on.
type Word = usize;
type Address = Option<NonNull<u8>>;

pub struct Hook {
    pub theirs: &'static Entry,
    pub ours: *mut c_void,
}

// SAFETY: the pointer is a function's.
unsafe impl Sync for Hook {}

/// Each line gives the names that share a signature, and then what to do, with `$real` as the driver's call.
macro_rules! hooks {
    ($real:ident; $($($name:ident)|+: $arguments:tt => $body:expr;)+) => {
        $($(hooks!(@one $real $name $arguments $body);)+)+
        static HOOKS: &[Hook] = &[$($(Hook { theirs: &$name::THEIRS, ours: $name as *mut c_void },)+)+];
    };
    (@one $real:ident $name:ident ($($argument:ident: $type:ty),*) $body:expr) => {
        mod $name {
            pub static THEIRS: super::Entry = super::Entry::new(concat!(stringify!($name), "\0"));
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            // SAFETY: the signature is the driver's, and the program keeps the driver's rules for this call. What the
            // driver has written may be read once it has succeeded.
            unsafe {
                let $real = || call!($name::THEIRS, $($argument => $type),*);
                if homes::is_forked() { $real() } else { $body }
            }
        }
    };
}

/// The `_ptsz` calls take NULL for the per-thread stream.
fn per_thread(stream: Stream) -> Stream {
    if stream == Stream::DEFAULT { Stream::PER_THREAD } else { stream }
}

fn then(code: Code, after_success: impl FnOnce()) -> Code {
    (code == SUCCESS).then(after_success);
    code
}

fn export(real: impl Real, address: usize) -> Code {
    then(real(), || blocks::note_export(driver::base_of(address).unwrap_or(address)))
}

hooks! {
    real;
    cuGetProcAddress: (name: *const c_char, out: *mut *mut c_void, version: i32, flags: u64)
        => then(real(), || *out = in_place_of(*out, CStr::from_ptr(name)));
    cuGetProcAddress_v2: (name: *const c_char, out: *mut *mut c_void, version: i32, flags: u64, status: Word)
        => then(real(), || *out = in_place_of(*out, CStr::from_ptr(name)));

    cuMemAlloc_v2: (out: *mut usize, size: usize) => alloc::plain(real, out, size);
    cuMemAllocHost_v2: (out: *mut usize, size: usize) => alloc::pinned(real, out, size, 0);
    cuMemHostAlloc: (out: *mut usize, size: usize, flags: u32) => alloc::pinned(real, out, size, flags);
    cuMemAllocAsync: (out: *mut usize, size: usize, stream: Stream) => alloc::ordered(real, out, size, None, stream);
    cuMemAllocAsync_ptsz: (out: *mut usize, size: usize, stream: Stream)
        => alloc::ordered(real, out, size, None, per_thread(stream));
    cuMemAllocFromPoolAsync: (out: *mut usize, size: usize, pool: Handle, stream: Stream)
        => alloc::ordered(real, out, size, Some(pool), stream);
    cuMemAllocFromPoolAsync_ptsz: (out: *mut usize, size: usize, pool: Handle, stream: Stream)
        => alloc::ordered(real, out, size, Some(pool), per_thread(stream));

    cuMemFree_v2: (address: Address) => free(real, address, Call::Device);
    cuMemFreeHost: (address: Address) => free(real, address, Call::Host);
    cuMemFreeAsync: (address: Address, stream: Stream) => free(real, address, Call::On(stream));
    cuMemFreeAsync_ptsz: (address: Address, stream: Stream) => free(real, address, Call::On(per_thread(stream)));

    cuIpcGetMemHandle: (out: Word, address: usize) => export(real, address);
    cuMemGetHandleForAddressRange: (out: Word, address: usize, size: usize, kind: u32, flags: u64) => export(real, address);
    cuPointerSetAttribute: (value: Word, attribute: u32, address: usize) => export(real, address);

    cuMemGetInfo_v2: (out: *mut usize, total: Word) => then(real(), || _ = out.as_mut().map(|free| *free = pressure::free_bytes(*free)));
    cuMemPoolCreate: (out: *mut Handle, properties: *const Properties) => then(retry(real), || accounts::created(*out, &*properties));
    cuDeviceSetMemPool: (device: i32, pool: Handle) => { accounts::expect_a_choice(); real() };
    cuMemSetMemPool: (location: Word, kind: u32, pool: Handle) => { accounts::expect_a_choice(); real() };
    cuMemPoolDestroy: (pool: Handle) => accounts::destroy(real, pool);
    cuMemPoolTrimTo: (pool: Handle, keep: usize) => accounts::trim(real, pool, keep);
    cuMemPoolGetAttribute: (pool: Handle, attribute: u32, value: *mut c_void) => accounts::get(real, pool, attribute, value);
    cuMemPoolSetAttribute: (pool: Handle, attribute: u32, value: *const c_void) => accounts::set(real, pool, attribute, value);
    cuMemPoolSetAccess: (pool: Handle, list: *const Access, count: usize) => accounts::set_access(real, pool, list, count);

    cuStreamCreate: (out: *mut Stream, flags: u32) => then(retry(real), || lifetimes::stream_made(*out));
    cuStreamCreateWithPriority: (out: *mut Stream, flags: u32, priority: i32) => then(retry(real), || lifetimes::stream_made(*out));
    cuStreamDestroy | cuStreamDestroy_v2: (stream: Stream) => lifetimes::destroy_stream(real, stream);
    cuStreamBeginCapture: (stream: Stream) => lifetimes::begin_capture(real, stream);
    cuStreamBeginCapture_ptsz: (stream: Stream) => lifetimes::begin_capture(real, per_thread(stream));
    cuStreamBeginCapture_v2: (stream: Stream, mode: u32) => lifetimes::begin_capture(real, stream);
    cuStreamBeginCapture_v2_ptsz: (stream: Stream, mode: u32) => lifetimes::begin_capture(real, per_thread(stream));
    cuStreamBeginCaptureToGraph: (stream: Stream, a: Word, b: Word, c: Word, d: Word, mode: u32)
        => lifetimes::begin_capture(real, stream);
    cuStreamBeginCaptureToGraph_ptsz: (stream: Stream, a: Word, b: Word, c: Word, d: Word, mode: u32)
        => lifetimes::begin_capture(real, per_thread(stream));
    cuStreamEndCapture: (stream: Stream, out: Word) => lifetimes::end_capture(real, stream);
    cuStreamEndCapture_ptsz: (stream: Stream, out: Word) => lifetimes::end_capture(real, per_thread(stream));

    cuCtxCreate | cuCtxCreate_v2: (out: *mut Handle, flags: u32, device: i32) => then(retry(real), || homes::note_made(*out, device));
    cuCtxCreate_v3: (out: *mut Handle, a: Word, count: i32, flags: u32, device: i32) => then(retry(real), || homes::note_made(*out, device));
    cuCtxCreate_v4: (out: *mut Handle, a: Word, flags: u32, device: i32) => then(retry(real), || homes::note_made(*out, device));
    cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach: (context: Handle) => lifetimes::destroy_context(real, context);
    cuDevicePrimaryCtxRetain: (out: Word, device: i32) => then(retry(real), || lifetimes::primary_retained(device));
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2: (device: i32) => lifetimes::release_primary(real, device);
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2: (device: i32) => lifetimes::reset_primary(real, device);

    // These only need room. A kernel's module may be loaded as late as its launch.
    cuFuncLoad: (a: Word) => retry(real);
    cuArrayCreate_v2 | cuArray3DCreate_v2 | cuCtxSetLimit | cuModuleLoad | cuModuleLoadData | cuModuleLoadFatBinary
        | cuLibraryGetModule | cuKernelGetFunction | cuGraphUpload | cuGraphUpload_ptsz | cuGraphLaunch
        | cuGraphLaunch_ptsz: (a: Word, b: Word) => retry(real);
    cuMemAllocManaged | cuMemHostRegister_v2 | cuMipmappedArrayCreate | cuModuleGetFunction | cuGraphInstantiateWithFlags
        | cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz: (a: Word, b: Word, c: Word) => retry(real);
    cuMemCreate | cuModuleGetGlobal_v2 | cuLibraryGetGlobal | cuLaunchKernelEx
        | cuLaunchKernelEx_ptsz: (a: Word, b: Word, c: Word, d: Word) => retry(real);
    cuMemAllocPitch_v2 | cuModuleLoadDataEx | cuGraphInstantiate
        | cuGraphInstantiate_v2: (a: Word, b: Word, c: Word, d: Word, e: Word) => retry(real);
    cuLibraryLoadData | cuLibraryLoadFromFile: (a: Word, b: Word, c: Word, d: Word, e: Word, f: Word, g: Word, h: Word) => retry(real);
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (
        a: Word, b: u32, c: u32, d: u32, e: u32, f: u32, g: u32, h: u32, i: Word, j: Word) => retry(real);
    cuLaunchKernel | cuLaunchKernel_ptsz: (
        a: Word, b: u32, c: u32, d: u32, e: u32, f: u32, g: u32, h: u32, i: Word, j: Word, k: Word) => retry(real);
}

pub fn named(name: &CStr) -> Option<&'static Hook> {
    name.to_bytes().starts_with(b"cu").then(|| HOOKS.iter().find(|hook| hook.theirs.name == name))?
}

/// Our call for one of the driver's, or else that one. `stem` is its name without the version.
fn in_place_of(found: *mut c_void, stem: &CStr) -> *mut c_void {
    let mut versions =
        HOOKS.iter().filter(|hook| !found.is_null() && hook.theirs.name.to_bytes().starts_with(stem.to_bytes()));
    versions.find(|hook| hook.theirs.address() == found).map_or(found, |hook| hook.ours)
}

/// For umpool's own providers: the driver's call for one of ours, or else the same one. A provider in another library
/// keeps the hook that gets it our cached memory when it runs out.
#[unsafe(no_mangle)]
extern "C" fn umpool_private_unpooled(call: *mut c_void) -> *mut c_void {
    let is_kept = |hook: &Hook| hook.theirs.name == c"cuMemCreate" && !driver::is_opening();
    HOOKS.iter().find(|hook| hook.ours == call && !is_kept(hook)).map_or(call, |hook| hook.theirs.address())
}
