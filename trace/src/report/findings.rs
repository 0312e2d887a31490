//! All that a report has found in one trace, and its verdict in words.

use super::diagnosis::{Cause, Diagnosis};
use super::habits::{Growth, Habits};
use super::measure::{Curve, Run};
use super::places::{Places, Ranking, Share};
use crate::{Trace, plain};
use umpool_providers::Bytes;

/// The places that a summary names.
const TOP: usize = 5;

/// What a pool does with the request that has failed.
pub(super) enum Retry {
    /// With what it then holds at its peak.
    Served(usize),
    Refused,
    FailedEarlier,
}

pub(super) struct Findings<'a> {
    pub trace: &'a Trace,
    pub places: Places<'a>,
    pub at_peak: Ranking,
    pub at_failure: Option<Ranking>,
    /// The most first.
    pub growths: Vec<Growth>,
    /// A place with a block that is far larger than its usual ones, that block's size, and theirs.
    outsized: Option<(usize, usize, usize)>,
    pub diagnosis: Option<Diagnosis<'a>>,
    pub runs: Vec<Run>,
    /// For each run.
    pub retries: Vec<Retry>,
}

fn list(names: &[&str]) -> String {
    match names {
        [] => "none".into(),
        [only] => (*only).into(),
        [first @ .., last] => format!("{} and {last}", first.join(", ")),
    }
}

impl<'a> Findings<'a> {
    /// No pool has run yet.
    pub(super) fn new(trace: &'a Trace, device_bytes: Option<usize>) -> Self {
        let (places, failure) = (Places::new(trace), trace.failure());
        let peak = (trace.peak_event + 1).min(trace.events.len());
        let (at_peak, at_failure) = (places.rank(peak), failure.map(|failure| places.rank(failure.event)));
        let (habits, last) = (
            Habits::new(trace, &places, failure.map_or(peak, |failure| failure.event)),
            at_failure.as_ref().unwrap_or(&at_peak),
        );
        let growths = last.by_place.iter().filter_map(|(place, share)| habits.growth(*place, share.bytes));
        let mut growths: Vec<_> =
            growths.filter(|growth| growth.to_bytes - growth.from_bytes >= last.live_bytes / 100).collect();
        growths.sort_by_key(|growth| std::cmp::Reverse(growth.to_bytes - growth.from_bytes));
        let outsized = failure.and_then(|failure| {
            let asked = failure.stack.map(|stack| (places.of(stack), failure.requested_bytes));
            let held = last.by_place.first().map(|&(place, _)| (place, habits.largest_size(place)));
            let steady =
                asked.into_iter().chain(held).filter(|(place, _)| growths.iter().all(|growth| growth.place != *place));
            let sizes = steady.filter_map(|(place, size)| Some((place, size, habits.usual_size(place)?)));
            sizes.into_iter().find(|&(_, size, usual)| size / 3 >= usual / 2 && size >= failure.needed_bytes() / 200)
        });
        let diagnosis = failure.map(|failure| Diagnosis {
            failure,
            device_bytes: device_bytes.or(trace.device_bytes),
            earlier_peak: if trace.peak_event < failure.event { trace.peak_live_bytes } else { 0 },
            leaked_bytes: growths.iter().map(|growth| growth.to_bytes - growth.from_bytes).sum(),
        });
        Self { trace, places, at_peak, at_failure, growths, outsized, diagnosis, runs: Vec::new(), retries: Vec::new() }
    }

    pub(super) fn cause(&self) -> Option<Cause> {
        self.diagnosis.map(|diagnosis| diagnosis.verdict().0)
    }

    fn retries_in_words(&self, room: Option<usize>) -> String {
        let pools = || self.runs.iter().map(|run| run.name.as_str()).zip(&self.retries);
        let served = || {
            pools().filter_map(|(name, retry)| if let Retry::Served(held) = *retry { Some((name, held)) } else { None })
        };
        let Some(room) = room else {
            let needs: Vec<_> = served().map(|(name, held)| format!("{name} in {}", Bytes(held))).collect();
            return format!(
                "On replay, these pools serve it: {}.",
                list(&Vec::from_iter(needs.iter().map(String::as_str)))
            );
        };
        let others: Vec<_> =
            pools().filter(|(_, retry)| !matches!(retry, Retry::Served(_))).map(|(name, _)| name).collect();
        match (Vec::from_iter(served().map(|(name, _)| name)), Bytes(room)) {
            (served, room) if served.is_empty() => format!("On replay in {room}, no pool serves it."),
            (served, room) if others.is_empty() => format!("On replay in {room}, it is served by {}.", list(&served)),
            (served, room) => {
                format!("On replay in {room}, it is served by {}, and not by {}.", list(&served), list(&others))
            }
        }
    }

