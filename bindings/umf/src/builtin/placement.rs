//! Which NUMA nodes the OS provider's pages go to.

use crate::abi::{Code, Outcome, require};
use std::ptr::NonNull;
use umpool::{NumaPolicy, ProviderParams};
use umpool_providers::sys;

/// `umf_numa_mode_t`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub struct Mode(u32);

impl Mode {
    const DEFAULT: Self = Self(0);
    pub const BIND: Self = Self(1);
    pub const INTERLEAVE: Self = Self(2);
    pub const PREFERRED: Self = Self(3);
    pub const SPLIT: Self = Self(4);
    const LOCAL: Self = Self(5);
}

/// `umf_numa_split_partition_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Partition {
    weight: u32,
    node: u32,
}

#[derive(Clone, Default)]
pub struct Placement {
    pub mode: Mode,
    pub nodes: Vec<u32>,
    /// How many bytes in a row an interleaved node gets, or 0 for the kernel's choice.
    pub part_size: usize,
    /// How each allocation is split. Without these, evenly among the nodes.
    pub partitions: Vec<Partition>,
}

impl Placement {
    /// Sets the policy that all of the provider's pages start with. Building it checks each node.
    pub fn translate(&self, params: ProviderParams) -> Outcome<ProviderParams> {
        let mut nodes = self.nodes.clone();
        let policy = match (self.mode, nodes.is_empty()) {
            (Mode::DEFAULT | Mode::PREFERRED | Mode::LOCAL, true) => NumaPolicy::Default,
            (Mode::BIND, false) => NumaPolicy::Bind,
            (Mode::INTERLEAVE, false) => NumaPolicy::Interleave,
            (Mode::PREFERRED, false) => NumaPolicy::Preferred,
            (Mode::SPLIT, false) => {
                require(self.partitions.iter().all(|partition| partition.weight > 0))?;
                nodes.extend(self.partitions.iter().map(|partition| partition.node));
                NumaPolicy::Bind
            }
            _ => return Err(Code::INVALID),
        };
        Ok(params.numa(policy).numa_nodes(nodes))
    }

    /// The node and the end of each run of an allocation's pages. `before` is the pages of all earlier allocations.
    fn runs(&self, before: usize, pages: usize) -> Vec<(u32, usize)> {
        match self.mode {
            Mode::INTERLEAVE if self.part_size > 0 => {
                let part = self.part_size.div_ceil(sys::page_size());
                let run = |index: usize| (self.nodes[index % self.nodes.len()], pages.min((index + 1) * part - before));
                (before / part..(before + pages).div_ceil(part)).map(run).collect()
            }
            Mode::SPLIT => {
                let even: Vec<_> = self.nodes.iter().map(|&node| Partition { weight: 1, node }).collect();
                let partitions = if self.partitions.is_empty() { &even } else { &self.partitions };
                let (total, mut sum) = (partitions.iter().map(|it| u128::from(it.weight)).sum::<u128>(), 0);
                let run = |partition: &Partition| {
                    sum += u128::from(partition.weight);
                    (partition.node, ((pages as u128 * sum + total / 2) / total) as usize)
                };
                partitions.iter().map(run).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Does for a new allocation what no one policy of the provider can.
    pub fn apply(&self, start: NonNull<u8>, before: usize, pages: usize) -> umpool::Result<()> {
        if self.mode == Mode::LOCAL {
            return sys::bind(start, pages * sys::page_size(), libc::MPOL_LOCAL, &[]);
        }
        let mut done = 0;
        for (node, end) in self.runs(before, pages) {
            let mut mask = vec![0; node as usize / 64];
            mask.push(1 << (node % 64));
            let at = start.map_addr(|start| start.saturating_add(done * sys::page_size()));
            sys::bind(at, (end - done) * sys::page_size(), libc::MPOL_BIND, &mask)?;
            done = end;
        }
        Ok(())
    }
}

#[test]
fn pages_are_dealt_out_by_weight_or_in_turn() {
    let mut placement = Placement { mode: Mode::SPLIT, nodes: vec![4, 7, 9], ..Placement::default() };
    assert_eq!(placement.runs(5, 10), [(4, 3), (7, 7), (9, 10)]);
    placement.partitions = vec![Partition { weight: u32::MAX, node: 7 }, Partition { weight: u32::MAX / 3, node: 4 }];
    assert_eq!(placement.runs(5, 8), [(7, 6), (4, 8)]);
    (placement.mode, placement.part_size) = (Mode::INTERLEAVE, sys::page_size() + 1);
    assert_eq!(placement.runs(5, 6), [(9, 1), (4, 3), (7, 5), (9, 6)]);
}
