//! Placement of OS memory on NUMA nodes.

use crate::params::Values;
use crate::{Error, NumaPolicy, Result, sys};
use std::ptr::NonNull;

pub(crate) const MAX_NODES: u32 = 1024;

pub(super) struct Placement {
    mode: i32,
    mask: [u64; MAX_NODES as usize / 64],
}

impl Placement {
    pub(super) fn new(values: &Values) -> Result<Option<Self>> {
        let mode = match values.numa {
            NumaPolicy::Default => return Ok(None),
            NumaPolicy::Bind => libc::MPOL_BIND,
            NumaPolicy::Preferred => libc::MPOL_PREFERRED,
            NumaPolicy::Interleave => libc::MPOL_INTERLEAVE,
        };
        let nodes = match values.numa {
            NumaPolicy::Preferred => &values.numa_nodes[..values.numa_nodes.len().min(1)],
            _ => &values.numa_nodes,
        };
        // The kernel drops missing nodes from a set without a word, so each is tried alone.
        for &node in &values.numa_nodes {
            Self::on(mode, &[node]).probe().map_err(|error| {
                error
                    .context(Error::setting("numa_nodes", format_args!("names node {node}, which cannot be used here")))
            })?;
        }
        let placement = Self::on(mode, nodes);
        placement.probe().map_err(|error| error.context("`numa` cannot be used here"))?;
        Ok(Some(placement))
    }

    fn on(mode: i32, nodes: &[u32]) -> Self {
        let mut mask = [0; _];
        for &node in nodes {
            mask[node as usize / 64] |= 1 << (node % 64);
        }
        if nodes.is_empty() {
            mask[0] = u64::MAX;
        }
        Self { mode, mask }
    }

    fn probe(&self) -> Result<()> {
        let page = sys::map(1, 1)?;
        let applied = self.apply(page, 1);
        // SAFETY: the page was mapped just above and never shown to anyone.
        unsafe { sys::unmap(page, 1) }.and(applied)
    }

    pub(super) fn apply(&self, at: NonNull<u8>, len: usize) -> Result<()> {
        sys::bind(at, len, self.mode, &self.mask)
    }
}
