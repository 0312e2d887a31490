//! Every tuning decision of the stream pool, as functions of numbers. Nothing here bears on safety.

use super::terms::{Growth, Tick, Zone};

const MIB: usize = 1 << 20;

// Bounds on the work of one call. A call that would otherwise fail ignores them.

/// How many holes of one cache a call looks at or moves.
pub(super) const HOLES_PER_CALL: usize = 64;
/// How many other fronts, or scopes, a call looks at.
pub(super) const FRONTS_PER_CALL: usize = 16;
/// How many views a call tries, or looks at for eviction.
pub(super) const VIEWS_PER_CALL: usize = 256;
/// How many views a call unmaps. More than one, so that eviction catches up.
pub(super) const EVICTIONS_PER_CALL: usize = 2;

// Fronts.

/// Empty slabs that a front keeps, so that a block going back and forth costs nothing.
pub(super) const EMPTY_SLABS: usize = 16;
/// Beyond this many fronts, those of bare streams that look dead are closed. Each that comes back raises the number.
pub(super) const FRONTS_KEPT: usize = 64;
/// How many closed fronts are remembered, to tell when one comes back.
pub(super) const GHOSTS: usize = 1 << 14;
/// Fronts that are looked at for each that is opened. More than one, so that closing catches up.
pub(super) const TIDIED_PER_OPENING: usize = 4;
/// With several domains, each reports its live bytes once they have moved by this much.
pub(super) const REPORT_STEP: usize = 16 * MIB;

// Pages and chunks.

const LEAST_PAGE: usize = 2 * MIB;

/// Whether to ask again for the device's free memory, which was last done when the pool held `then`.
pub(super) fn is_ceiling_stale(then: usize, held: usize) -> bool {
    held > 2 * then.max(256 * MIB)
}

/// What is known when the size of new pages is chosen.
#[derive(Clone, Copy, Default)]
pub(super) struct Climate {
    /// Bytes that the growing zone of this domain has taken from the driver.
    pub held: usize,
    /// The most that the pool could hold, by its limit and by the device's free memory.
    pub ceiling: usize,
    /// What [`Churn`] expects the next trim to release.
    pub churn: usize,
}

/// A page costs about the same to map whatever its size, and each hole wastes about one. So pages grow with the pool.
pub(super) fn page_size(Growth { zone, block, .. }: Growth, Climate { held, ceiling, churn }: Climate) -> usize {
    /// Where large blocks live, holes are few and views are long. So such a block gets about this many pages.
    const PAGES_IN_BLOCK: usize = 16;
    const LARGEST_FOR_A_BLOCK: usize = 48 * MIB;
    /// Where memory is tight, the pages that holes waste must stay a small share of it.
    const PAGES_UNDER_CEILING: usize = 512;
    /// Memory that comes and goes on every step does so in about this many pages, if there is room to waste them.
    const PAGES_IN_CHURN: usize = 32;
    let by_pool = match held / MIB {
        _ if zone == Zone::Small => return LEAST_PAGE,
        0..64 => LEAST_PAGE,
        64..256 => 4 * MIB,
        256..1024 => 8 * MIB,
        1024..4096 => 12 * MIB,
        4096..16384 => 32 * MIB,
        16384..32768 => 64 * MIB,
        _ => 128 * MIB,
    };
    let usual = (block / PAGES_IN_BLOCK).min(LARGEST_FOR_A_BLOCK).max(by_pool).min(ceiling / PAGES_UNDER_CEILING);
    let by_churn = churn.min(ceiling.saturating_sub(held + churn) / 2) / PAGES_IN_CHURN;
    (usual.max(by_churn) / LEAST_PAGE).max(1) * LEAST_PAGE
}

/// The sizes of the pages for a growth, which are multiples of `unit` and near `usual`. Only a block that is smaller
/// than a page gets more than it lacks, since others like it will follow.
pub(super) fn pages_for(Growth { bytes, block, .. }: Growth, usual: usize, unit: usize) -> Vec<usize> {
    let units = if block < usual { bytes.max(usual) } else { bytes }.div_ceil(unit);
    let count = ((units * unit + usual / 2) / usual).max(1);
    (0..count).map(|index| (units + index) / count * unit).collect()
}