    fn failure_in_words(&self, diagnosis: Diagnosis<'_>) -> Vec<String> {
        let (cause, verdict) = diagnosis.verdict();
        let mut lines = Vec::from(diagnosis.facts());
        lines.push(format!("Verdict: {verdict}"));
        lines.extend(
            diagnosis
                .failure
                .stack
                .map(|stack| format!("It was asked for at {}.", self.places.name(self.places.of(stack)))),
        );
        lines.extend(self.outsized.filter(|_| cause != Cause::OutsideThePool).map(|(place, size, usual)| {
            let (place, times) = (self.places.name(place), size as f64 / usual as f64);
            format!("This step is outsized: {place} asks for {}, which is {times:.1} times its largest block in the early steps.", Bytes(size))
        }));
        lines.extend(self.leaks_in_words());
        let is_on_the_host = self.trace.provider.as_ref().is_some_and(|(kind, _)| kind == "os");
        let caveat = if is_on_the_host {
            " That is on a simulated device, whose small blocks are larger than the host's."
        } else {
            ""
        };
        lines.push(self.retries_in_words(diagnosis.room()) + caveat);
        lines
    }

    fn leaks_in_words(&self) -> impl Iterator<Item = String> {
        self.growths.iter().take(3).map(|&Growth { place, from_bytes, to_bytes }| {
            let (place, from, to) = (self.places.name(place), Bytes(from_bytes), Bytes(to_bytes));
            format!("What {place} allocates grows from step to step, as a leak does: from {from} to {to}.")
        })
    }

    /// How much of the peak is the program's, and how much the allocator's, for the first pool that finishes.
    fn peak_in_words(&self) -> Vec<String> {
        let live = self.trace.peak_live_bytes;
        let share = |held: usize| 100.0 * held.saturating_sub(live) as f64 / held.max(1) as f64;
        let split = |held: usize| {
            format!(
                "{}, of which {} ({:.1}%) is the allocator's",
                Bytes(held),
                Bytes(held.saturating_sub(live)),
                share(held)
            )
        };
        let mut lines = vec![format!("The program needs {} at its peak; no allocator can hold less.", Bytes(live))];
        let recorded = Curve::recorded(self.trace).map(|curve| curve.peak());
        lines.extend(recorded.map(|held| format!("PyTorch held {}.", split(held))));
        let Some(pool) = self.runs.iter().find(|run| run.failure.is_none()) else {
            lines.push("No pool finished the trace: it needs a larger limit or device.".into());
            return lines;
        };
        lines.push(format!("The {} pool holds {}.", pool.name, split(pool.peak_held_bytes)));
        lines.push(match recorded.map(|held| held.saturating_sub(pool.peak_held_bytes)) {
            Some(saved) if saved > live / 20 => format!("Changing to it would save {}.", Bytes(saved)),
            _ if share(pool.peak_held_bytes) <= 10.0 => "To need much less, the program itself must change.".into(),
            _ => "Other settings may hold less: try `umpool tune`.".into(),
        });
        lines
    }

    /// A failure comes first. If it has ended the job, the peak before it is not what the job needs.
    pub(super) fn verdict(&self) -> Vec<String> {
        let peak =
            self.diagnosis.is_none_or(|diagnosis| !diagnosis.failure.has_ended_the_job()).then(|| self.peak_in_words());
        let lines: Vec<_> = match self.diagnosis {
            Some(diagnosis) => self.failure_in_words(diagnosis).into_iter().chain(peak.into_iter().flatten()).collect(),
            None => peak.into_iter().flatten().chain(self.leaks_in_words()).collect(),
        };
        lines.into_iter().map(plain).collect()
    }

    /// The verdict and the top places, for a terminal.
    pub(super) fn summary(&self) -> String {
        let (ranking, when) = self.at_failure.as_ref().map_or((&self.at_peak, "peak"), |ranking| (ranking, "failure"));
        let between = if self.diagnosis.is_some() { "\n  " } else { " " };
        let mut text = format!("{}: {}", plain(&self.trace.name), self.verdict().join(between));
        let known: usize = ranking.by_place.iter().map(|(_, share)| share.bytes).sum();
        let unknown = Share { bytes: ranking.live_bytes.saturating_sub(known), ..Share::default() };
        let unknown = (known > 0 && unknown.bytes > ranking.live_bytes / 100).then_some(("(no call site)", &unknown));
        let places =
            ranking.by_place.iter().take(TOP).map(|(place, share)| (self.places.name(*place), share)).chain(unknown);
        let labels = ranking.by_label.iter().take(TOP).map(|(label, share)| (self.trace.sites.label(*label), share));
        for (what, rows) in [("call site", Vec::from_iter(places)), ("label", labels.collect())] {
            text.extend(rows.first().map(|_| format!("\n  Live at the {when}, by {what}:")));
            for (name, share) in rows {
                let percent = 100.0 * share.bytes as f64 / ranking.live_bytes.max(1) as f64;
                let bytes = format!("{}{}", if share.is_estimate { "~" } else { "" }, Bytes(share.bytes));
                text += &format!("\n  {bytes:>13} {percent:>3.0}%  {}", plain(name));
            }
        }
        text
    }
}
