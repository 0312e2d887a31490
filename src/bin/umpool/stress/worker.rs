//! The threads of one round, and the calls that they make.

use crossbeam_queue::ArrayQueue;
use fastrand::Rng;
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::time::Instant;
use umpool::trace::verify::{Overlaps, Stamped, corrupt};
use umpool::{Access, Client, Error, ErrorKind, Pool, Result, Stream};
use umpool_providers::lock;

/// A thread's live blocks hover about half of this.
const MOST_LIVE: usize = 512;

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Counts {
    /// Allocations and frees that succeeded.
    pub operations: u64,
    /// Those of them that were under the owner-stream contract.
    pub owner_stream: u64,
    /// Out-of-memory errors, which are expected under the limits.
    pub refusals: u64,
    pub trims: u64,
    pub limits: u64,
    pub sleeps: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.operations += other.operations;
        self.owner_stream += other.owner_stream;
        self.refusals += other.refusals;
        self.trims += other.trims;
        self.limits += other.limits;
        self.sleeps += other.sleeps;
    }
}

struct Handed(Stamped);

// SAFETY: whoever has it is the block's only user.
unsafe impl Send for Handed {}

pub struct Round<'a> {
    pool: &'a dyn Pool,
    /// The user's own limit, which is only ever lowered.
    limit: Option<usize>,
    end: Instant,
    overlaps: Mutex<Overlaps>,
    /// Blocks on their way to another thread.
    handed: ArrayQueue<Handed>,
    /// Read while a thread touches blocks, and written for a sleep. It counts the sleeps that dropped the contents.
    awake: RwLock<u64>,
    failure: OnceLock<Error>,
}

struct Worker<'a> {
    round: &'a Round<'a>,
    rng: Rng,
    stream: Stream,
    /// With one, most calls are under the owner-stream contract.
    client: Option<Client>,
    live: Vec<Stamped>,
    /// What `Round::awake` was when the live blocks were stamped.
    discards: u64,
    is_sleepy: bool,
    counts: Counts,
}

/// A pool of the user's own may lack an ability.
fn optional(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) })
}

impl<'a> Round<'a> {
    pub fn run(pool: &'a dyn Pool, threads: u16, end: Instant, rng: &mut Rng, total: &mut Counts) -> Result<()> {
        let (limit, (overlaps, awake, failure)) = (pool.stats().limit_bytes, Default::default());
        let (round, total) =
            (Self { pool, limit, end, overlaps, handed: ArrayQueue::new(64), awake, failure }, Mutex::new(total));
        std::thread::scope(|scope| {
            for rng in (0..threads).map(|_| rng.fork()) {
                let work = || round.work(rng, &total).unwrap_or_else(|error| drop(round.failure.set(error)));
                if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, work) {
                    let _ = round.failure.set(umpool_providers::sys::io_error("pthread_create", &error));
                }
            }
        });
        round.failure.into_inner().map_or_else(|| optional(pool.set_limit(limit)), Err)
    }

    fn work(&self, mut rng: Rng, total: &Mutex<&mut Counts>) -> Result<()> {
        let owned = self.pool.provider().streams().map(|streams| streams.create()).transpose()?;
        let stream = owned.as_ref().map_or(Stream::DEFAULT, |owned| owned.stream());
        let attached = owned.clone().filter(|_| rng.bool());
        if let Some(owner) = attached.clone() {
            // SAFETY: the pool keeps the stream alive, and nothing here captures.
            unsafe { self.pool.attach(stream, Some(owner)) }?;
        }
        let has_owners = self.pool.provider().streams().is_none_or(|streams| streams.clearing().is_some());
        let client = (has_owners && rng.bool()).then(Client::new);
        let (is_sleepy, (live, discards, counts)) = (rng.u8(..4) == 0, Default::default());
        let mut worker = Worker { round: self, rng, stream, client, live, discards, is_sleepy, counts };
        let result = worker.run();
        **lock(total) += worker.counts;
        result.and(attached.map_or(Ok(()), |_| self.pool.detach(stream)))
    }
}

