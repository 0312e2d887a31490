//! The process's heap, behind `GlobalPool` and `libumpool_malloc.so`. Not part of the stable interface.
//!
//! A pool with default settings comes first, and serves the reading of the config. The config's pool then takes over.
//! The slow paths use no thread-local variable: in a shared library, reading one can call `malloc`.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "the calls mean what those of `GlobalAlloc` do")]

use super::boot;
use crate::concrete::{Cache, JemallocPool, checked, thread};
use crate::{
    Config, Error, ErrorKind, Pool, PoolKind, PoolParams, ProviderKind, ProviderParams, Recipe, Recorder, Recording,
    Result,
};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use umpool_providers::sys;

/// Who stands before the heap.
///
/// # Safety
/// `cache` gives what `set_cache` last got on the calling thread, or else null.
pub unsafe trait Front {
    const IS_MALLOC: bool;

    fn cache() -> *const Cache;

    fn set_cache(cache: *const Cache);

    /// Whether the environment can be read yet.
    fn has_environment() -> bool {
        true
    }

    /// Runs once, before a config is read.
    fn before_config() {}

    /// Runs when an allocation has failed.
    fn ran_out() {}

    /// Runs a slow path.
    #[inline(always)]
    fn around<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
}

struct Heap {
    pool: Arc<dyn Pool>,
    /// The same pool, unless a trace or a checker must see each call.
    bare: Option<Arc<JemallocPool>>,
    aborts: bool,
    recording: Option<Arc<Recording>>,
    /// Whether the config has it for this job alone.
    is_dedicated: bool,
}

static FIRST: OnceLock<Option<Heap>> = OnceLock::new();
/// The thread that is opening that one.
static OPENER: AtomicUsize = AtomicUsize::new(0);
static CONFIGURED: OnceLock<Heap> = OnceLock::new();
static IS_CONFIG_READ: AtomicBool = AtomicBool::new(false);
static HAS_YIELDED: AtomicBool = AtomicBool::new(false);

fn open<F: Front>(Recipe { name, provider, pool: params, recorder }: Recipe, also: Option<Recorder>) -> Result<Heap> {
    let [tends, aborts] = params.heap_choices();
    let bare = params.decay_thread(tends.or(Some(!F::IS_MALLOC))).build_private(provider.build()?)?;
    let start = |recorder: Recorder| recorder.start(0).inspect_err(|error| sys::complain(format_args!("{error}"))).ok();
    let (recording, also) = (recorder.and_then(start), also.and_then(start));
    let pool =
        recording.iter().chain(&also).fold(checked(bare.clone()), |pool, recording| recording.record_privately(pool));
    let bare = std::ptr::addr_eq(Arc::as_ptr(&pool), Arc::as_ptr(&bare)).then_some(bare);
    Ok(Heap { pool, bare, aborts: aborts.unwrap_or(F::IS_MALLOC), recording, is_dedicated: name == "malloc" })
}

fn default_recipe() -> Recipe {
    let (provider, pool) = (ProviderParams::new(ProviderKind::Os), PoolParams::new(PoolKind::Jemalloc));
    Recipe { name: String::new(), provider, pool, recorder: None }
}

#[cold]
fn read_config<F: Front>() {
    let path = sys::variable(c"UMPOOL_CONFIG", |path| OsStr::from_bytes(path.to_bytes()).to_owned());
    let explains = F::IS_MALLOC && sys::variable(c"UMPOOL_EXPLAIN", |_| ()).is_some();
    if path.is_none() && !explains {
        return;
    }
    F::before_config();
    let explaining = explains.then(|| Recorder::for_explaining("heap")).flatten();
    let recipe = path.map_or(Ok(None), |path| Config::from_path(path)?.heap_recipe());
    let open = |recipe: Recipe| open::<F>(recipe, explaining.clone());
    match recipe.and_then(|recipe| recipe.or_else(|| explains.then(default_recipe)).map(open).transpose()) {
        Ok(heap) => heap.into_iter().for_each(|heap| _ = CONFIGURED.set(heap)),
        Err(error) => sys::complain(format_args!("the heap keeps its default settings: {error}")),
    }
}

