//! A heap profile in pprof's format, whose `profile.proto` gives the fields their numbers.

use super::findings::Findings;
use super::frames;
use crate::sites::{Numbered, Origin};
use prost::Message;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// In use means at the failure, or else at the peak.
const COLUMNS: [(&str, &str); 5] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("peak_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
}

/// A type and its unit, a label's key and text, or a function and a line.
#[derive(Clone, Message)]
struct Pair(#[prost(uint64, tag = "1")] u64, #[prost(uint64, tag = "2")] u64);

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Pair>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Pair>,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

/// Each column, by stack and label. What has no stack is there too, so that the totals are the trace's.
fn totals(findings: &Findings<'_>) -> BTreeMap<(Option<u32>, Option<u32>), [i64; 5]> {
    let (trace, mut totals) = (findings.trace, BTreeMap::<_, [i64; 5]>::new());
    let mut add = |[count, space]: [Option<usize>; 2], blocks: Vec<(Origin, usize)>, mut rest: usize| {
        let mut add_to = |key, column: Option<usize>, value: usize| {
            let row = totals.entry(key).or_default();
            column.into_iter().for_each(|at| row[at] = row[at].saturating_add_unsigned(value as u64));
        };
        for (Origin { stack, label, weight, .. }, size) in
            blocks.into_iter().filter(|(origin, _)| origin.stack.is_some() || trace.sites.stacks().is_empty())
        {
            add_to((stack, label), count, (weight / size.max(1)).max(1));
            add_to((stack, label), space, weight);
            rest = rest.saturating_sub(weight);
        }
        add_to((None, None), space, rest);
    };
    let all = trace.sites.origins().iter().map(|&origin| (origin, trace.events[origin.event as usize].size)).collect();
    let sizes = trace.events.iter().filter(|event| event.is_alloc).map(|event| event.size);
    add([Some(0), Some(1)], all, sizes.fold(0, usize::saturating_add));
    let peak = trace.peak_event + 1;
    for (columns, events) in
        [([None, Some(2)], peak), ([Some(3), Some(4)], trace.failure().map_or(peak, |failure| failure.event))]
    {
        let (blocks, live) = findings.places.live(events);
        add(columns, blocks, live);
    }
    totals.retain(|_, values| *values != [0; 5]);
    totals
}

/// Gzipped, as pprof writes them.
pub(super) fn write(all: &[Findings<'_>], to: impl Write) -> io::Result<()> {
    let (mut strings, mut functions, mut locations) = (Numbered::default(), Numbered::default(), Numbered::default());
    let mut string = |text: &str| u64::from(strings.add(text.to_string()));
    // The first string must be the empty one, and no id may be 0.
    string("");
    let sample_types = COLUMNS.iter().map(|(name, unit)| Pair(string(name), string(unit))).collect();
    let mut unknown = frames::Line::default();
    unknown.function = "(no call site)".into();
    let mut samples = Vec::new();
    for findings in all {
        for ((stack, label), values) in totals(findings) {
            let locate = |line: &frames::Line| {
                let name = if line.function.is_empty() { line.to_string() } else { line.function.clone() };
                // pprof takes what is between angle brackets for a template's arguments, and `<module>` for no name.
                let name = name
                    .strip_prefix('<')
                    .and_then(|name| name.strip_suffix('>'))
                    .map_or(name.clone(), |name| format!("[{name}]"));
                let function = functions.add((string(&name), string(&line.file)));
                u64::from(locations.add((u64::from(function) + 1, line.line))) + 1
            };
            let locations =
                stack.map_or(vec![&unknown], |stack| findings.places.lines(stack)).into_iter().map(locate).collect();
            let labels = label
                .map(|label| ("label", findings.trace.sites.label(label)))
                .into_iter()
                .chain([("trace", findings.trace.name())]);
            samples.push(Sample {
                locations,
                values: values.into(),
                labels: labels.map(|(key, text)| Pair(string(key), string(text))).collect(),
            });
        }
    }
    let profile = Profile {
        sample_types,
        samples,
        locations: (1..)
            .zip(locations.items())
            .map(|(id, &(function, line))| Location { id, lines: vec![Pair(function, line)] })
            .collect(),
        functions: (1..).zip(functions.items()).map(|(id, &(name, file))| Function { id, name, file }).collect(),
        strings: strings.items().into(),
    };
    let mut packed = flate2::write::GzEncoder::new(to, flate2::Compression::default());
    packed.write_all(&profile.encode_to_vec()).and_then(|()| packed.finish().map(drop))
}
