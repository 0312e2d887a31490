//! Freed blocks that wait only to be cleared. Until then, each may go back to its owner, and to nobody else.

use crate::Client;
use crate::epochs::Epoch;
use crate::strategy::Request;
use std::collections::{BTreeMap, BTreeSet};

/// A client, and the id of a stream.
pub(super) type Owner = (Client, u64);

/// How much larger than the request a reused block may be, beyond a half. That covers every pool's own rounding.
const SLACK: usize = 512;

#[derive(Default)]
pub(super) struct Parked {
    /// By epoch and address: the size, and the owner if the block has one.
    blocks: BTreeMap<(Epoch, usize), (usize, Option<Owner>)>,
    /// Owner, size, epoch and address.
    by_owner: BTreeSet<(Owner, usize, Epoch, usize)>,
}

impl Parked {
    pub(super) fn insert(&mut self, address: usize, size: usize, owner: Option<Owner>, epoch: Epoch) {
        self.blocks.insert((epoch, address), (size, owner));
        self.by_owner.extend(owner.map(|owner| (owner, size, epoch, address)));
    }

    /// Takes the owner's smallest block that suits the request.
    pub(super) fn take(&mut self, owner: Owner, request: Request) -> Option<usize> {
        let most = request.last_byte() / 2 * 3 + SLACK;
        let sizes = (owner, request.size, Epoch::default(), 0)..(owner, most, Epoch::default(), 0);
        let found @ (_, _, epoch, address) = *self.by_owner.range(sizes).find(|block| block.3 % request.align == 0)?;
        self.by_owner.remove(&found);
        self.blocks.remove(&(epoch, address));
        Some(address)
    }

    /// Takes a block whose epoch is `cleared` or earlier.
    pub(super) fn take_cleared(&mut self, cleared: Epoch) -> Option<usize> {
        let oldest = self.blocks.first_entry().filter(|oldest| oldest.key().0 <= cleared)?;
        let ((epoch, address), (size, owner)) = oldest.remove_entry();
        owner.map(|owner| self.by_owner.remove(&(owner, size, epoch, address)));
        Some(address)
    }

    pub(super) fn last_epoch(&self) -> Option<Epoch> {
        self.blocks.last_key_value().map(|(&(epoch, _), _)| epoch)
    }
}