/// The heap that serves new blocks; `None` while the first is being opened by this thread, or if it could not be.
#[inline]
fn current<F: Front>() -> Option<&'static Heap> {
    #[cold]
    fn open_first<F: Front>() -> Option<&'static Heap> {
        let open = || {
            OPENER.store(thread(), Release);
            open::<F>(default_recipe(), None).ok()
        };
        (OPENER.load(Acquire) != thread()).then(|| FIRST.get_or_init(open).as_ref())?
    }
    let first = FIRST.get().map_or_else(open_first::<F>, Option::as_ref)?;
    if !IS_CONFIG_READ.load(Relaxed) && F::has_environment() && !IS_CONFIG_READ.swap(true, Relaxed) {
        read_config::<F>();
    }
    Some(CONFIGURED.get().filter(|_| !HAS_YIELDED.load(Relaxed)).unwrap_or(first))
}

/// The same, once the thread's fast paths lead to it.
#[inline]
fn enter<F: Front>() -> Option<&'static Heap> {
    let heap = current::<F>()?;
    let bare = heap.bare.as_ref().filter(|_| IS_CONFIG_READ.load(Relaxed));
    let cache = bare.and_then(|pool| pool.lend_cache(|| F::set_cache(std::ptr::null())));
    F::set_cache(cache.map_or(std::ptr::null(), |cache| cache.as_ptr()));
    Some(heap)
}

/// The program reads the config itself, so its pools, limits and traces are not meant for the heap.
pub fn yield_config() {
    if let Some(heap) = CONFIGURED.get().filter(|heap| !heap.is_dedicated && !HAS_YIELDED.swap(true, Relaxed)) {
        let _ = heap.pool.set_limit(None);
        heap.recording.iter().for_each(|recording| recording.stop());
    }
}

pub fn pool<F: Front>() -> Option<&'static dyn Pool> {
    current::<F>().map(|heap| &*heap.pool)
}

fn heaps() -> impl Iterator<Item = &'static Heap> {
    CONFIGURED.get().into_iter().chain(FIRST.get().and_then(Option::as_ref))
}

#[cold]
fn report(call: &str, ptr: *mut u8, error: &Error) {
    sys::complain(format_args!("{call}({ptr:p}): {error}"));
    if error.kind() == ErrorKind::InvalidPointer && heaps().next().is_none_or(|heap| heap.aborts) {
        std::process::abort();
    }
}

#[inline(always)]
fn cache<'a, F: Front>() -> Option<&'a Cache> {
    // SAFETY: it is null or the thread's cache in a pool that is never dropped, and is forgotten when the thread loses it.
    unsafe { F::cache().as_ref() }
}

/// `align` is a power of two.
#[inline(always)]
fn take<F: Front>(size: usize, align: usize) -> Option<*mut u8> {
    // SAFETY: the cache is this thread's. Every class is aligned to 16.
    let address = unsafe { cache::<F>()?.take(size.wrapping_sub(1) | (align - 1) & !15) }?;
    Some(std::ptr::with_exposed_provenance_mut(address.get()))
}

#[cold]
#[inline(never)]
extern "C" fn alloc_slowly<F: Front>(size: usize, align: usize, is_zeroed: bool) -> *mut u8 {
    let block = F::around(|| match enter::<F>() {
        Some(heap) if is_zeroed => heap.pool.alloc_zeroed(1, size, align).map_or(null_mut(), NonNull::as_ptr),
        Some(heap) => heap.pool.alloc(size, align).map_or(null_mut(), NonNull::as_ptr),
        None if FIRST.get().is_none() => boot::alloc(size, align),
        None => null_mut(),
    });
    block.is_null().then(F::ran_out);
    block
}

#[inline(always)]
pub fn alloc<F: Front>(size: usize, align: usize) -> *mut u8 {
    take::<F>(size, align).unwrap_or_else(|| alloc_slowly::<F>(size, align, false))
}