/// Pages for reserved blocks and for overflow. There are two sizes, so that a spare host page suits later requests.
pub(super) fn plain_pages(bytes: usize, unit: usize) -> Vec<usize> {
    let large = (32 * MIB).next_multiple_of(unit);
    [vec![large; bytes / large], vec![unit; (bytes % large).div_ceil(unit)]].concat()
}

/// What a pool that may overflow leaves free on a real device.
pub(super) const DRIVERS_MARGIN: usize = 256 * MIB;

/// Whether mapping `kept` bytes of a block again beats copying all of it. A view costs as much as a copy of many MiB.
pub(super) fn is_remap_worthwhile(kept: usize, size: usize) -> bool {
    kept >= 16 * MIB && kept >= size / 2
}

/// Whether a block should grow where it is by new pages, though a view over free ones would need only `for_a_view` of those.
pub(super) fn prefers_extension(in_place: usize, for_a_view: usize) -> bool {
    in_place <= for_a_view + for_a_view / 4 + LEAST_PAGE
}

/// Notices a program that trims on every step, and so takes back at once what it has just given up.
#[derive(Clone, Copy, Default)]
pub(super) struct Churn {
    last: usize,
    expected: usize,
}

impl Churn {
    /// `stranded` is the free memory that stayed, because live blocks share its pages.
    pub(super) fn note_trim(&mut self, released: usize, stranded: usize) {
        /// Each stranded byte counts this many times against large pages, so that they shrink where they do harm.
        const STRANDED: usize = 8;
        /// Steps may differ much in size. So the largest counts, and fades by one part in this many with each trim.
        const FADING: usize = 8;
        if released > 0 {
            let lately = released.max(self.last).min(FADING * released.min(self.last));
            let expected = lately.max(self.expected - self.expected / FADING).saturating_sub(STRANDED * stranded);
            *self = Self { last: released, expected };
        }
    }

    /// What the next trim may release, or 0 once the pool has grown well past that.
    pub(super) fn expected(self, regrown: usize) -> usize {
        if regrown < 3 * self.expected { self.expected } else { 0 }
    }
}

/// Whether a large block should look for a hole on small pages, of which `free` bytes are idle. It pins nothing there,
/// but the small zone may have to grow for it later.
pub(super) fn may_use_small_pages(free: usize, size: usize, owned: usize) -> bool {
    const IDLE_SHARE: usize = 32;
    size <= 2 * LEAST_PAGE && free > owned / IDLE_SHARE
}

/// Chunks grow with their zone up to `largest`, so that few are needed and little is unused. Others like `block` will
/// follow, so a chunk has room for a whole number of them.
pub(super) fn chunk_size(block: usize, held: usize, largest: usize) -> usize {
    /// Of this many numbers, the one that wastes least is taken.
    const CHOICES: usize = 4;
    let usual = (held / 8 + 1).next_multiple_of(LEAST_PAGE).min(largest);
    let counts = (1..=(usual / block).max(1)).rev().take(CHOICES);
    let sizes = counts.map(|count| (count * block).next_multiple_of(usual.min(LEAST_PAGE)));
    sizes.min_by_key(|size| size / (size / block)).unwrap_or(block)
}

/// Whether a pool that grows to `held` has many chunks that are too small for its blocks.
pub(super) fn has_outgrown_chunks(held: usize, peak_live: usize) -> bool {
    held > peak_live + peak_live / 2
}

/// The usual reservation for views, and for any heap but the first domain's large one.
pub(super) const RESERVATION: usize = 64 << 30;

/// How many addresses to reserve for `needed` bytes, given what is reserved for the same use and what `ulimit -v` has left.
pub(super) fn reservation(needed: usize, usual: usize, reserved: usize, spare: Option<usize>) -> usize {
    /// The rest is for the program, and for the pool's other uses.
    const SHARE_OF_SPARE: usize = 8;
    usual.max(reserved / 2).min(spare.unwrap_or(usize::MAX) / SHARE_OF_SPARE).max(needed)
}

// Views.

/// Views together map at most this many times the bytes held.
const ALIASING: usize = 128;
/// Each page of a view in host memory is one of the 65,530 mappings that Linux allows a process by default.
const HOST_VIEW_PAGES: usize = 8192;
/// Eviction starts a little early, because the first question about a stream's work only records an event.
pub(super) const CROWDED: f64 = 15.0 / 16.0;

