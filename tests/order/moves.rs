//! The part of a random program that resizes blocks, sleeps, and moves overflowed blocks back.

use crate::program::{Held, Program};
use crate::world::Ranges;
use std::ptr::NonNull;
use umpool::ErrorKind;

const MIB: usize = 1 << 20;
const RESERVED: usize = 100 * MIB;

fn at(address: usize) -> NonNull<u8> {
    NonNull::new(address as *mut u8).unwrap()
}

fn covers(whole: &Ranges, part: &Ranges) -> bool {
    let mut whole = whole.clone();
    whole.sort_by_key(|range| range.start);
    let reach =
        |start| whole.iter().fold(start, |end, range| if range.start <= end { range.end.max(end) } else { end });
    part.iter().all(|range| reach(range.start) >= range.end)
}

impl Program<'_> {
    fn reserve(&mut self) {
        let size = self.rng.usize(1..8 * MIB);
        let Some(block) = self.tolerate(self.world.pool.alloc_reserved(size, RESERVED)) else { return };
        let (ranges, _) = self.world.enter(block, size, None, None);
        self.world.sim().reuse(block, size, None);
        let (owner, stream, start, uses, recorded, scope) = Default::default();
        self.held.push(Held { block, size, ranges, owner, stream, start, uses, recorded, scope, is_in_capture: false });
    }

    /// Bytes that are added must be as fit for use as a new block's.
    pub fn resize(&mut self, index: usize) {
        let (world, held) = (self.world, &self.held[index]);
        if self.rng.u8(..10) == 0 {
            return self.reserve();
        } else if held.scope.is_some() || held.owner.is_some() {
            return;
        }
        let lane = held.stream.filter(|&own| !self.lanes[own].is_capturing && self.rng.u8(..4) > 0);
        let stream = lane.map(|lane| self.on(lane));
        match stream {
            Some(stream) => world.follow(stream, held.start.iter().chain(&held.uses).chain(&held.recorded)),
            None => held
                .start
                .iter()
                .chain(&held.uses)
                .chain(&held.recorded)
                .for_each(|used| used.end.synchronize().unwrap()),
        }
        let size = self.rng.usize(1..(3 * held.size + 20 * MIB).min(RESERVED));
        // Another thread may be given what the block parts with before the call returns.
        world.leave(held.block, None, &held.ranges, &[]);
        let resized = self.tolerate(match stream {
            Some(stream) => unsafe { world.pool.realloc_async(held.block, size, 0, stream) },
            None => unsafe { world.pool.realloc(held.block, size, 0) },
        });
        let held = &mut self.held[index];
        let (block, size) = resized.map_or((held.block, held.size), |block| (block, size));
        let (ranges, _) = world.enter(block, size, None, None);
        world.sim().reuse(block, size, stream);
        world.books().counts.remaps += (block != held.block && ranges[0].start == held.ranges[0].start) as u64;
        (held.block, held.size, held.ranges) = (block, size, ranges);
        held.start = stream.map(|stream| world.launch(stream, NonNull::dangling(), 0));
        held.uses = Vec::from_iter(held.start.clone());
    }

    /// No other thread calls meanwhile. Every byte that is live, or that a graph uses, must go out and come back.
    pub fn sleep(&mut self) {
        let (world, keeps, mut slept) = (self.world, self.rng.u8(..4) > 0, Ok(()));
        let saved = world.sim().copies_during(|| slept = unsafe { world.pool.sleep(keeps) });
        if slept.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidArgument)
            || self.tolerate(slept).is_none()
        {
            return;
        }
        let usage = world.sim().usage();
        if (world.pool.stats().held_bytes, usage.used_bytes, usage.host_bytes) != (0, 0, 0) {
            world.breach(format!("a sleeping pool has {usage:?}"));
        }
        (0..self.held.len().min(3)).for_each(|_| self.free(0));
        let restored = world.sim().copies_during(|| world.pool.wake().unwrap());
        world.follow_pages();
        let is_same = |&[to, from, len]: &[usize; 3]| {
            saved.iter().any(|&[host, own, size]| {
                host.wrapping_sub(own) == from.wrapping_sub(to) && own <= to && to + len <= own + size
            })
        };
        let back: Ranges = restored.iter().flat_map(|&[to, _, len]| world.physical(at(to), len).unwrap()).collect();
        if keeps && !(restored.iter().all(is_same) && covers(&back, &world.precious())) {
            world.breach("a sleep has lost contents".into());
        }
        world.books().counts.sleeps += 1;
    }

    pub fn move_back(&mut self) {
        let (world, overflowed) = (self.world, || self.world.sim().usage().host_bytes);
        let copies = world.sim().copies_during(|| _ = self.tolerate(unsafe { world.pool.move_back() }));
        world.books().counts.moved_back += copies.len() as u64;
        world.books().counts.overflows += (overflowed() > 0) as u64;
        world.follow_pages();
    }
}
