//! A report's words and tables. The template escapes every value, and the page runs no script.

use super::charts;
use super::diagnosis::Diagnosis;
use super::findings::{Findings, Retry};
use super::measure::{Curve, Run, SIZES, size_classes};
use super::places::{Places, Ranking, Share};
use crate::{Trace, plain};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use umpool_providers::Bytes;

const SIZE_NAMES: [&str; SIZES] =
    ["to 256 B", "to 4 KiB", "to 64 KiB", "to 1 MiB", "to 16 MiB", "to 256 MiB", "to 4 GiB", "above 4 GiB"];
const LIFETIME_NAMES: [&str; 7] = ["1 to 9", "10 to 99", "100 to 999", "1,000s", "10,000s", "longer", "never freed"];

/// The rows of a ranking, and the frames of a stack.
const ROWS: usize = 15;
const FRAMES: usize = 40;

fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A stack's place, which opens to show its frames.
fn call_site(places: &Places<'_>, stack: Option<u32>) -> Markup {
    let Some(stack) = stack else { return html! { span.note { "not recorded" } } };
    html! {
        details {
            summary { (plain(places.name(places.of(stack)))) }
            @for line in places.lines(stack).into_iter().take(FRAMES) { div { (plain(line)) } }
        }
    }
}

fn failure(findings: &Findings<'_>, diagnosis: Diagnosis<'_>) -> Markup {
    html! {
        h3 { "The request that failed" }
        @if diagnosis.failure.stack.is_some() { (call_site(&findings.places, diagnosis.failure.stack)) }
        p.note {
            "Each pool replays the trace up to the request, and then makes it, "
            @if let Some(room) = diagnosis.room() { "with " (Bytes(room)) " of room." } @else { "on a device of ample size." }
        }
        table {
            tr { th { "Pool" } th.words { "The request" } th { "Peak held" } }
            @for (run, retry) in findings.runs.iter().zip(&findings.retries) {
                tr {
                    td { (plain(&run.name)) }
                    @match retry {
                        Retry::Served(held) => { td.words { "served" } td { (Bytes(*held)) } },
                        Retry::Refused => td.words colspan="2" { "refused" },
                        Retry::FailedEarlier => td.words colspan="2" { "runs out before it" },
                    }
                }
            }
        }
    }
}

fn ranking(findings: &Findings<'_>, ranking: &Ranking, when: &str) -> Markup {
    let cells = |share: &Share| {
        let about = if share.is_estimate { "~" } else { "" };
        html! { td { (about) (Bytes(share.bytes)) } td { (percent(share.bytes, ranking.live_bytes)) } td.wide { (about) (share.blocks) } }
    };
    let header = |what: &str| html! { tr { th { (what) } th { "Live" } th { "Share" } th.wide { "Blocks" } } };
    let shown = &ranking.by_place[..ranking.by_place.len().min(ROWS)];
    let rest = ranking.live_bytes.saturating_sub(shown.iter().map(|(_, share)| share.bytes).sum());
    html! {
        @if !shown.is_empty() {
            h3 { "Call sites at the " (when) }
            p.note {
                "Blocks count for the innermost line of the program's own code. Open one for its heaviest stack."
                @if shown.iter().any(|(_, share)| share.is_estimate) { " A ~ marks an estimate from samples." }
            }
            table {
                (header("Call site"))
                @for (place, share) in shown {
                    tr {
                        td.words {
                            (call_site(&findings.places, share.heaviest.1))
                            @if let Some(growth) = findings.growths.iter().find(|growth| growth.place == *place) {
                                div.leak { "grows from step to step, from " (Bytes(growth.from_bytes)) }
                            }
                        }
                        (cells(share))
                    }
                }
                @if rest > 0 { tr { td.note { "all else" } td { (Bytes(rest)) } td { (percent(rest, ranking.live_bytes)) } td.wide {} } }
            }
        }
        @if !ranking.by_label.is_empty() {
            h3 { "Labels at the " (when) }
            table {
                (header("Label"))
                @for (label, share) in ranking.by_label.iter().take(ROWS) {
                    tr { td.words { (plain(findings.trace.sites.label(*label))) } (cells(share)) }
                }
            }
        }
    }
}

fn pools(trace: &Trace, runs: &[Run]) -> Markup {
    let (recorded, live) = (Curve::recorded(trace), trace.peak_live_bytes);
    let colour = |index: usize| format!("c{}", index % 6);
    let ours = runs.iter().enumerate().map(|(index, run)| (run.name.as_str(), &run.held, colour(index)));
    let curves: Vec<_> = recorded.iter().map(|curve| ("PyTorch", curve, "recorded".into())).chain(ours).collect();
    let ratio = |held: usize| if live == 0 { "-".into() } else { format!("{:.3}", held as f64 / live as f64) };
    let cells =
        |held: usize| html! { td { (Bytes(held)) } td { (Bytes(held.saturating_sub(live))) } td { (ratio(held)) } };
    html! {
        h3 { "Live and held bytes" }
        div.scroll { (charts::timeline(trace, &curves)) }
        div.scroll { table {
            tr { th {} th { "Peak" } th { "The allocator's" } th { "Held / live" } th { "Provider calls" } }
            tr { td { i.area {} "live, with the program" } td { (Bytes(live)) } td colspan="3" {} }
            @if let Some(curve) = &recorded {
                tr { td { i.recorded {} "PyTorch, as recorded" } (cells(curve.peak())) td {} }
            }
            @for (index, run) in runs.iter().enumerate() {
                tr {
                    td { i.(colour(index)) {} (run.name) }
                    @match &run.failure {
                        Some(why) => td.words colspan="4" { "Failed at " (why) },
                        None => { (cells(run.peak_held_bytes)) td { (run.provider_calls) } },
                    }
                }
            }
        } }
    }
}

