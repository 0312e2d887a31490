//! The parameters of the built-in pools.

use super::{create, destroyers, name, setters};
use crate::abi::{Code, Out, Outcome, given};
use crate::ctl::Value;
use std::ffi::{CString, c_char, c_int};
use umpool::{PoolKind, PoolParams, SharedLimit};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Disjoint,
    Proxy,
    Scalable,
    Jemalloc,
}

#[derive(Clone)]
pub struct Params {
    pub kind: Kind,
    pub name: CString,
    pub slab_min_size: usize,
    pub max_poolable_size: usize,
    pub capacity: usize,
    pub min_bucket_size: usize,
    pub trace: c_int,
    shared_limit: Option<SharedLimit>,
    pub granularity: Option<usize>,
    pub keep_all: bool,
    arenas: usize,
}

impl Kind {
    pub fn name(self) -> &'static std::ffi::CStr {
        [c"disjoint", c"proxy", c"scalable", c"jemalloc"][self as usize]
    }
}

impl Params {
    /// UMF's defaults.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            name: kind.name().into(),
            slab_min_size: 64 << 10,
            max_poolable_size: 2 << 20,
            capacity: 4,
            min_bucket_size: 64,
            trace: 0,
            shared_limit: None,
            granularity: None,
            keep_all: false,
            arenas: 0,
        }
    }

    /// Takes one of `umf.pool.default.*`.
    pub fn set(&mut self, path: &[u8], value: &Value) -> Outcome {
        let size = value.number::<usize>();
        match path {
            b"params.slab_min_size" => self.slab_min_size = size?,
            b"params.max_poolable_size" => self.max_poolable_size = size?,
            b"params.capacity" => self.capacity = size?,
            b"params.min_bucket_size" => self.min_bucket_size = given(size.ok().filter(|it| it.is_power_of_two()))?,
            b"params.pool_trace" => self.trace = value.number::<c_int>()? as c_int,
            _ => return Err(Code::NO_PATH),
        }
        Ok(())
    }

    pub fn has_small_slabs(&self) -> bool {
        self.kind == Kind::Disjoint && self.slab_min_size < 4096
    }

    /// The alignment of every block. UMF's buckets are multiples of the smallest, and so are ours with this.
    pub fn alignment(&self) -> usize {
        match self.kind {
            Kind::Disjoint => self.min_bucket_size.clamp(8, 4096),
            Kind::Proxy => 1,
            Kind::Scalable | Kind::Jemalloc => 16,
        }
    }

    pub fn translate(&self) -> PoolParams {
        match self.kind {
            Kind::Proxy => PoolParams::new(PoolKind::Proxy),
            Kind::Jemalloc => PoolParams::new(PoolKind::Jemalloc).arenas(self.arenas.min(1024) as u32),
            Kind::Scalable => {
                // The adapter rounds the smallest step up to the granularity.
                let step = if self.granularity.is_some() { 64 << 10 } else { 64 << 20 };
                let params = PoolParams::new(PoolKind::Jemalloc).chunk_size(step);
                if self.keep_all { params.decay_ms(u32::MAX) } else { params }
            }
            Kind::Disjoint => self.shared_limit.iter().cloned().fold(
                PoolParams::new(PoolKind::Disjoint)
                    .small_slabs()
                    .slab_min_size(self.slab_min_size.max(1))
                    .max_poolable_size(self.max_poolable_size.min(1 << 47))
                    .capacity(self.capacity.try_into().unwrap_or(u32::MAX))
                    .min_bucket_size(self.min_bucket_size),
                PoolParams::shared_limit,
            ),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsCreate(out: Out<usize>) -> Code {
    create(out, || Ok(Params::new(Kind::Disjoint)))
}

#[unsafe(no_mangle)]
extern "C" fn umfScalablePoolParamsCreate(out: Out<usize>) -> Code {
    create(out, || Ok(Params::new(Kind::Scalable)))
}

#[unsafe(no_mangle)]
extern "C" fn umfJemallocPoolParamsCreate(out: Out<usize>) -> Code {
    create(out, || Ok(Params::new(Kind::Jemalloc)))
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolSharedLimitsCreate(bytes: usize, out: Out<usize>) -> Code {
    create(out, || Ok(SharedLimit::new(bytes)))
}

destroyers!(SharedLimit, Code::SUCCESS; umfDisjointPoolSharedLimitsDestroy);
destroyers!(Params, Code::SUCCESS; umfDisjointPoolParamsDestroy umfJemallocPoolParamsDestroy);
destroyers!(Params, Code::INVALID; umfScalablePoolParamsDestroy);

setters! { Params:
    umfDisjointPoolParamsSetName | umfScalablePoolParamsSetName | umfJemallocPoolParamsSetName(text: *const c_char)
        name = name(text)?;
    umfDisjointPoolParamsSetSlabMinSize(size: usize) slab_min_size = size;
    umfDisjointPoolParamsSetMaxPoolableSize(size: usize) max_poolable_size = size;
    umfDisjointPoolParamsSetCapacity(slabs: usize) capacity = slabs;
    umfDisjointPoolParamsSetMinBucketSize(size: usize) min_bucket_size = given(size.is_power_of_two().then_some(size))?;
    umfDisjointPoolParamsSetTrace(level: c_int) trace = level;
    umfDisjointPoolParamsSetSharedLimits(limit: Option<&SharedLimit>) shared_limit = limit.cloned();
    umfScalablePoolParamsSetGranularity(size: usize) granularity = Some(given((size > 0).then_some(size))?);
    umfScalablePoolParamsSetKeepAllMemory(keep: bool) keep_all = keep;
    umfJemallocPoolParamsSetNumArenas(count: usize) arenas = count;
}
