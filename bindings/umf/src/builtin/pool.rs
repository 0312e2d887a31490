//! The tables of the disjoint, proxy, scalable and jemalloc pools.

use super::adapter::{Adapter, code_of};
use super::pool_params::{Kind, Params};
use super::provider::{Exported, export};
use super::{behind, disjoint_stats};
use crate::abi::{Arguments, Code, Out, Outcome, PoolOps, address, answer, given, pointer, status, version};
use crate::ctl::{EXEC, Query};
use crate::defaults;
use crate::provider::Provider;
use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::Arc;
use umpool::Block;
use umpool::concrete::{DisjointPool, JemallocPool};

pub struct Pool {
    pub pool: Arc<dyn umpool::Pool>,
    pub(super) params: Params,
    provider: Provider,
}

/// A pool's fast paths, which the handle's calls try before they go through the table.
#[derive(Default)]
pub struct Shortcut {
    jemalloc: Option<&'static JemallocPool>,
    disjoint: Option<&'static DisjointPool>,
}

impl Shortcut {
    #[inline(always)]
    pub fn take(&self, size: usize, align: usize) -> Option<usize> {
        let block = match self.jemalloc {
            Some(pool) => pool.take(size, align),
            None => self.disjoint?.take(size, align),
        };
        block.map(|block| address(block.as_ptr()))
    }

    /// # Safety
    /// As for `Pool::free`.
    #[inline(always)]
    pub unsafe fn put(&self, block: usize) -> bool {
        let block = with_exposed_provenance_mut(block);
        // SAFETY: the caller's promise.
        unsafe {
            match self.jemalloc {
                Some(pool) => pool.put(block),
                None => self.disjoint.is_some_and(|pool| pool.put(block)),
            }
        }
    }
}

thread_local!(static LAST_ERROR: Cell<Code> = const { Cell::new(Code::SUCCESS) });

impl Pool {
    /// The pool behind a built-in table whose allocation calls are unchanged.
    ///
    /// # Safety
    /// `state` came from the table's `initialize`, and the result is not used after its `finalize`.
    pub unsafe fn behind(ops: &PoolOps, state: usize) -> Option<&'static Self> {
        fn entries<S>(ops: &PoolOps<S>) -> Option<[usize; 4]> {
            Some([ops.initialize? as usize, ops.malloc? as _, ops.aligned_malloc? as _, ops.free? as _])
        }
        // SAFETY: the caller's promise.
        TABLES.iter().find(|table| entries(table) == entries(ops)).and_then(|_| unsafe { behind(state) })
    }

    pub fn shortcut(&'static self) -> Shortcut {
        let pool: &dyn Any = &*self.pool;
        Shortcut { jemalloc: pool.downcast_ref(), disjoint: pool.downcast_ref() }
    }

    /// Exports the block that holds an address, if the provider is built in too.
    pub fn export(&self, inside: usize) -> Option<Outcome<(Block, Exported)>> {
        self.pool.provider().sharing().map(|_| export(&self.pool, inside, None))
    }

    /// UMF's disjoint and proxy pools have no `calloc` or `realloc`, and give nothing for a size of 0.
    fn is_full_malloc(&self) -> bool {
        matches!(self.params.kind, Kind::Scalable | Kind::Jemalloc)
    }
}

fn block(outcome: Outcome<NonNull<u8>>) -> usize {
    outcome.inspect_err(|&code| LAST_ERROR.set(code)).map_or(0, |block| address(block.as_ptr()))
}

unsafe extern "C" fn initialize<const KIND: usize>(
    provider: Option<&Provider>,
    params: usize,
    out: Out<usize>,
) -> Code {
    answer(out, || {
        let kind = KINDS[KIND];
        // SAFETY: the caller's promise. The proxy pool has no parameters.
        let chosen = (kind != Kind::Proxy).then(|| unsafe { behind::<Params>(params) }).flatten();
        let (mut params, provider) = (chosen.cloned().unwrap_or_else(|| Params::new(kind)), *given(provider)?);
        for (path, value) in defaults::OF_POOLS.named(params.name.to_bytes())? {
            if params.set(path.to_bytes(), &value).is_err() {
                log::error!("the default {path:?} does not suit the pool {:?}", params.name);
            }
        }
        let pool = params.translate().build(Arc::new(Adapter::new(provider, &params)))?;
        Ok(address(Box::into_raw(Box::new(Pool { pool, params, provider }))))
    })
}

unsafe extern "C" fn finalize(own: usize) -> Code {
    // SAFETY: this is the box that `initialize` made.
    drop(unsafe { Box::<Pool>::from_raw(with_exposed_provenance_mut(own)) });
    Code::SUCCESS
}

