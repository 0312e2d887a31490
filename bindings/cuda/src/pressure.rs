//! Cached memory is the program's to have: it counts as free, and goes back when a call runs out.

use crate::driver::{self, Code, OUT_OF_MEMORY, Real};
use crate::homes;
use umpool::Pool;

/// Makes a call that may need memory.
#[inline(always)]
pub fn retry(real: impl Real) -> Code {
    match real() {
        OUT_OF_MEMORY if reclaim() => real(),
        code => code,
    }
}

fn held(pool: &dyn Pool) -> usize {
    pool.inside().map_or(0, |inside| inside.account().held_bytes)
}

/// Says whether anything went back.
#[cold]
fn reclaim() -> bool {
    homes::all().iter().flat_map(|home| home.pools()).fold(false, |has_released, pool| {
        let before = held(&*pool);
        let _ = pool.trim(0);
        has_released || held(&*pool) < before
    })
}

/// What a trim would give back.
fn spare(pool: &dyn Pool) -> usize {
    let (stats, stranded) = (pool.stats(), pool.inside().and_then(|inside| inside.stranded()));
    stats.held_bytes.saturating_sub(stats.live_bytes + stranded.iter().flatten().map(|part| part.bytes).sum::<usize>())
}

/// The free bytes of the current device, given the driver's figure. A limit lowers it.
pub fn free_bytes(mut free: usize) -> usize {
    let (context, mut allowed) = (driver::current_context(), usize::MAX);
    for home in driver::current_device().into_iter().flat_map(homes::on) {
        let (spare, held) =
            home.device_pools().fold((0, 0), |sums, pool| (sums.0 + spare(&**pool), sums.1 + held(&**pool)));
        free += spare;
        if let Some(inside) = home.inside().filter(|_| context == Ok(home.context)) {
            allowed = inside.account().limit_bytes.saturating_sub(held.saturating_sub(spare));
        }
    }
    free.min(allowed)
}
