//! A report's pictures, as inline SVG.

use super::measure::{AddressMap, COLUMNS, Curve};
use crate::Trace;
use maud::{Markup, html};
use umpool_providers::Bytes;

const LEFT: f64 = 76.0;
const WIDTH: f64 = COLUMNS as f64;
const HEIGHT: f64 = 260.0;
const TOP: f64 = 18.0;
const STRIP: f64 = 30.0;

/// A path that holds each height for `step` units.
fn stairs(left: f64, step: f64, bottom: f64, heights: impl Iterator<Item = f64>) -> String {
    let stair =
        |(index, height): (usize, f64)| format!("V{:.1}H{:.1}", bottom - height, left + (index + 1) as f64 * step);
    format!("M{left} {bottom}{}", heights.enumerate().map(stair).collect::<String>())
}

/// Live bytes as an area, under a line for each of `held`, which comes with its colour's class.
pub(super) fn timeline(trace: &Trace, held: &[(&str, &Curve, String)]) -> Markup {
    let (live, events, bottom) = (Curve::live(trace), trace.events.len(), TOP + HEIGHT);
    let failure =
        trace.failure().map(|failure| (failure.event.min(events - 1), failure.live_bytes, failure.needed_bytes()));
    let highest = held.iter().map(|(_, curve, _)| curve.peak()).fold(live.peak(), usize::max);
    // A huge request would flatten all else.
    let highest = failure.map_or(highest, |(.., needed)| needed.clamp(highest, highest.saturating_mul(3)));
    let tick = (highest / 6).max(1).next_power_of_two();
    let ticks = highest.div_ceil(tick).max(1);
    let scale = HEIGHT / (ticks as f64 * tick as f64);
    let step = WIDTH / live.points.len() as f64;
    let path = |curve: &Curve| stairs(LEFT, step, bottom, curve.points.iter().map(|&bytes| bytes as f64 * scale));
    let x = |event: usize| format!("{:.1}", LEFT + (event as f64 + 0.5) * WIDTH / events as f64);
    html! {
        svg.timeline viewBox="0 0 1030 322" role="img" aria-label="Live and held bytes over the trace" {
            @for level in (0..=ticks).map(|index| index.saturating_mul(tick)) {
                @let y = bottom - level as f64 * scale;
                path.grid d=(format!("M{LEFT} {y:.1}h{WIDTH}")) {}
                text x=(LEFT - 6.0) y=(format!("{:.1}", y + 4.0)) text-anchor="end" { (Bytes(level)) }
            }
            path.live d=(path(&live) + &format!("V{bottom}Z")) {}
            @for (name, curve, colour) in held.iter().rev() {
                path.line.(colour) d=(path(curve)) { title { (name) ": peak " (Bytes(curve.peak())) } }
            }
            path.peak d=(format!("M{} {TOP}v{HEIGHT}", x(trace.peak_event))) {}
            text x=(x(trace.peak_event)) y=(TOP - 6.0) text-anchor="middle" { "peak" }
            @if let Some((event, live, needed)) = failure {
                @let [from, to] = [live, needed.min(highest)].map(|bytes| bottom - bytes as f64 * scale);
                path.failure d=(format!("M{} {from:.1}V{to:.1}m-5 -5l10 10m0 -10l-10 10", x(event))) {
                    title { "the request that failed: " (Bytes(needed - live)) }
                }
            }
            @for event in (0..=5).map(|fifth| fifth * (events - 1) / 5) {
                text x=(x(event)) y=(bottom + 18.0) text-anchor="middle" { "event " (event + 1) }
                @if let Some(&time) = trace.times.get(event).filter(|_| trace.times.last() > Some(&0)) {
                    text x=(x(event)) y=(bottom + 34.0) text-anchor="middle" { (format!("{:.3} s", time as f64 / 1e6)) }
                }
            }
        }
    }
}

/// One pool's memory as a strip. All strips of a trace share the scale that `widest` sets.
pub(super) fn address_map(map: &AddressMap, widest: usize) -> Markup {
    let scale = WIDTH / widest.max(1) as f64;
    let width = map.held_bytes as f64 * scale;
    let live = stairs(0.0, width / WIDTH, STRIP, map.columns.iter().map(|share| share * STRIP));
    html! {
        svg viewBox=(format!("0 0 {WIDTH} {STRIP}")) role="img" aria-label="Live and free bytes by address" {
            rect.free width=(format!("{width:.1}")) height=(STRIP) {}
            path.used d=(live + &format!("V{STRIP}Z")) {}
            @for (rank, range) in map.largest.iter().filter(|(_, range)| range.len() as f64 * scale >= 1.0) {
                @let (x, width) = (range.start as f64 * scale, range.len() as f64 * scale);
                rect.large x=(format!("{x:.1}")) width=(format!("{width:.1}")) height=(STRIP) {
                    title { "block " (rank + 1) ": " (Bytes(range.len())) " here" }
                }
                @if width >= 16.0 {
                    text.rank x=(format!("{:.1}", x + width / 2.0)) y="19" text-anchor="middle" { (rank + 1) }
                }
            }
        }
    }
}
