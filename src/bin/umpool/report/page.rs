//! A report's words and tables. The template escapes every value, and the page runs no script.

use super::charts;
use super::measure::{Curve, Run, SIZES, size_classes};
use crate::output::{plain, ratio};
use crate::trace::Trace;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use umpool::Bytes;

const SIZE_NAMES: [&str; SIZES] =
    ["to 256 B", "to 4 KiB", "to 64 KiB", "to 1 MiB", "to 16 MiB", "to 256 MiB", "to 4 GiB", "above 4 GiB"];
const LIFETIME_NAMES: [&str; 7] = ["1 to 9", "10 to 99", "100 to 999", "1,000s", "10,000s", "longer", "never freed"];

/// How much of the peak is the program's, and how much the allocator's, for the first pool that finishes.
pub fn verdict(trace: &Trace, runs: &[Run]) -> Vec<String> {
    let live = trace.peak_live_bytes;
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
    let recorded = Curve::recorded(trace).map(|curve| curve.peak());
    lines.extend(recorded.map(|held| format!("PyTorch held {}.", split(held))));
    let Some(pool) = runs.iter().find(|run| run.failure.is_none()) else {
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

fn pools(trace: &Trace, runs: &[Run]) -> Markup {
    let (recorded, live) = (Curve::recorded(trace), trace.peak_live_bytes);
    let colour = |index: usize| format!("c{}", index % 6);
    let ours = runs.iter().enumerate().map(|(index, run)| (run.name.as_str(), &run.held, colour(index)));
    let curves: Vec<_> = recorded.iter().map(|curve| ("PyTorch", curve, "recorded".into())).chain(ours).collect();
    let cells = |held: usize| html! { td { (Bytes(held)) } td { (Bytes(held.saturating_sub(live))) } td { (ratio(held, live)) } };
    html! {
        h3 { "Live and held bytes" }
        (charts::timeline(trace, &curves))
        table {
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
        }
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
        table {
            tr { th { "Size" } @for name in LIFETIME_NAMES { th { (name) } } th { "Live at the peak" } }
            @for (name, class) in SIZE_NAMES.iter().zip(classes).filter(|(_, class)| class.by_lifetime != [0; _]) {
                tr {
                    td { (name) }
                    @for count in class.by_lifetime { td style=(shade(count)) { @if count > 0 { (count) } } }
                    td { (Bytes(class.bytes_at_peak)) }
                }
            }
        }
    }
}

fn largest(trace: &Trace) -> Markup {
    let has_sites = trace.call_sites.values().any(|frames| !frames.is_empty());
    html! {
        h3 { "Largest blocks at the peak" }
        @if !has_sites { p.note { "This trace has no call sites. A PyTorch snapshot that is recorded with stacks does." } }
        table {
            tr { th { "Block" } th { "Size" } th { "Share" } th { "Made at event" } th { "Stream" } @if has_sites { th.words { "Call site" } } }
            @for (rank, index) in trace.largest_at_peak().into_iter().enumerate() {
                @let event = trace.events[index];
                tr {
                    td { (rank + 1) }
                    td { (Bytes(event.size)) }
                    td { (format!("{:.1}%", 100.0 * event.size as f64 / trace.peak_live_bytes.max(1) as f64)) }
                    td { (index + 1) }
                    td { (event.stream) }
                    @if has_sites {
                        td.words {
                            @if let Some((first, callers)) = trace.call_sites.get(&index).and_then(|all| all.split_first()) {
                                details { summary { (plain(first)) } @for frame in callers { div { (plain(frame)) } } }
                            } @else { span.note { "not recorded" } }
                        }
                    }
                }
            }
        }
    }
}

pub fn section(trace: &Trace, runs: &[Run]) -> Markup {
    html! {
        section {
            h2 { (plain(&trace.name)) }
            p.note {
                "Allocations: " (trace.allocations) ". Streams: " (trace.streams) ". Pools ran on a simulated device."
                @for (what, count) in &trace.skipped { br; "In the file, " (what) ": " (count) "." }
            }
            div.verdict { @for line in verdict(trace, runs) { p { (line) } } }
            (pools(trace, runs)) (address_maps(runs)) (sizes(trace)) (largest(trace))
        }
    }
}

pub fn whole(title: &str, sections: &[Markup]) -> Markup {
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
            body { h1 { "umpool report" } @for section in sections { (section) } }
        }
    }
}
