//! Memory spaces, which are sets of NUMA nodes, and the policies that place a provider's pages on them.

use crate::abi::{Code, Out, Outcome, address, answer, array, given, require, status};
use crate::builtin::{Mode, Partition, Placement, os_provider};
use std::ffi::c_int;
use std::sync::LazyLock;
use umpool::NumaBy;
use umpool_providers::{best_nodes, node_sizes};

/// What `umf_memtarget_handle_t` points to: a node's number.
type Target = u32;

/// What `umf_memspace_handle_t` points to.
#[derive(Clone, Default)]
#[allow(clippy::vec_box, reason = "a target's handle outlasts changes to the others")]
struct Space(Vec<Box<Target>>);

impl Space {
    fn of(nodes: impl IntoIterator<Item = Target>) -> Self {
        Self(nodes.into_iter().map(Box::new).collect())
    }

    fn position(&self, target: Target) -> Option<usize> {
        self.0.iter().position(|own| **own == target)
    }

    /// After an error it is as it was.
    fn filter(&mut self, keep: impl Fn(&Self, &Target) -> Outcome<bool>) -> Outcome {
        let mut kept = self.0.iter().map(|target| keep(self, target)).collect::<Outcome<Vec<_>>>()?.into_iter();
        self.0.retain(|_| kept.next() == Some(true));
        Ok(())
    }
}

fn hand_out<T>(value: T) -> usize {
    address(Box::into_raw(Box::new(value)))
}

fn capacity(target: Target) -> Outcome<usize> {
    given(node_sizes().into_iter().find_map(|(node, size)| (node == target).then_some(size)))
}

/// Calls that each give one of the system's spaces, or null where the system does not report what it needs.
macro_rules! spaces {
    ($($name:ident = $nodes:expr;)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Option<&'static Space> {
            static SPACE: LazyLock<Space> = LazyLock::new(|| Space::of($nodes));
            Some(&*SPACE).filter(|space| !space.0.is_empty())
        }
    )+};
}

