//! How much the heap has lately had in use at once, and so how much it may keep dirty.

/// `decay_ms` is this many periods.
pub(super) const PERIODS: usize = 4;
/// The heap may always keep this much more than its peak.
const LEAST_SLACK: usize = 1 << 20;
/// The slack beyond that, in 32nds of the peak. It doubles while purged memory keeps being needed again.
const FIRST_SHARE: usize = 1;
const MOST_SHARE: usize = 12;

pub(super) struct Peaks {
    period_ms: u64,
    /// When the first of `peaks` ends.
    end_ms: u64,
    /// Of the present period and those before it, and the largest of them.
    peaks: [usize; PERIODS + 1],
    recent: usize,
    share: usize,
    /// Bytes purged for growth in this period, since `share` last rose.
    purged: usize,
}

impl Peaks {
    pub(super) fn new(decay_ms: u64) -> Self {
        Self {
            period_ms: decay_ms.div_ceil(PERIODS as u64),
            end_ms: 0,
            peaks: [0; _],
            recent: 0,
            share: FIRST_SHARE,
            purged: 0,
        }
    }

    /// The bytes in use, which have been `before` since the last call, are `after` from now on.
    #[inline(always)]
    pub(super) fn note(&mut self, before: usize, after: usize, now_ms: u64) {
        if now_ms >= self.end_ms {
            self.advance(before, now_ms);
        }
        self.peaks[0] = self.peaks[0].max(after);
        self.recent = if self.period_ms == 0 { after } else { self.recent.max(after) };
    }

    #[cold]
    fn advance(&mut self, in_use: usize, now_ms: u64) {
        let late_ms = now_ms - self.end_ms;
        let passed =
            late_ms.checked_div(self.period_ms).map_or(usize::MAX, |more| more as usize + 1).min(self.peaks.len());
        self.peaks.rotate_right(passed);
        self.peaks[..passed].fill(in_use);
        self.recent = self.peaks.into_iter().max().unwrap_or(0);
        self.end_ms = now_ms + self.period_ms - late_ms.checked_rem(self.period_ms).unwrap_or(0);
        self.purged = 0;
    }

    pub(super) fn recent(&self) -> usize {
        self.recent
    }

    /// The most dirty bytes that growth may leave.
    #[inline(always)]
    pub(super) fn allowance(&self) -> usize {
        self.goal() + LEAST_SLACK
    }

    /// What a purge for growth leaves, so that the next is some way off.
    #[inline(always)]
    pub(super) fn goal(&self) -> usize {
        self.recent + self.recent / 32 * self.share
    }

    pub(super) fn note_purge(&mut self, bytes: usize) {
        self.purged += bytes;
        if self.purged > 2 * self.recent {
            (self.share, self.purged) = ((self.share * 2).min(MOST_SHARE), 0);
        }
    }
}

#[test]
fn a_peak_lasts_from_the_decay_time_to_a_period_more() {
    let mut peaks = Peaks::new(400);
    peaks.note(0, 100, 10_000);
    peaks.note(100, 7, 70_050);
    for (now_ms, recent) in [(70_050, 100), (70_449, 100), (70_550, 7)] {
        peaks.note(7, 7, now_ms);
        assert_eq!(peaks.recent(), recent);
    }
}
