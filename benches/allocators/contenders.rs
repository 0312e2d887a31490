//! The allocators that are compared.

use crate::workloads::{Heap, Plan};
use libloading::Library;
use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_char, c_int};
use std::ptr::NonNull;
use std::time::Duration;
use umpool::{Config, GlobalPool, Pool};

pub type Contender = (&'static str, Box<dyn Fn(Plan) -> Duration>);
type Handle = usize;

/// The disjoint pools' settings. "Tuned" pools every size of the workloads, and keeps every slab of one block.
const TUNED: (usize, usize, usize) = (2 << 20, 16 << 20, 1 << 20);

/// An allocator made of two closures, so that the workloads inline a direct call.
#[derive(Clone, Copy)]
pub struct Calls<A, F>(A, F);

impl<A: Fn(usize) -> *mut u8 + Clone + Send, F: Fn(*mut u8) + Clone + Send> Heap for Calls<A, F> {
    #[inline(always)]
    fn alloc(&mut self, size: usize) -> *mut u8 {
        let block = self.0(size);
        assert!(!block.is_null());
        block
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: *mut u8, _size: usize) {
        self.1(block);
    }
}

fn config(pool: &str) -> String {
    format!("providers.ram.kind = 'os'\npools.main = {{ {pool} }}")
}

/// Through `dyn Pool`.
pub fn ours(settings: &str) -> impl Heap + use<> {
    let pool = Config::parse(&config(settings)).unwrap().open_pool("main").unwrap();
    let pool: &'static dyn Pool = &**Box::leak(Box::new(pool));
    Calls(
        move |size| pool.alloc(size, 0).unwrap().as_ptr(),
        move |block| unsafe { pool.free(NonNull::new_unchecked(block)) }.unwrap(),
    )
}

/// As the global allocator: by direct calls, like mimalloc and jemalloc below.
fn ours_as_global() -> impl Heap {
    let layout = |size| unsafe { Layout::from_size_align_unchecked(size, 8) };
    Calls(
        move |size| unsafe { GlobalPool::new().alloc(layout(size)) },
        move |block| unsafe { GlobalPool::new().dealloc(block, layout(1)) },
    )
}

pub fn jemalloc() -> impl Heap {
    Calls(
        |size| unsafe { tikv_jemalloc_sys::malloc(size) }.cast(),
        |block: *mut u8| unsafe { tikv_jemalloc_sys::free(block.cast()) },
    )
}

pub fn mimalloc() -> impl Heap {
    Calls(
        |size| unsafe { libmimalloc_sys::mi_malloc(size) }.cast(),
        |block: *mut u8| unsafe { libmimalloc_sys::mi_free(block.cast()) },
    )
}

fn library(variable: &str) -> Option<&'static Library> {
    Some(Box::leak(Box::new(unsafe { Library::new(std::env::var_os(variable)?) }.unwrap())))
}

fn symbol<T: Copy>(library: &Library, name: &str) -> T {
    *unsafe { library.get(name) }.unwrap()
}

fn shared_malloc(library: &Library, prefix: &str) -> impl Heap + use<> {
    let alloc: extern "C" fn(usize) -> *mut u8 = symbol(library, &format!("{prefix}malloc"));
    let free: extern "C" fn(*mut u8) = symbol(library, &format!("{prefix}free"));
    Calls(move |size| alloc(size), move |block| free(block))
}

fn shared_umpool(library: &Library) -> impl Heap + use<> {
    let open: extern "C" fn(*const u8, &mut Handle) -> c_int = symbol(library, "umpool_open");
    let get: extern "C" fn(Handle, *const c_char, &mut Handle) -> c_int = symbol(library, "umpool_get");
    let alloc: extern "C" fn(Handle, usize, usize) -> *mut u8 = symbol(library, "umpool_alloc");
    let free: extern "C" fn(Handle, *mut u8) -> c_int = symbol(library, "umpool_free");
    let (mut set, mut pool) = (0, 0);
    assert_eq!((open((config("") + "\0").as_ptr(), &mut set), get(set, c"main".as_ptr(), &mut pool)), (0, 0));
    Calls(move |size| alloc(pool, size, 0), move |block| assert_eq!(free(pool, block), 0))
}