spaces! {
    umfMemspaceHostAllGet = node_sizes().into_iter().map(|(node, _)| node);
    umfMemspaceHighestCapacityGet = best_nodes(NumaBy::Capacity).unwrap_or_default().into_iter().take(1);
    umfMemspaceHighestBandwidthGet = best_nodes(NumaBy::Bandwidth).unwrap_or_default();
    umfMemspaceLowestLatencyGet = best_nodes(NumaBy::Latency).unwrap_or_default();
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceNew(out: Out<usize>) -> Code {
    answer(out, || Ok(hand_out(Space::default())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfMemspaceCreateFromNumaArray(nodes: *const Target, count: usize, out: Out<usize>) -> Code {
    // SAFETY: the caller's promise.
    answer(out, || require(count > 0).and_then(|()| Ok(hand_out(Space::of(unsafe { array(nodes, count) }?)))))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceClone(space: Option<&Space>, out: Out<usize>) -> Code {
    answer(out, || Ok(hand_out(given(space)?.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceDestroy(space: Option<Box<Space>>) -> Code {
    status(|| given(space).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceMemtargetNum(space: Option<&Space>) -> usize {
    space.map_or(0, |space| space.0.len())
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceMemtargetGet(space: Option<&Space>, index: u32) -> Option<&Target> {
    space?.0.get(index as usize).map(Box::as_ref)
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceMemtargetAdd(space: Option<&mut Space>, target: Option<&Target>) -> Code {
    status(|| {
        let (space, target) = (given(space)?, *given(target)?);
        require(space.position(target).is_none()).map(|()| space.0.push(Box::new(target)))
    })
}

/// The target may be the space's own, which this frees.
#[unsafe(no_mangle)]
unsafe extern "C" fn umfMemspaceMemtargetRemove(space: Option<&mut Space>, target: *const Target) -> Code {
    status(|| {
        // SAFETY: the caller's promise.
        let (space, target) = (given(space)?, *given(unsafe { target.as_ref() })?);
        given(space.position(target)).map(|index| drop(space.0.remove(index)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfMemspaceFilterById(space: Option<&mut Space>, nodes: *const Target, count: usize) -> Code {
    status(|| {
        // SAFETY: the caller's promise.
        let nodes = require(count > 0).and(unsafe { array(nodes, count) })?;
        given(space)?.filter(|_, target| Ok(nodes.contains(target)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfMemspaceFilterByCapacity(space: Option<&mut Space>, least: i64) -> Code {
    status(|| {
        let least = given(usize::try_from(least).ok())?;
        given(space)?.filter(|_, &target| Ok(capacity(target)? >= least))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfMemspaceUserFilter(
    space: Option<&mut Space>,
    filter: Option<unsafe extern "C" fn(&Space, &Target, usize) -> c_int>,
    argument: usize,
) -> Code {
    status(|| {
        let filter = given(filter)?;
        // SAFETY: the caller's promise.
        given(space)?.filter(|space, target| match unsafe { filter(space, target, argument) } {
            ..0 => Err(Code::USER_SPECIFIC),
            verdict => Ok(verdict > 0),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfMemtargetGetType(target: Option<&Target>, out: Out<c_int>) -> Code {
    const NUMA: c_int = 1;
    answer(out, || given(target).and(Ok(NUMA)))
}

#[unsafe(no_mangle)]
extern "C" fn umfMemtargetGetId(target: Option<&Target>, out: Out<Target>) -> Code {
    answer(out, || given(target).copied())
}

#[unsafe(no_mangle)]
extern "C" fn umfMemtargetGetCapacity(target: Option<&Target>, out: Out<usize>) -> Code {
    answer(out, || capacity(*given(target)?))
}

/// A policy is a placement that has no nodes yet.
#[unsafe(no_mangle)]
extern "C" fn umfMempolicyCreate(kind: u32, out: Out<usize>) -> Code {
    let modes = [Mode::INTERLEAVE, Mode::BIND, Mode::PREFERRED, Mode::SPLIT];
    answer(out, || Ok(hand_out(Placement { mode: *given(modes.get(kind as usize))?, ..Placement::default() })))
}

#[unsafe(no_mangle)]
extern "C" fn umfMempolicyDestroy(_policy: Option<Box<Placement>>) -> Code {
    Code::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn umfMempolicySetInterleavePartSize(policy: Option<&mut Placement>, size: usize) -> Code {
    status(|| given(policy.filter(|policy| policy.mode == Mode::INTERLEAVE)).map(|policy| policy.part_size = size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfMempolicySetCustomSplitPartitions(
    policy: Option<&mut Placement>,
    partitions: *const Partition,
    count: usize,
) -> Code {
    status(|| {
        // SAFETY: the caller's promise.
        given(policy.filter(|policy| policy.mode == Mode::SPLIT))?.partitions = unsafe { array(partitions, count) }?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfMemoryProviderCreateFromMemspace(
    space: Option<&Space>,
    policy: Option<&Placement>,
    out: Out<usize>,
) -> Code {
    answer(out, || {
        let space = given(space.filter(|space| !space.0.is_empty()))?;
        let nodes = space.0.iter().map(|target| **target).collect();
        os_provider(match policy {
            Some(policy) => Placement { nodes, ..policy.clone() },
            None if umfMemspaceHostAllGet().is_some_and(|all| std::ptr::eq(all, space)) => Placement::default(),
            None => Placement { nodes, mode: Mode::BIND, ..Placement::default() },
        })
    })
}

/// Where UMF has yet to choose a kind of pool, this makes a scalable one, which owns its provider.
#[unsafe(no_mangle)]
extern "C" fn umfPoolCreateFromMemspace(space: Option<&Space>, policy: Option<&Placement>, out: Out<usize>) -> Code {
    answer(out, || {
        let provider = crate::abi::fetch(|out| umfMemoryProviderCreateFromMemspace(space, policy, out).check())?;
        // SAFETY: the provider is new, and nobody else has it.
        unsafe { crate::pool::scalable_on(provider) }
    })
}