#[inline(always)]
pub fn alloc_zeroed<F: Front>(size: usize, align: usize) -> *mut u8 {
    // SAFETY: the block is new, and has that size.
    let zero = |block: &*mut u8| unsafe { block.write_bytes(0, size) };
    take::<F>(size, align).inspect(zero).unwrap_or_else(|| alloc_slowly::<F>(size, align, true))
}

/// Null is ignored.
#[inline(always)]
pub unsafe fn free<F: Front>(ptr: *mut u8) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn slowly<F: Front>(ptr: *mut u8) {
        let Some(block) = NonNull::new(ptr) else { return };
        F::around(|| {
            // SAFETY: the caller's promise. A heap that does not have the block refuses it.
            let free = |heap: &Heap| unsafe { heap.pool.free(block) };
            if let Some(Err(error)) = enter::<F>().map(free)
                && boot::reach(ptr).is_none()
                && !heaps().any(|heap| free(heap).is_ok())
            {
                report("free", ptr, &error);
            }
        });
    }
    // SAFETY: the cache is this thread's, and the caller gives the block up.
    unsafe {
        if !cache::<F>().is_some_and(|cache| cache.put(ptr.addr())) {
            slowly::<F>(ptr);
        }
    }
}

/// 0 for what is not a live block.
#[inline(always)]
pub fn usable_size<F: Front>(ptr: *mut u8) -> usize {
    #[inline(never)]
    extern "C" fn slowly(ptr: *mut u8) -> usize {
        heaps().find_map(|heap| heap.pool.usable_size(NonNull::new(ptr)?).ok()).unwrap_or(0)
    }
    cache::<F>().and_then(|cache| cache.usable(ptr.addr())).unwrap_or_else(|| slowly(ptr))
}

#[inline(always)]
unsafe fn move_to<F: Front>(to: *mut u8, from: *mut u8, len: usize) -> *mut u8 {
    if !to.is_null() {
        // SAFETY: the caller owns both blocks, and each has that many bytes.
        unsafe {
            to.copy_from(from, len);
            free::<F>(from);
        }
    }
    to
}

/// The block is not null, and is aligned as asked.
#[inline]
pub unsafe fn realloc<F: Front>(ptr: *mut u8, size: usize, align: usize) -> *mut u8 {
    /// Classes up to here are close enough together for a block that grows in small steps.
    const SMALL: usize = 4096;
    #[inline(never)]
    unsafe extern "C" fn slowly<F: Front>(ptr: *mut u8, size: usize, align: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        let resized = F::around(|| unsafe { Some(enter::<F>()?.pool.realloc(NonNull::new(ptr)?, size, align)) });
        let error = match resized {
            Some(Ok(block)) => return block.as_ptr(),
            failed => failed.and_then(Result::err),
        };
        // It may be from before the config was read.
        let old = Some(usable_size::<F>(ptr)).filter(|&usable| usable > 0).or_else(|| boot::reach(ptr));
        match (old, error.filter(|error| error.kind() != ErrorKind::OutOfMemory || old.is_none())) {
            (Some(old), error) if error.is_some() || FIRST.get().is_none() => {
                // SAFETY: the caller's promise.
                return unsafe { move_to::<F>(alloc::<F>(size, align), ptr, old.min(size)) };
            }
            (_, Some(error)) => report("realloc", ptr, &error),
            _ => {}
        }
        F::ran_out();
        null_mut()
    }
    // SAFETY: the caller's promise, and the new block has `size` bytes.
    unsafe {
        match cache::<F>().and_then(|cache| cache.usable(ptr.addr())).filter(|&usable| usable <= SMALL && size <= SMALL)
        {
            Some(usable) if (usable / 2..=usable).contains(&size) => ptr,
            Some(usable) => move_to::<F>(alloc::<F>(size, align), ptr, usable.min(size)),
            None => slowly::<F>(ptr, size, align),
        }
    }
}