/// A pool of UMF on its OS provider. `name` is the part that its functions share, such as `DisjointPool`.
fn umf(library: &Library, name: &str, settings: &[(&str, usize)]) -> impl Heap + use<> {
    let ops = |name: &str| symbol::<extern "C" fn() -> Handle>(library, &format!("umf{name}Ops"))();
    let params = |name: &str| {
        let mut params = 0;
        assert_eq!(
            symbol::<extern "C" fn(&mut Handle) -> c_int>(library, &format!("umf{name}ParamsCreate"))(&mut params),
            0
        );
        params
    };
    let (mut provider, mut pool, pool_params) = (0, 0, params(name));
    for (key, value) in settings {
        assert_eq!(
            symbol::<extern "C" fn(Handle, usize) -> c_int>(library, &format!("umf{name}ParamsSet{key}"))(
                pool_params,
                *value
            ),
            0
        );
    }
    let create_provider: extern "C" fn(Handle, Handle, &mut Handle) -> c_int =
        symbol(library, "umfMemoryProviderCreate");
    let create_pool: extern "C" fn(Handle, Handle, Handle, u32, &mut Handle) -> c_int =
        symbol(library, "umfPoolCreate");
    assert_eq!(create_provider(ops("OsMemoryProvider"), params("OsMemoryProvider"), &mut provider), 0);
    assert_eq!(create_pool(ops(name), provider, pool_params, 0, &mut pool), 0);
    let alloc: extern "C" fn(Handle, usize) -> *mut u8 = symbol(library, "umfPoolMalloc");
    let free: extern "C" fn(Handle, *mut u8) -> c_int = symbol(library, "umfPoolFree");
    Calls(move |size| alloc(pool, size), move |block| assert_eq!(free(pool, block), 0))
}

fn entry(name: &'static str, heap: impl Heap + 'static) -> Contender {
    (name, Box::new(move |plan| plan.run(&heap)))
}

/// The built-in ones, and those whose shared libraries are named by variables.
pub fn all() -> Vec<Contender> {
    let (slab, poolable, capacity) = TUNED;
    let tuned =
        format!("kind = 'disjoint', slab_min_size = {slab}, max_poolable_size = {poolable}, capacity = {capacity}");
    let system =
        Calls(|size| unsafe { libc::malloc(size) }.cast(), |block: *mut u8| unsafe { libc::free(block.cast()) });
    let mut all = vec![
        entry("umpool", ours_as_global()),
        entry("mimalloc", mimalloc()),
        entry("jemalloc", jemalloc()),
        entry("system", system),
        entry("umpool-dyn", ours("")),
    ];
    all.extend([entry("disjoint", ours("kind = 'disjoint'")), entry("disjoint-tuned", ours(&tuned))]);
    all.extend(library("UMPOOL_LIBRARY").map(|library| entry("umpool.so", shared_umpool(library))));
    all.extend(library("MIMALLOC_LIBRARY").map(|library| entry("mimalloc.so", shared_malloc(library, "mi_"))));
    all.extend(library("JEMALLOC_LIBRARY").map(|library| entry("jemalloc.so", shared_malloc(library, ""))));
    if let Some(library) = library("UMF_LIBRARY") {
        let tuned = [("SlabMinSize", slab), ("MaxPoolableSize", poolable), ("Capacity", capacity)];
        all.push(entry("umf-disjoint", umf(library, "DisjointPool", &[])));
        all.push(entry("umf-disjoint-tuned", umf(library, "DisjointPool", &tuned)));
        all.push(entry(
            "umf-scalable",
            umf(library, "ScalablePool", &[("Granularity", 32 << 20), ("KeepAllMemory", 1)]),
        ));
    }
    all
}
