//! Placement of OS memory on NUMA nodes.

use crate::params::{MAX_NODES, Values};
use crate::{Error, ErrorKind, NumaBy, NumaPolicy, Result, sys};
use std::{path::Path, ptr::NonNull};

pub(super) struct Placement {
    mode: i32,
    mask: [u64; MAX_NODES as usize / 64],
}

/// How good the node in this folder is; more is better.
fn merit(node: &Path, by: NumaBy) -> Option<i64> {
    let read = |file: &str| std::fs::read_to_string(node.join(file)).ok();
    // Class 1 is as seen from processors, and class 0 from any initiator.
    let access = |name| ["access1", "access0"].iter().find_map(|class| read(&format!("{class}/initiators/{name}")));
    let positive = |text: &str| text.trim().parse().ok().filter(|&number: &i64| number > 0);
    match by {
        NumaBy::Bandwidth => positive(&access("read_bandwidth")?),
        NumaBy::Latency => positive(&access("read_latency")?).map(|latency| -latency),
        _ => positive(read("meminfo")?.split_once("MemTotal:")?.1.split_whitespace().next()?),
    }
}

const FOLDER: &str = "/sys/devices/system/node";

/// The nodes of which the system reports this property, in order.
fn rated(folder: &Path, by: NumaBy) -> Vec<(u32, i64)> {
    let rate = |entry: std::fs::DirEntry| {
        let node = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok().filter(|&node| node < MAX_NODES)?;
        Some((node, merit(&entry.path(), by)?))
    };
    let mut nodes: Vec<(u32, i64)> = folder.read_dir().into_iter().flatten().flatten().filter_map(rate).collect();
    nodes.sort_unstable();
    nodes
}

/// Each node that has memory, and its bytes.
pub fn node_sizes() -> Vec<(u32, usize)> {
    rated(FOLDER.as_ref(), NumaBy::Capacity).into_iter().map(|(node, kib)| (node, kib as usize * 1024)).collect()
}

/// The nodes that tie for the best.
pub fn best_nodes(by: NumaBy) -> Result<Vec<u32>> {
    best_in(FOLDER.as_ref(), by)
}

fn best_in(folder: &Path, by: NumaBy) -> Result<Vec<u32>> {
    let nodes = rated(folder, by);
    let unknown = || {
        Error::new(
            ErrorKind::Unavailable,
            format!("`numa_by`: this system reports no {by} for its nodes; use `numa_nodes`"),
        )
    };
    let best = nodes.iter().map(|&(_, merit)| merit).max().ok_or_else(unknown)?;
    Ok(nodes.into_iter().filter(|&(_, merit)| merit == best).map(|(node, _)| node).collect())
}

impl Placement {
    pub(super) fn new(values: &Values) -> Result<Option<Self>> {
        let mode = match values.numa {
            NumaPolicy::Default => return Ok(None),
            NumaPolicy::Bind => libc::MPOL_BIND,
            NumaPolicy::Preferred => libc::MPOL_PREFERRED,
            NumaPolicy::Interleave => libc::MPOL_INTERLEAVE,
        };
        let chosen = match values.numa_by {
            NumaBy::List => values.numa_nodes.clone(),
            by => best_nodes(by)?,
        };
        let nodes = if values.numa == NumaPolicy::Preferred { &chosen[..chosen.len().min(1)] } else { &chosen };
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

#[test]
fn nodes_are_chosen_by_what_the_system_reports() {
    let folder = tempfile::tempdir().unwrap();
    let write = |file: String, text: String| {
        let path = folder.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    };
    assert_eq!(best_in(folder.path(), NumaBy::Latency).unwrap_err().kind(), ErrorKind::Unavailable);
    for (node, size, bandwidth, latency) in [(0, 64, 200, 80), (1, 64, 200, 80), (2, 16, 900, 0), (10, 512, 30, 300)] {
        write(format!("node{node}/meminfo"), format!("Node {node} MemTotal:   {size} kB\nNode {node} MemFree: 1 kB\n"));
        write(format!("node{node}/access0/initiators/read_bandwidth"), format!("{bandwidth}\n"));
        write(format!("node{node}/access1/initiators/read_latency"), format!("{latency}\n"));
    }
    let best = [NumaBy::Capacity, NumaBy::Bandwidth, NumaBy::Latency].map(|by| best_in(folder.path(), by).unwrap());
    assert_eq!(best, [vec![10], vec![2], vec![0, 1]]);
}