pub(super) fn view_load(bytes: usize, pages: usize, held: usize, is_on_device: bool) -> f64 {
    let by_pages = if is_on_device { 0.0 } else { pages as f64 / HOST_VIEW_PAGES as f64 };
    by_pages.max(bytes as f64 / (ALIASING * held.max(1)) as f64)
}

/// Whether views may reserve more addresses. Under `ulimit -v` they leave at least half of what there is.
pub(super) fn views_may_reserve(reserved: usize, more: usize, peak_held: usize, spare: Option<usize>) -> bool {
    reserved <= 2 * ALIASING * peak_held && spare.is_none_or(|spare| reserved + 2 * more <= spare)
}

/// What a new view would do for a domain.
#[derive(Clone, Copy)]
pub(super) struct Bargain {
    /// The growth without it, and how much of that it spares.
    pub growth: usize,
    pub saving: usize,
    pub owned: usize,
    pub peak_live: usize,
    pub is_churning: bool,
}

/// Whether a new view is worth its driver calls.
pub(super) fn is_view_worthwhile(Bargain { growth, saving, owned, peak_live, is_churning }: Bargain) -> bool {
    const SHARE: usize = 1024;
    /// A view that a trim will soon end must save far more, while the domain is below its peak anyway.
    const SHARE_IN_CHURN: usize = 32;
    saving > owned / if is_churning && owned + growth <= peak_live { SHARE_IN_CHURN } else { SHARE }
}

// Which streams share memory.

/// A level that events raise, and that falls by one with each call.
#[derive(Clone, Copy, Default)]
pub(super) struct Meter {
    level: u64,
    at: u64,
}

impl Meter {
    fn raise(&mut self, now: u64, by: u64) -> u64 {
        *self = Self { level: self.level.saturating_sub(now.saturating_sub(self.at)) + by, at: now };
        self.level
    }

    /// Notes one stream's wait, and says whether it has lately spent more on waits than on all else.
    pub(super) fn note_wait(&mut self, now: Tick) -> bool {
        /// A wait costs about as much as this many calls.
        const WAIT: u64 = 64;
        self.raise(now.since(Tick::default()), WAIT) > 16 * WAIT
    }

    /// Notes that two threads met in one domain, and says whether one of them should leave it.
    pub(super) fn note_meeting(&mut self, calls: u64, meeting: Meeting, joins: u32) -> bool {
        /// The cost of the longest wait for a lock, in calls. A holder that is preempted once must not part anyone.
        const LONG: u64 = 4096;
        /// The cost of the shortest, which doubles with each further try.
        const SHORT: u64 = 16;
        /// One that makes this many calls during another's growth is busy, and must not lose its cache to the next.
        const BUSY: u64 = 64;
        let cost = match meeting {
            Meeting::AtTheLock { tries } => LONG.min(SHORT << tries.min(16)),
            Meeting::InTheDriver { calls_meanwhile } if calls_meanwhile < BUSY => 2 * LONG,
            Meeting::InTheDriver { .. } => 4 * LONG,
        };
        let should_leave = self.raise(calls, cost) >= (4 * LONG) << joins.min(MOST_DOUBLINGS);
        if should_leave {
            self.level /= 2;
        }
        should_leave
    }
}

#[derive(Clone, Copy)]
pub(super) enum Meeting {
    /// One found the lock taken this often, at ever longer gaps.
    AtTheLock { tries: u32 },
    /// One called while the other was growing the domain.
    InTheDriver { calls_meanwhile: u64 },
}

/// Each time that memory runs short, it takes twice as much to part streams again, so that a tight pool settles.
const MOST_DOUBLINGS: u32 = 8;

/// How the last sampled waits went.
#[derive(Clone, Copy)]
pub(super) enum Streak {
    Calm(u32),
    Stalls(u32),
}

impl Streak {
    pub(super) fn then(self, has_stalled: bool) -> Self {
        match (self, has_stalled) {
            (Self::Calm(count), false) => Self::Calm(count.saturating_add(1)),
            (Self::Stalls(count), true) => Self::Stalls(count.saturating_add(1)),
            (_, false) => Self::Calm(1),
            (_, true) => Self::Stalls(1),
        }
    }
}

