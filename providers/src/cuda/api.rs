//! The CUDA driver's entry points, loaded at run time.
//!
//! Each is named by a versioned symbol whose signature is the same in every 12.x and 13.x driver, and results are
//! plain integers. So this table does not depend on the toolkit version that a program selects for cudarc, and a code
//! from a newer driver is an ordinary error.

use crate::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

pub(super) type Handle = *mut c_void;

pub(super) const OUT_OF_MEMORY: i32 = 2;
pub(super) const INVALID_HANDLE: i32 = 400;
pub(super) const NOT_READY: i32 = 600;
pub(super) const CAPTURE_IMPLICIT: i32 = 906;
/// `INVALID_CONTEXT` and `CONTEXT_IS_DESTROYED`.
pub(super) const CONTEXT_IS_DESTROYED: [i32; 2] = [201, 709];
pub(super) const STREAM_NON_BLOCKING: u32 = 1;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct MemLocation {
    kind: u32,
    id: i32,
}

impl MemLocation {
    pub(super) fn device(id: i32) -> Self {
        Self { kind: 1, id }
    }

    pub(super) fn host(numa_node: i32) -> Self {
        Self { kind: 3, id: numa_node }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct AllocationProp {
    pub kind: u32,
    pub handle_types: u32,
    pub location: MemLocation,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma: u8,
    pub reserved: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct AccessDesc {
    pub location: MemLocation,
    pub flags: u32,
}

/// `CUipcMemHandle`.
#[repr(C)]
pub(super) struct IpcMemHandle(pub [u8; 64]);

/// One of the driver's calls. Where `libumpool_cuda.so` stands in for it, that library says where the driver's own is.
///
/// # Safety
/// `T` is the type of a pointer to that function.
unsafe fn symbol<T: Copy>(library: &libloading::Library, name: &str) -> Option<T> {
    let process = libloading::os::unix::Library::this();
    // SAFETY: the caller's promise, and that library's call takes and gives any function's address.
    unsafe {
        let found = *library.get::<Handle>(name).ok()?;
        let unpooled = process.get::<extern "C" fn(Handle) -> Handle>("umpool_private_unpooled");
        Some(std::mem::transmute_copy(&unpooled.map_or(found, |unpooled| unpooled(found))))
    }
}

macro_rules! entry_points {
    ($($name:ident $($version:literal)? ($($argument:ty),*);)+) => {
        #[allow(non_snake_case, reason = "the driver's names")]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> i32,)+
            /// From CUDA 12.4, which brought green contexts.
            pub cuStreamGetGreenCtx: Option<unsafe extern "C" fn(Handle, *mut Handle) -> i32>,
            /// From CUDA 12.5.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(Handle, Handle) -> i32>,
            _library: libloading::Library,
        }

        impl Api {
            fn resolve(library: libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: each signature is the driver's own for that symbol, and the library stays loaded.
                unsafe {
                    Ok(Self {
                        $($name: symbol(&library, concat!(stringify!($name) $(, $version)?)).ok_or(stringify!($name))?,)+
                        cuStreamGetGreenCtx: symbol(&library, "cuStreamGetGreenCtx"),
                        cuCtxRecordEvent: symbol(&library, "cuCtxRecordEvent"),
                        _library: library,
                    })
                }
            }
        }
    };
}

entry_points! {
    cuInit(u32);
    cuGetErrorName(i32, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGetName(*mut c_char, i32, i32);
    cuDeviceTotalMem "_v2" (*mut usize, i32);
    cuDeviceGetUuid "_v2" (*mut [u8; 16], i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDevicePrimaryCtxRetain(*mut Handle, i32);
    cuDevicePrimaryCtxRelease "_v2" (i32);
    cuDevicePrimaryCtxGetState(i32, *mut u32, *mut i32);
    cuCtxGetId(Handle, *mut u64);
    cuCtxGetCurrent(*mut Handle);
    cuCtxPushCurrent "_v2" (Handle);
    cuCtxPopCurrent "_v2" (*mut Handle);
    cuCtxGetDevice(*mut i32);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuMemGetInfo "_v2" (*mut usize, *mut usize);
    cuMemAlloc "_v2" (*mut Handle, usize);
    cuMemAllocManaged(*mut Handle, usize, u32);
    cuMemFree "_v2" (Handle);
    cuMemHostAlloc(*mut Handle, usize, u32);
    cuMemFreeHost(Handle);
    cuMemHostRegister "_v2" (Handle, usize, u32);
    cuMemHostUnregister(Handle);
    cuMemsetD8Async(Handle, u8, usize, Handle);
    cuMemcpyAsync(Handle, Handle, usize, Handle);
    cuMemPrefetchAsync(Handle, usize, i32, Handle);
    cuMemAdvise(Handle, usize, u32, i32);
    cuMemGetAllocationGranularity(*mut usize, *const AllocationProp, u32);
    cuMemAddressReserve(*mut Handle, usize, usize, Handle, u64);
    cuMemAddressFree(Handle, usize);
    cuMemCreate(*mut u64, usize, *const AllocationProp, u64);
    cuMemRelease(u64);
    cuMemMap(Handle, usize, usize, u64, u64);
    cuMemUnmap(Handle, usize);
    cuMemSetAccess(Handle, usize, *const AccessDesc, usize);
    cuMemGetAddressRange "_v2" (*mut Handle, *mut usize, Handle);
    cuMemExportToShareableHandle(*mut i32, u64, u32, u64);
    cuMemImportFromShareableHandle(*mut u64, Handle, u32);
    cuIpcGetMemHandle(*mut IpcMemHandle, Handle);
    cuIpcOpenMemHandle "_v2" (*mut Handle, IpcMemHandle, u32);
    cuIpcCloseMemHandle(Handle);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy "_v2" (Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamQuery(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuStreamIsCapturing(Handle, *mut u32);
    cuStreamGetCaptureInfo "_v2" (Handle, *mut u32, *mut u64, *mut Handle, *mut Handle, *mut usize);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy "_v2" (Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuUserObjectCreate(*mut Handle, Handle, unsafe extern "C" fn(Handle), u32, u32);
    cuUserObjectRelease(Handle, u32);
    cuGraphRetainUserObject(Handle, Handle, u32, u32);
}

/// Makes one driver call and turns its code into a `Result`. The caller supplies the `unsafe`.
macro_rules! cu {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.call(stringify!($name), || ($api.$name)($($argument),*))
    };
}
pub(super) use cu;

impl Api {
    /// The driver, loaded and initialised.
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let api = API.get_or_init(Self::load).as_ref().map_err(Error::clone)?;
        // SAFETY: no pointer is passed, and repeating the call is allowed.
        match crate::faults::pass("cuInit", || unsafe { (api.cuInit)(0) }) {
            0 => Ok(api),
            code => Err(api
                .error(ErrorKind::Unavailable, "cuInit", code)
                .context("no CUDA device is usable; check nvidia-smi and CUDA_VISIBLE_DEVICES")),
        }
    }

    fn load() -> Result<Self> {
        let unavailable = |text: String| Error::new(ErrorKind::Unavailable, text);
        // SAFETY: the driver's initialisers are safe to run.
        let library = unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|_| {
            unavailable(
                "no CUDA driver (libcuda.so.1) was found; install NVIDIA's driver, or use kind = \"sim\"".into(),
            )
        })?;
        Self::resolve(library)
            .map_err(|name| unavailable(format!("the CUDA driver lacks {name}; install one for CUDA 12.0 or later")))
    }

    #[inline]
    pub(super) fn call(&self, name: &'static str, call: impl FnOnce() -> i32) -> Result<()> {
        match crate::faults::pass(name, call) {
            0 => Ok(()),
            OUT_OF_MEMORY => Err(self.error(ErrorKind::OutOfMemory, name, OUT_OF_MEMORY)),
            code => Err(self.error(ErrorKind::Native, name, code)),
        }
    }

    #[cold]
    fn error(&self, kind: ErrorKind, call: &'static str, code: i32) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: the driver writes null or a pointer to a static C string, and is never unloaded.
        let name = unsafe {
            (self.cuGetErrorName)(code, &mut name);
            if name.is_null() { None } else { CStr::from_ptr(name).to_str().ok() }
        };
        Error::native(kind, call, code, name.unwrap_or("CUDA_ERROR_UNKNOWN"))
    }

    /// A `CU_DEVICE_ATTRIBUTE_*`.
    pub(super) fn attribute(&self, device: i32, attribute: u32) -> Result<i32> {
        let mut value = 0;
        // SAFETY: `value` is writable.
        unsafe { cu!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value)
    }

    pub(super) fn has(&self, device: i32, attribute: u32) -> Result<bool> {
        self.attribute(device, attribute).map(|value| value != 0)
    }

    pub(super) fn device_count(&self) -> Result<i32> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        unsafe { cu!(self, cuDeviceGetCount(&mut count)) }?;
        Ok(count)
    }

    pub(super) fn total_memory(&self, device: i32) -> Result<usize> {
        let mut total = 0;
        // SAFETY: `total` is writable.
        unsafe { cu!(self, cuDeviceTotalMem(&mut total, device)) }?;
        Ok(total)
    }
}

/// Runs a call that writes a handle, and refuses a null one.
pub(super) fn created(
    call: &'static str,
    make: impl FnOnce(*mut Handle) -> Result<()>,
) -> Result<std::ptr::NonNull<u8>> {
    let mut handle = std::ptr::null_mut();
    make(&mut handle)?;
    std::ptr::NonNull::new(handle.cast()).ok_or_else(|| Error::null(call))
}