unsafe extern "C" fn name<const KIND: usize>(own: usize, out: Out<usize>) -> Code {
    // SAFETY: the caller's promise. Null asks for the default name.
    let name = unsafe { behind::<Pool>(own) }.map_or(KINDS[KIND].name(), |own| &own.params.name);
    answer(out, || Ok(address(name.as_ptr())))
}

extern "C" fn malloc(own: &Pool, size: usize) -> usize {
    aligned_malloc(own, size, 1)
}

extern "C" fn aligned_malloc(own: &Pool, size: usize, align: usize) -> usize {
    if size == 0 && !own.is_full_malloc() {
        // UMF's proxy pool leaves even this to its provider.
        let chunk = (own.params.kind == Kind::Proxy).then(|| own.provider.alloc(0, if align == 1 { 0 } else { align }));
        if let Some(Ok(start @ 1..)) = chunk {
            let _ = own.provider.free(start, 0);
        }
        0
    } else if !align.is_power_of_two() && (align != 0 || own.is_full_malloc()) {
        block(Err(Code::ALIGNMENT))
    } else {
        block(own.pool.alloc(size, align).map_err(code_of))
    }
}

extern "C" fn calloc(own: &Pool, count: usize, size: usize) -> usize {
    block(if own.is_full_malloc() {
        own.pool.alloc_zeroed(count, size, 0).map_err(code_of)
    } else {
        Err(Code::UNSUPPORTED)
    })
}

unsafe extern "C" fn realloc(own: &Pool, old: usize, size: usize) -> usize {
    match pointer(old) {
        _ if !own.is_full_malloc() => block(Err(Code::UNSUPPORTED)),
        Err(_) => malloc(own, size),
        // SAFETY: the caller's promise.
        Ok(_) if size == 0 => block(Err(unsafe { free(own, old) })),
        // SAFETY: the caller's promise.
        Ok(old) => block(unsafe { own.pool.realloc(old, size, 0) }.map_err(code_of)),
    }
}

extern "C" fn usable_size(own: &Pool, block: usize, out: Out<usize>) -> Code {
    let outcome = match pointer(block) {
        _ if own.params.kind == Kind::Proxy => Err(Code::UNSUPPORTED),
        Ok(block) => own.pool.usable_size(block).map_err(code_of),
        Err(_) => Ok(0),
    };
    status(|| {
        *given(out)? = outcome.unwrap_or(0);
        outcome.map(drop)
    })
}

unsafe extern "C" fn free(own: &Pool, block: usize) -> Code {
    status(|| match pointer(block) {
        // SAFETY: the caller's promise.
        Ok(block) => unsafe { own.pool.free(block) }.map_err(code_of),
        Err(_) if own.params.kind == Kind::Proxy => own.provider.free(0, 0),
        Err(_) => Ok(()),
    })
}

extern "C" fn last_error(_: &Pool) -> Code {
    LAST_ERROR.get()
}

extern "C" fn trim(own: &Pool, keep: usize) -> Code {
    if own.params.kind == Kind::Proxy { Code::UNSUPPORTED } else { status(|| own.pool.trim(keep).map_err(code_of)) }
}

unsafe extern "C" fn ctl(
    own: &Pool,
    _source: c_int,
    path: *const c_char,
    value: usize,
    size: usize,
    kind: c_int,
    arguments: Arguments,
) -> Code {
    // SAFETY: the caller's promise.
    status(|| match unsafe { Query::new(kind, path, value, size, arguments) }? {
        query if query.kind == EXEC && query.rest() == "post_initialize" => Ok(()),
        query if own.params.kind == Kind::Disjoint => disjoint_stats::answer(own, query),
        _ => Err(Code::NO_PATH),
    })
}

type Table = PoolOps<&'static Pool>;

const fn table<const KIND: usize>() -> Table {
    PoolOps {
        version: version(1),
        initialize: Some(initialize::<KIND>),
        finalize: Some(finalize),
        malloc: Some(malloc),
        calloc: Some(calloc),
        realloc: Some(realloc),
        aligned_malloc: Some(aligned_malloc),
        usable_size: Some(usable_size),
        free: Some(free),
        last_error: Some(last_error),
        name: Some(name::<KIND>),
        ctl: Some(ctl),
        trim: Some(trim),
    }
}

const KINDS: [Kind; 4] = [Kind::Disjoint, Kind::Proxy, Kind::Scalable, Kind::Jemalloc];
static TABLES: [Table; 4] = [table::<0>(), table::<1>(), table::<2>(), table::<3>()];

pub fn scalable_table() -> *const PoolOps {
    std::ptr::from_ref(&TABLES[Kind::Scalable as usize]).cast()
}

super::tables!(
    umfDisjointPoolOps = Disjoint,
    umfProxyPoolOps = Proxy,
    umfScalablePoolOps = Scalable,
    umfJemallocPoolOps = Jemalloc
);
