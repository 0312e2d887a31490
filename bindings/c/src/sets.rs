//! Opening and closing pools.

use crate::errors::{c_string, guard, has_heap, required, status, string};
use api::concrete::{JemallocPool, StreamPool};
use api::{Client, Config, DriverContext, Error, Pool, PoolSet, Result, Stream};
use std::any::Any;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::Arc;

/// An `umpool_pool`. It knows the pool's own type, so that calls can inline the fast paths.
pub struct Handle {
    pub jemalloc: Option<Arc<JemallocPool>>,
    pub stream: Option<Arc<StreamPool>>,
    pub pool: Arc<dyn Pool>,
    name: CString,
    memory: CString,
}

impl Handle {
    pub fn new(name: &str, pool: &Arc<dyn Pool>) -> Self {
        let any: Arc<dyn Any + Send + Sync> = pool.clone();
        let (jemalloc, stream) = (any.clone().downcast().ok(), any.downcast().ok());
        Self {
            jemalloc,
            stream,
            pool: pool.clone(),
            name: c_string(name.into()),
            memory: c_string(format!("{} {}", pool.provider().info().kind, pool.provider().info().memory)),
        }
    }

    /// # Safety
    /// As for `Pool::alloc_owned`.
    #[inline(always)]
    pub unsafe fn take_cached(&self, size: usize, align: usize, stream: Stream, client: Client) -> Option<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.stream {
                Some(pool) => pool.take_owned(size, align, stream, client),
                None => self.pool.take_owned(size, align, stream, client),
            }
        }
    }

    pub fn name(&self) -> String {
        self.name.to_string_lossy().into()
    }
}

/// Like `guard`, for a call on a pool, which an error then names.
#[inline]
fn guard_in<T>(handle: Option<&Handle>, work: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    #[cold]
    fn named(error: Error, handle: Option<&Handle>) -> Error {
        handle
            .filter(|_| has_heap())
            .into_iter()
            .fold(error, |error, handle| error.context(format_args!("pool `{}`", handle.name())))
    }
    guard(|| work().map_err(|error| named(error, handle)))
}

#[inline]
pub fn status_in(handle: Option<&Handle>, work: impl FnOnce() -> Result<()>) -> c_int {
    guard_in(handle, work).err().unwrap_or(0)
}

#[inline]
pub fn block_in(handle: Option<&Handle>, work: impl FnOnce() -> Result<NonNull<u8>>) -> *mut c_void {
    guard_in(handle, work).map_or(std::ptr::null_mut(), |block| block.as_ptr().cast())
}

pub fn start_logging() {
    let mut logger = env_logger::Builder::from_env(env_logger::Env::new().filter_or("UMPOOL_LOG", "warn"));
    let _ = logger.target(env_logger::Target::Pipe(Box::new(umpool_providers::sys::Stderr))).try_init();
}

/// An `umpool_set`.
pub struct Set {
    handles: Vec<Handle>,
    pub pools: PoolSet,
}

/// An argument that the call writes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn open(out: Out<'_, *mut Set>, pools: impl FnOnce() -> Result<PoolSet>) -> c_int {
    status(|| {
        let out = required(out)?.write(std::ptr::null_mut());
        start_logging();
        let pools = pools()?;
        *out = Box::into_raw(Box::new(Set {
            handles: pools.iter().map(|(name, pool)| Handle::new(name, pool)).collect(),
            pools,
        }));
        Ok(())
    })
}

/// # Safety
/// `text` is a C string or null.
unsafe fn from_text(text: *const c_char) -> Result<Config> {
    // SAFETY: the caller's promise.
    Config::parse(&unsafe { string(text) }?.to_string_lossy())
}

/// # Safety
/// `path` is a C string or null.
unsafe fn from_file(path: *const c_char) -> Result<Config> {
    // SAFETY: the caller's promise.
    unsafe { string(path) }
        .map_or_else(|_| Config::from_env(), |path| Config::from_path(OsStr::from_bytes(path.to_bytes())))
}

/// # Safety
/// `driver` is a C string or null, and the context is that driver's and outlives the pools.
unsafe fn open_in(config: Config, driver: *const c_char, context: *mut c_void) -> Result<PoolSet> {
    // SAFETY: the caller's promise.
    let context = unsafe { DriverContext::from_raw(string(driver)?.to_string_lossy().parse()?, context, None) }?;
    config.with_context(&context)?.open()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_open(text: *const c_char, out: Out<'_, *mut Set>) -> c_int {
    // SAFETY: the caller's promise.
    open(out, || unsafe { from_text(text) }?.open())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_open_file(path: *const c_char, out: Out<'_, *mut Set>) -> c_int {
    // SAFETY: the caller's promise.
    open(out, || unsafe { from_file(path) }?.open())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_open_in(
    text: *const c_char,
    driver: *const c_char,
    context: *mut c_void,
    out: Out<'_, *mut Set>,
) -> c_int {
    // SAFETY: the caller's promise.
    open(out, || unsafe { open_in(from_text(text)?, driver, context) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_open_file_in(
    path: *const c_char,
    driver: *const c_char,
    context: *mut c_void,
    out: Out<'_, *mut Set>,
) -> c_int {
    // SAFETY: the caller's promise.
    open(out, || unsafe { open_in(from_file(path)?, driver, context) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn umpool_get(set: Option<&Set>, name: *const c_char, out: Out<'_, *const Handle>) -> c_int {
    status(|| {
        let (out, set) = (required(out)?.write(std::ptr::null()), required(set)?);
        // SAFETY: the caller passes a C string.
        let pool = set.pools.get(&unsafe { string(name) }?.to_string_lossy())?;
        *out = handle_of(Some(set), pool);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_name(set: Option<&Set>, index: usize) -> *const c_char {
    set.and_then(|set| set.handles.get(index)).map_or(std::ptr::null(), |handle| handle.name.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_pool_name(handle: Option<&Handle>) -> *const c_char {
    handle.map_or(std::ptr::null(), |handle| handle.name.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_memory(handle: Option<&Handle>) -> *const c_char {
    handle.map_or(std::ptr::null(), |handle| handle.memory.as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn umpool_close(set: Option<Box<Set>>) {
    status(|| {
        drop(set);
        crate::lookup::wait_for_searches();
        Ok(())
    });
}

/// The handle that `set` has for `pool`, or null. No set means the devices' pools.
pub fn handle_of(set: Option<&Set>, pool: &Arc<dyn Pool>) -> *const Handle {
    let handles = set.map_or_else(crate::devices::handles, |set| set.handles.iter().collect());
    handles.into_iter().find(|handle| Arc::ptr_eq(&handle.pool, pool)).map_or(std::ptr::null(), std::ptr::from_ref)
}