fn address_maps(runs: &[Run]) -> Markup {
    let maps = runs.iter().filter_map(|run| Some((&run.name, run.map.as_ref()?)));
    let widest = maps.clone().map(|(_, map)| map.held_bytes).max().unwrap_or(0);
    html! {
        h3 { "Address map at the peak" }
        p.note {
            "Each strip is the memory that a pool holds, laid end to end: " i.used {} "live, " i.large {}
            "one of the largest blocks, " i.free {} "held but free. A stitched block shows in several places."
        }
        @for (name, map) in maps {
            div.strip { (name) " " span.note { (Bytes(map.held_bytes)) } (charts::address_map(map, widest)) }
        }
    }
}

fn sizes(trace: &Trace) -> Markup {
    let classes = size_classes(trace);
    let most = classes.iter().flat_map(|class| class.by_lifetime).max().unwrap_or(0).max(1) as f64;
    let shade = |count: usize| format!("background:rgba(0,114,178,{:.2})", 0.45 * (count as f64 / most).sqrt());
    html! {
        h3 { "Sizes and lifetimes" }
        p.note { "Blocks by size, and by the number of events between their allocation and their free." }
        div.scroll { table {
            tr { th { "Size" } @for name in LIFETIME_NAMES { th { (name) } } th { "Live at the peak" } }
            @for (name, class) in SIZE_NAMES.iter().zip(classes).filter(|(_, class)| class.by_lifetime != [0; _]) {
                tr {
                    td { (name) }
                    @for count in class.by_lifetime { td style=(shade(count)) { @if count > 0 { (count) } } }
                    td { (Bytes(class.bytes_at_peak)) }
                }
            }
        } }
    }
}

fn largest(trace: &Trace, places: &Places<'_>) -> Markup {
    let has_sites = places.count() > 0;
    html! {
        h3 { "Largest blocks at the peak" }
        @if !has_sites {
            p.note { "This trace has no call sites. One from --explain, from call_sites = true or from PyTorch's history with stacks does." }
        }
        table {
            tr {
                th { "Block" } th { "Size" } th.wide { "Share" } th.wide { "Made at event" } th.wide { "Stream" }
                @if has_sites { th.words { "Call site" } }
            }
            @for (rank, index) in trace.largest_at_peak().into_iter().enumerate() {
                @let event = trace.events[index];
                tr {
                    td { (rank + 1) }
                    td { (Bytes(event.size)) }
                    td.wide { (percent(event.size, trace.peak_live_bytes)) }
                    td.wide { (index + 1) }
                    td.wide { (event.stream) }
                    @if has_sites { td.words { (call_site(places, trace.sites.origin_of(index).and_then(|origin| origin.stack))) } }
                }
            }
        }
    }
}

fn section(findings: &Findings<'_>) -> Markup {
    let Findings { trace, runs, .. } = findings;
    let is_at_the_peak = trace.failure().is_some_and(|failure| failure.event == trace.peak_event + 1);
    html! {
        section {
            h2 { (plain(&trace.name)) }
            div.verdict.failed[findings.diagnosis.is_some()] {
                @for line in findings.verdict() { p.cause[line.starts_with("Verdict")] { (line) } }
            }
            p.note {
                "Allocations: " (trace.allocations) ". Streams: " (trace.streams) ". Pools ran on a simulated device."
                @for (what, count) in &trace.skipped { br; "In the file, " (what) ": " (count) "." }
            }
            @if let Some((diagnosis, live)) = findings.diagnosis.zip(findings.at_failure.as_ref()) {
                (failure(findings, diagnosis))
                (ranking(findings, live, if is_at_the_peak { "failure, which is the peak" } else { "failure" }))
            }
            @if !trace.events.is_empty() {
                (pools(trace, runs))
                @if !is_at_the_peak { (ranking(findings, &findings.at_peak, "peak")) }
                (address_maps(runs)) (sizes(trace)) (largest(trace, &findings.places))
            }
        }
    }
}

pub(super) fn whole(all: &[Findings<'_>]) -> Markup {
    let title = all.first().map_or("", |first| first.trace.name());
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (plain(title)) " - umpool report" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { h1 { "umpool report" } @for findings in all { (section(findings)) } }
        }
    }
}
