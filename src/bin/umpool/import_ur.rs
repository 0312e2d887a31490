//! `import-ur`: from Unified Runtime's pool setting, `UR_L0_USM_ALLOCATOR`, to a config file.
//!
//! The setting is `[enable][;[shared limit][;[type:][max poolable size][,[capacity][,slab minimum]]]...]`.
//!
//! Unified Runtime goes by position alone, and silently ignores a number that it cannot read. Here, what makes sense
//! in another place is ignored with a warning, and all else is an error.

use umpool::{Config, Error, Result, Value};
use umpool_providers::settings::{Codec, Size, suggest};

const MAX_BYTES: usize = 4096;
const KEYS: [&str; 3] = ["max_poolable_size", "capacity", "slab_min_size"];
/// Each memory type, its CUDA counterpart, and Unified Runtime's defaults for `KEYS`.
const TYPES: [(&str, &str, [usize; 3]); 4] = [
    ("host", "host", [2 << 20, 4, 64 << 10]),
    ("device", "device", [4 << 20, 4, 64 << 10]),
    ("shared", "managed", [0, 0, 2 << 20]),
    ("read_only_shared", "managed", [4 << 20, 4, 2 << 20]),
];

/// `None` for a field that keeps the default.
fn size(field: &str, warn: &mut dyn FnMut(&str)) -> Result<Option<usize>> {
    let digits = field.strip_suffix(['k', 'm', 'g', 'K', 'M', 'G']).unwrap_or(field);
    let size = Some(field.trim()).filter(|field| !field.is_empty()).map(umpool::parse_size).transpose()?;
    let is_read = digits.bytes().all(|byte| byte.is_ascii_digit());
    if size.is_some() && !is_read {
        warn(&format!("{field:?} is ignored, as in Unified Runtime, which reads only digits and then K, M or G"));
    }
    Ok(size.filter(|_| is_read))
}

fn apply(part: &str, limits: &mut [[usize; 3]; 4], warn: &mut dyn FnMut(&str)) -> Result<()> {
    let (name, fields) = part.split_once(':').map_or((None, part), |(name, fields)| (Some(name.trim()), fields));
    let is_chosen = |known: &str| name.is_none_or(|name| name.eq_ignore_ascii_case(known));
    if let Some(name) = name.filter(|_| !TYPES.iter().any(|(known, ..)| is_chosen(known))) {
        return Err(Error::input(format!(
            "{name:?} is not a memory type; {}",
            suggest(name, TYPES.map(|known| known.0))
        )));
    }
    if name.is_some() && !TYPES.iter().any(|(known, ..)| part.starts_with(&format!("{known}:"))) {
        warn("Unified Runtime knows a memory type only in lower case and without spaces, and would misread this");
    }
    let sizes = fields.split(',').map(|field| size(field, warn)).collect::<Result<Vec<_>>>()?;
    if sizes.iter().skip(KEYS.len()).any(Option::is_some) {
        return Err(Error::input("there are at most three numbers: max poolable size, capacity and slab minimum"));
    }
    for (limits, _) in limits.iter_mut().zip(TYPES).filter(|(_, (known, ..))| is_chosen(known)) {
        limits.iter_mut().zip(&sizes).for_each(|(limit, size)| *limit = size.unwrap_or(*limit));
    }
    Ok(())
}

/// Gives the config, and warnings.
pub fn convert(setting: &str) -> Result<(String, Vec<String>)> {
    if setting.len() > MAX_BYTES {
        return Err(Error::input("the setting may be at most 4096 bytes long"));
    }
    // A whole line from a shell script is as good as its value.
    let setting = setting.rsplit('=').next().unwrap_or_default().trim().trim_matches(['"', '\'']);
    let (mut is_enabled, mut shared_limit, mut limits) = (true, None, TYPES.map(|known| known.2));
    let mut warnings = Vec::new();
    for (index, part) in setting.split(';').enumerate() {
        let warn = &mut |why: &str| warnings.push(format!("part {}, {part:?}: {why}", index + 1));
        let applied = match index {
            0 | 1 if part.contains([':', ',']) => apply(part, &mut limits.clone(), &mut |_| ()).map(|()| {
                warn("it is ignored, as in Unified Runtime, which takes limits only from the third part on, as in ;;host:1M")
            }),
            0 => size(part, warn).map(|flag| is_enabled = flag != Some(0)),
            1 => size(part, warn).map(|size| shared_limit = size),
            _ => apply(part, &mut limits, warn),
        };
        applied.map_err(|error| error.context(format_args!("part {}, {part:?}", index + 1)))?;
    }

    let mut text = format!("# From Unified Runtime's setting \"{}\".\nversion = 1\n", setting.escape_debug());
    let shared_limit = shared_limit.filter(|_| is_enabled).map(|size| Size::show(&size));
    text.extend(
        shared_limit
            .iter()
            .map(|size| format!("\n# Caps the empty slabs of all pools.\n[shared_limits]\nall = {size}\n")),
    );
    for ((name, memory, _), [poolable, capacity, slab]) in TYPES.into_iter().zip(limits) {
        text += &format!(
            "\n[providers.{name}]\nkind = \"cuda\"\nmemory = \"{memory}\"\n\n[pools.{name}]\nprovider = \"{name}\"\n"
        );
        text += if is_enabled { "kind = \"disjoint\"\n" } else { "kind = \"proxy\"\n" };
        // With no minimum, a slab is as large as its bucket.
        let values =
            [Size::show(&poolable), Value::Integer(capacity.min(u32::MAX as usize) as i64), Size::show(&slab.max(1))];
        text.extend(KEYS.iter().zip(values).filter(|_| is_enabled).map(|(key, value)| format!("{key} = {value}\n")));
        text.extend((is_enabled && name != "host").then_some("min_bucket_size = 512\n"));
        text.extend(shared_limit.iter().map(|_| "shared_limit = \"all\"\n"));
    }
    Config::parse(&text)
        .map(|_| (text, warnings))
        .map_err(|error| error.context("the setting gives a config that umpool refuses"))
}
