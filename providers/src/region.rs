//! The memory that a `fixed` provider is given. `fixed` has the ways to make one.

use crate::Provider;
use std::{fmt, sync::Arc};

/// Memory for a `fixed` provider. Providers that are built on clones of one region never hand out the same byte.
///
/// ```
/// # use umpool_providers::{ProviderKind, ProviderParams, Region};
/// let region = Region::from_slice(vec![0; 1 << 20].leak())?;
/// let fixed = ProviderParams::new(ProviderKind::Fixed).region(region).build()?;
/// assert!(fixed.alloc(4096, 64).is_ok() && fixed.alloc(1 << 20, 64).is_err());
/// # Ok::<(), umpool_providers::Error>(())
/// ```
#[derive(Clone)]
pub struct Region(pub(crate) Arc<dyn Provider>);

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a region of {} bytes of {} memory", self.0.info().capacity.unwrap_or(0), self.0.info().memory)
    }
}
