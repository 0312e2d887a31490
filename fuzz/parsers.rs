//! Fuzzes the parser that the variable `PARSER` names: `trace`, `setting` or `handle`.
#![no_main]

#[path = "../src/bin/umpool/import_ur.rs"]
mod import_ur;
#[path = "../src/bin/umpool/properties.rs"]
mod properties;

static CHECK: std::sync::LazyLock<fn(&[u8]) -> bool> =
    std::sync::LazyLock::new(|| match std::env::var("PARSER").as_deref() {
        Ok("trace") => properties::trace,
        Ok("setting") => properties::setting,
        Ok("handle") => properties::handle,
        _ => panic!("set PARSER to trace, setting or handle"),
    });

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    CHECK(bytes);
});
