//! One context's pools.

use crate::captures;
use crate::driver::{self, Handle, read, write};
use crate::settings::{Role, Settings};
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use umpool::inside::Inside;
use umpool::{DriverContext, Pool, Provider, ProviderKind, ProviderParams, Result, Stream};
use umpool_providers::lock;

/// `cuMemHostAlloc`'s flags are below this.
pub const PINNED_FLAGS: u32 = 8;

pub struct Home {
    pub context: Handle,
    pub device: i32,
    pub ordered: Arc<dyn Pool>,
    pub plain: Arc<dyn Pool>,
    default_pool: OnceLock<Option<Handle>>,
    /// One for each value of the flags, which the program can read back.
    pinned: Mutex<[Option<Arc<dyn Pool>>; PINNED_FLAGS as usize]>,
    /// By the program's handle: the handle that means the stream on any thread.
    attached: RwLock<FxHashMap<Stream, Stream>>,
    settings: &'static Settings,
}

/// It holds no reference to the context, whose life stays the program's business.
fn provider(params: ProviderParams, context: Handle) -> Result<Arc<dyn Provider>> {
    // SAFETY: `lifetimes` drops each pool before its context goes, or else abandons it.
    let context = unsafe { DriverContext::from_raw(ProviderKind::Cuda, context as _, None) }?;
    driver::opening(|| params.device(0).context(context).build())
}

impl Home {
    pub fn open(settings: &'static Settings, context: Handle, device: i32) -> Result<Self> {
        let provider = provider(settings.recipe(Role::Ordered).provider.clone(), context)?;
        let ordered =
            settings.record(Role::Ordered, device, settings.recipe(Role::Ordered).pool.build(provider.clone())?);
        let plain = match settings.has_one_device_pool() {
            true => ordered.clone(),
            false => settings.record(
                Role::Plain,
                device,
                settings.recipe(Role::Plain).pool.build_beside(provider, &*ordered)?,
            ),
        };
        let (default_pool, pinned, attached) = Default::default();
        Ok(Self { context, device, ordered, plain, default_pool, pinned, attached, settings })
    }

    /// The driver's own for this device, if it has one.
    pub fn default_pool(&self) -> Option<Handle> {
        *self.default_pool.get_or_init(|| driver::default_pool(self.device).ok())
    }

    pub fn pinned(&self, flags: u32) -> Result<Arc<dyn Pool>> {
        let (mut pools, recipe) = (lock(&self.pinned), self.settings.recipe(Role::Pinned));
        if let Some(pool) = &pools[flags as usize] {
            return Ok(pool.clone());
        }
        let params =
            recipe.provider.clone().portable(flags & 1 != 0).mapped(flags & 2 != 0).write_combined(flags & 4 != 0);
        let provider = provider(params, self.context)?;
        let pool = match pools.iter().flatten().next() {
            Some(first) => recipe.pool.clone().limit(umpool::Limit::None).build_beside(provider, &**first),
            None => recipe.pool.build(provider),
        };
        Ok(pools[flags as usize].insert(self.settings.record(Role::Pinned, self.device, pool?)).clone())
    }

    pub fn device_pools(&self) -> impl Iterator<Item = &Arc<dyn Pool>> {
        [&self.ordered].into_iter().chain((!self.settings.has_one_device_pool()).then_some(&self.plain))
    }

    pub fn pools(&self) -> Vec<Arc<dyn Pool>> {
        self.device_pools().chain(lock(&self.pinned).iter().flatten()).cloned().collect()
    }

    pub fn inside(&self) -> Option<&dyn Inside> {
        self.ordered.inside()
    }

    /// Puts a stream of this context on the fast path, if `detach` is sure to come before its end.
    ///
    /// # Safety
    /// The stream is alive, and if it is a legacy one, this context is current.
    #[inline]
    pub unsafe fn attach(&self, stream: Stream, is_watched: impl FnOnce() -> bool) {
        if stream == Stream::PER_THREAD
            || read(&self.attached).contains_key(&stream)
            || !(stream.is_legacy() || is_watched())
        {
            return;
        }
        let mut attached = write(&self.attached);
        let lasting = match self.ordered.provider().streams() {
            Some(streams) if stream.is_legacy() => streams.resolve(stream),
            _ => Ok(stream),
        };
        if let Some(lasting) = lasting.ok().filter(|_| !captures::are_open() && !attached.contains_key(&stream))
            // SAFETY: the stream is alive, and is detached before it ends and before any capture begins.
            && unsafe { self.ordered.attach(lasting, None) }.is_ok()
        {
            attached.insert(stream, lasting);
        }
    }

    /// Detaches one stream or, given none, all.
    pub fn detach(&self, only: Option<Stream>) -> Result<()> {
        let mut attached = write(&self.attached);
        let streams = only.map_or_else(|| attached.keys().copied().collect(), |stream| vec![stream]);
        streams.into_iter().try_for_each(|stream| match attached.get(&stream) {
            Some(&lasting) => self.ordered.detach(lasting).map(|()| _ = attached.remove(&stream)),
            None => Ok(()),
        })
    }
}