/// Whether the streams of one domain pass all free memory round, or each keeps what it frees.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mode {
    #[default]
    Together,
    /// Their waits held work up on the device.
    Stalled,
    /// Their waits cost the host more than all else, at this tick.
    Strained(Tick),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sharing {
    mode: Mode,
    joins: u32,
    /// Whether more than two streams have had caches at once.
    has_third: bool,
}

/// What a stream knows as it chooses between growing and taking from another's cache.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub zone: Zone,
    /// What the domain would own if it grew.
    pub owned: usize,
    pub peak_live: usize,
    /// Ticks since the other stream's last free.
    pub idle_for: u64,
    /// Whether the stream has lost memory to another and come back. One that runs once needs no cache.
    pub has_returned: bool,
}

impl Sharing {
    pub(super) fn is_apart(self) -> bool {
        self.mode != Mode::Together
    }

    pub(super) fn overlaps(self) -> bool {
        self.mode == Mode::Stalled
    }

    /// Notes how many other streams a taker has found with free memory.
    pub(super) fn note_lenders(&mut self, count: usize) {
        self.has_third |= count > 1;
    }

    /// Looks at the evidence before one stream takes from another.
    pub(super) fn review(&mut self, now: Tick, streak: Streak, is_strained: bool) {
        /// This many stalls in a row part the streams, and this many waits without one join them again.
        const STALLS: u32 = 4;
        const CALM: u32 = 64;
        /// After this many ticks, strained streams try sharing again.
        const STRAIN_LASTS: u64 = 1 << 16;
        self.mode = match (self.mode, streak) {
            (_, Streak::Stalls(count)) if count >= STALLS << self.joins.min(MOST_DOUBLINGS) => Mode::Stalled,
            (Mode::Stalled, Streak::Calm(CALM..)) => Mode::Together,
            (Mode::Together, _) if is_strained => Mode::Strained(now),
            (Mode::Strained(since), _) if now.since(since) > STRAIN_LASTS => Mode::Together,
            (mode, _) => mode,
        };
    }

    /// For when memory is short.
    pub(super) fn join(&mut self) {
        *self = Self { mode: Mode::Together, joins: self.joins + self.overlaps() as u32, has_third: false };
    }

    pub(super) fn prefers_growth(self, choice: Choice) -> bool {
        /// A stream that has freed nothing for this many ticks has no claim on its cache.
        const IDLE: u64 = 1 << 13;
        /// Lets a small pool's streams have caches too.
        const SPARE: usize = 32 * MIB;
        /// With this much of the peak live bytes, four busy streams run within 2% of their time with no waits at all.
        const OVERLAP_PERCENT: usize = 172;
        /// Strained streams free small temporaries, so they need little.
        const STRAIN_BYTES: usize = 1024 * MIB;
        let budget = match self.mode {
            Mode::Together => 0,
            // With no third stream, a wait would leave nothing to run beside.
            Mode::Stalled if !self.has_third => 2 * choice.peak_live + SPARE,
            Mode::Stalled => choice.peak_live / 100 * OVERLAP_PERCENT + SPARE,
            Mode::Strained(_) => choice.peak_live + STRAIN_BYTES,
        };
        // A wait for small blocks would hold as much up as one for large, and save far less.
        let budget = budget + if choice.zone == Zone::Small { SPARE } else { 0 };
        choice.has_returned && choice.idle_for < IDLE && choice.owned <= budget
    }
}

/// Whether a stream should wait for another to get `cached` bytes towards a block of `size`.
pub(super) fn is_wait_worthwhile(cached: usize, size: usize) -> bool {
    const SHARE: usize = 64;
    cached >= size / SHARE
}

/// Whether a hole is small enough to go along with its neighbour, when one stream takes from another.
pub(super) fn is_scrap(size: usize, peak_live: usize) -> bool {
    const SHARE: usize = 8;
    size < peak_live / SHARE
}

/// How many of its free bytes a domain that others have left gives to one of them.
pub(super) fn surplus(owned: usize, live: usize) -> usize {
    owned.saturating_sub(2 * live + if live > 0 { TRANSFER } else { 0 })
}

/// The least that one domain takes from another. Smaller pieces would be of little use.
pub(super) const TRANSFER: usize = 16 * MIB;

/// Whether the domains together hold so much that any of them should give up its surplus.
pub(super) fn have_drifted(held: usize, peak_live: usize, domains: usize) -> bool {
    held > 2 * peak_live + domains * TRANSFER
}