impl Worker<'_> {
    fn run(&mut self) -> Result<()> {
        while Instant::now() < self.round.end {
            self.while_awake(|worker| (0..16).try_for_each(|_| worker.step()))?;
            if std::mem::take(&mut self.is_sleepy) {
                let mut discards = self.round.awake.write().unwrap_or_else(PoisonError::into_inner);
                // The others must learn of a failure before they touch a pool that may still sleep.
                optional(self.sleep(&mut discards)).unwrap_or_else(|error| drop(self.round.failure.set(error)));
            }
        }
        self.while_awake(|worker| {
            while let Some(block) = worker.live.pop().or_else(|| worker.round.handed.pop().map(|handed| handed.0)) {
                worker.free(block)?;
            }
            Ok(())
        })
    }

    fn while_awake(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let discards = self.round.awake.read().unwrap_or_else(PoisonError::into_inner);
        self.catch_up(*discards)?;
        work(self)
    }

    /// Ends the thread's work if another has failed, and stamps its blocks again if a sleep has dropped their contents.
    fn catch_up(&mut self, discards: u64) -> Result<()> {
        if self.round.failure.get().is_some() {
            return Err(corrupt("another thread has failed".into()));
        } else if std::mem::replace(&mut self.discards, discards) == discards {
            return Ok(());
        }
        // SAFETY: the blocks are ours.
        self.live.iter().try_for_each(|stamped| unsafe { stamped.write(&**self.round.pool.provider()) })
    }

    /// Puts the pool to sleep, frees some blocks meanwhile, and wakes it. The other threads are waiting.
    fn sleep(&mut self, discards: &mut u64) -> Result<()> {
        let (pool, keeps_contents) = (self.round.pool, self.rng.u8(..4) > 0);
        self.catch_up(*discards)?;
        // A wake needs room for all the live blocks.
        optional(pool.set_limit(self.round.limit))?;
        let doomed = self.live.split_off(self.live.len() * 7 / 8);
        doomed.iter().try_for_each(|stamped| self.disown(*stamped))?;
        // SAFETY: no thread touches a block until the wake, and dropped contents are written before they are read.
        let slept = unsafe { pool.sleep(keeps_contents) };
        doomed.into_iter().try_for_each(|stamped| self.give_back(stamped))?;
        slept?;
        if pool.stats().held_bytes != 0 || !pool.alloc(1, 0).is_err_and(|error| error.kind() == ErrorKind::Asleep) {
            return Err(corrupt(format!("a sleeping pool allocates, or holds memory: {:?}", pool.stats())));
        }
        pool.wake()?;
        self.counts.sleeps += 1;
        lock(&self.round.overlaps).renew(&**pool.provider())?;
        if !keeps_contents {
            *discards += 1;
            self.live.extend(std::iter::from_fn(|| self.round.handed.pop()).map(|handed| handed.0));
        }
        Ok(())
    }

    /// Mostly up to 4 KiB, and now and then up to 32 MiB, with each magnitude as likely as the next.
    fn size(&mut self) -> usize {
        let bits = if self.rng.u8(..64) == 0 { self.rng.u32(13..=25) } else { self.rng.u32(..=12) };
        self.rng.usize(..=1 << bits)
    }

    fn step(&mut self) -> Result<()> {
        let pool = self.round.pool;
        // Devices make few calls in a round, so trims and limits start out frequent and then thin out.
        match self.rng.u64(..500 + self.counts.operations / 8) {
            0 => {
                self.counts.trims += 1;
                return pool.trim(self.size());
            }
            1 => {
                let lower = self.rng.bool().then(|| pool.stats().live_bytes / 4 * self.rng.usize(4..12) + (1 << 20));
                self.counts.limits += 1;
                return optional(pool.set_limit(lower.into_iter().chain(self.round.limit).min()));
            }
            2 => {
                self.is_sleepy |= self.rng.u8(..16) == 0;
                return Ok(());
            }
            _ if self.rng.usize(..MOST_LIVE) >= self.live.len() => return self.alloc(),
            _ => {}
        }
        let block = self.live.swap_remove(self.rng.usize(..self.live.len()));
        match self.rng.u8(..32) {
            0 => self.realloc(block),
            1..4 => {
                self.live.extend(self.round.handed.pop().map(|handed| handed.0));
                self.live.extend(self.round.handed.push(Handed(block)).err().map(|handed| handed.0));
                Ok(())
            }
            _ => self.free(block),
        }
    }

    fn unless_refused(&mut self, result: Result<NonNull<u8>>) -> Result<Option<NonNull<u8>>> {
        let is_refused = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
        *(if is_refused { &mut self.counts.refusals } else { &mut self.counts.operations }) += 1;
        if is_refused { Ok(None) } else { result.map(Some) }
    }

    fn has_data(&self) -> bool {
        self.round.pool.provider().info().access != Access::None
    }

    fn adopt(&mut self, block: NonNull<u8>, size: usize) -> Result<()> {
        let (provider, stamped) = (&**self.round.pool.provider(), Stamped { block, size, byte: self.rng.u8(1..) });
        lock(&self.round.overlaps).add(provider, block, size)?;
        self.live.push(stamped);
        // SAFETY: the block is ours, and no work is ever queued on it.
        unsafe { stamped.write(provider) }
    }

    /// The client of the next call, if that is under the owner-stream contract.
    fn client(&mut self) -> Option<Client> {
        self.client.filter(|_| self.rng.u8(..8) > 0)
    }

    fn alloc(&mut self) -> Result<()> {
        let (pool, size) = (self.round.pool, self.size());
        let align = if self.rng.u8(..32) == 0 { 1 << self.rng.u32(..=16) } else { 0 };
        let is_zeroed = size < 64 << 10 && self.has_data() && self.rng.u8(..16) == 0;
        let client = self.client().filter(|_| !is_zeroed);
        let result = match client {
            _ if is_zeroed => pool.alloc_zeroed(1, size, align),
            // SAFETY: the stream is alive.
            Some(client) => unsafe { pool.alloc_owned(size, align, self.stream, client) },
            // SAFETY: as above.
            None if self.rng.bool() => unsafe { pool.alloc_async(size, align, self.stream) },
            None => pool.alloc(size, align),
        };
        let Some(block) = self.unless_refused(result)? else { return Ok(()) };
        self.counts.owner_stream += u64::from(client.is_some());
        if !block.addr().get().is_multiple_of(align.max(1)) {
            return Err(corrupt(format!("the block at {block:p} is not aligned to {align}")));
        } else if is_zeroed {
            // SAFETY: the block is ours, and was filled.
            unsafe { Stamped { block, size, byte: 0 }.check(&**pool.provider()) }?;
        }
        self.adopt(block, size)
    }

    /// Checks a block that is about to go, and stops following it.
    fn disown(&self, stamped: Stamped) -> Result<()> {
        let provider = &**self.round.pool.provider();
        // SAFETY: the block is ours, and `adopt` wrote it.
        unsafe { stamped.check(provider) }?;
        lock(&self.round.overlaps).remove(provider, stamped.block, stamped.size)
    }

    fn realloc(&mut self, old: Stamped) -> Result<()> {
        let (pool, size) = (self.round.pool, self.size());
        self.disown(old)?;
        // SAFETY: the block is ours.
        let Some(block) = self.unless_refused(unsafe { pool.realloc(old.block, size, 0) })? else {
            return self.adopt(old.block, old.size);
        };
        // SAFETY: the first bytes of any block are stamped, and realloc keeps them.
        unsafe { Stamped { block, size: size.min(old.size).min(256), ..old }.check(&**pool.provider()) }?;
        self.adopt(block, size)
    }

    fn free(&mut self, stamped: Stamped) -> Result<()> {
        self.disown(stamped)?;
        self.give_back(stamped)
    }

    fn give_back(&mut self, stamped: Stamped) -> Result<()> {
        let (pool, block, choice, client) = (self.round.pool, stamped.block, self.rng.u8(..), self.client());
        self.counts.operations += 1;
        self.counts.owner_stream += u64::from(client.is_some());
        // SAFETY: the block is ours, the stream is alive, and no other block starts inside this one.
        unsafe {
            if choice == 0 && stamped.size > 1 && pool.free(block.map_addr(|start| start.saturating_add(1))).is_ok() {
                return Err(corrupt(format!("a free inside the block at {block:p} was accepted")));
            } else if choice % 32 == 1 {
                optional(pool.record_use(block, Stream::DEFAULT))?;
            }
            match client {
                Some(_) => pool.free_owned(block),
                None if choice % 2 == 0 => pool.free(block),
                None => pool.free_async(block, self.stream),
            }
        }
    }
}
