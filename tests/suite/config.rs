//! Config files.

use crate::support::*;
use umpool::{Config, ErrorKind, PoolKind, PoolParams, ProviderKind, ProviderParams};

const BASE: &str = "[providers.gpu]\nkind = 'sim'\n\n[pools.main]\nprovider = 'gpu'\n";

#[test]
fn presets_are_valid_and_a_resolved_config_reads_back_the_same() {
    for name in ["host", "cuda", "opencl"] {
        let resolved = Config::parse(Config::preset(name).unwrap()).unwrap().to_string();
        assert_eq!(Config::parse(&resolved).unwrap().to_string(), resolved);
    }
    let pools = Config::parse(Config::preset("host").unwrap()).unwrap().open().unwrap();
    assert_eq!(
        pools.iter().map(|(name, pool)| (name, pool.kind())).collect::<Vec<_>>(),
        [("main", "jemalloc"), ("buckets", "disjoint")]
    );
}

#[test]
fn sizes_and_shares_in_any_spelling() {
    for (text, bytes) in
        [("67108864", 64 * MIB), ("'64M'", 64 * MIB), ("'64 mb'", 64 * MIB), ("'64MiB'", 64 * MIB), ("'25%'", 20 * GIB)]
    {
        let pool = Config::parse(&format!("{BASE}kind = 'PROXY'\nlimit = {text}")).unwrap().open_pool("main").unwrap();
        assert_eq!((pool.kind(), pool.stats().limit_bytes), ("proxy", Some(bytes)));
    }
}

#[test]
fn each_mistake_is_named_with_its_line() {
    for (tail, expected) in [
        ("limt = 1", "config:6: unknown key `limt`; did you mean `limit`?"),
        ("Kind = 'stream'", "config:6: unknown key `Kind`; did you mean `kind`?"),
        ("kind = 'streem'", "config:6: `kind`: \"streem\" is not known; did you mean `stream`?"),
        ("\ncapacity = 4", "config:7: `capacity` does not apply to kind stream; it is for disjoint"),
        ("limit = '20EiB'", "config:6: `limit`: \"20EiB\" is not a size"),
        ("limit = -1", "config:6: `limit`: -1 is not a size"),
        ("limit = 0.5", "config:6: `limit` must be a string"),
        ("limit = '101%'", "config:6: `limit` must be above 0% and at most 100%"),
        ("limit = 70GiB", "config:6: not valid TOML near \"70GiB\""),
        ("shared_limit = 'a'", "config:6: `shared_limit` is only for kind disjoint"),
        ("[pools.b]\nprovider = 'gpv'", "config:7: there is no provider `gpv`; did you mean `gpu`?"),
        ("[providers.b]\nknid = 'os'", "config:7: unknown key `knid`; did you mean `kind`?"),
        ("[providers.b]\nkind = 'cuda'\nmemory = 'fine'", "config:8: `memory` must be device, host or managed"),
        ("[providers.b]\nkind = 'cuda'\nwrite_combined = true", "config:8: `write_combined` applies only with"),
        ("[pool.b]", "config:6: unknown key `pool`; did you mean `pools`?"),
    ] {
        let error = Config::parse(&format!("{BASE}{tail}")).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().starts_with(expected), "{error}");
    }
    for (text, expected) in [("", "no pool"), ("version = 2", "`version` must be 1"), (&" ".repeat(2 * MIB), "1 MiB")] {
        assert!(Config::parse(text).unwrap_err().to_string().contains(expected));
    }
    assert!(Config::parse(&format!("a = {}", "[".repeat(100_000))).is_err());
}

/// Each key at 0, at 1, at its maximum and misspelt gives a working pool that shows the value, or an error that names it.
#[test]
fn no_setting_is_ignored() {
    let pools =
        PoolKind::ALL.iter().map(|&kind| (format!("{BASE}kind = '{kind}'\n"), PoolParams::new(kind).settings()));
    let providers = [ProviderKind::Os, ProviderKind::Sim]
        .map(|kind| (format!("[pools.main]\n[providers.it]\nkind = '{kind}'\n"), ProviderParams::new(kind).settings()));
    for (base, settings) in pools.chain(providers) {
        for (key, _) in settings {
            let mut seen = std::collections::HashSet::new();
            for value in ["0", "1", "4294967295", "9223372036854775807", "true", "false"] {
                match Config::parse(&format!("{base}{key} = {value}"))
                    .and_then(|config| Ok((config.open_pool("main")?, config)))
                {
                    Ok((pool, config)) => {
                        assert!(seen.insert(config.to_string()), "{key} = {value} changes nothing");
                        let freed = pool.alloc(100, 0).and_then(|block| unsafe { pool.free(block) });
                        assert!(freed.is_ok() || ["limit", "size"].contains(&key), "{key} = {value}");
                    }
                    Err(error) => assert!(error.to_string().contains(&format!("`{key}`")), "{key} = {value}: {error}"),
                }
            }
            assert!(
                Config::parse(&format!("{base}{key}x = 1"))
                    .unwrap_err()
                    .to_string()
                    .contains(&format!("did you mean `{key}`"))
            );
        }
    }
}

#[test]
fn files_as_editors_save_them_read_the_same() {
    let (folder, clean) = (tempfile::tempdir().unwrap(), Config::parse(BASE).unwrap().to_string());
    let utf16: Vec<u8> = format!("\u{feff}{BASE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{BASE}").into_bytes(),
        BASE.replace('\n', "  \r\n\r\n").into_bytes(),
        utf16,
        [BASE.as_bytes(), b"# caf\xe9"].concat(),
    ] {
        let path = folder.path().join("pools.toml");
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Config::from_path(&path).unwrap().to_string(), clean);
    }
    assert!(Config::from_path("/dev/zero").unwrap_err().to_string().contains("1 MiB"));
}

#[test]
fn pools_of_a_config_share_a_named_limit() {
    let pool = "kind = 'disjoint', shared_limit = 'both'";
    let text = format!(
        "shared_limits.both = '1MiB'\nproviders.gpu.kind = 'sim'\npools.a = {{ {pool} }}\npools.b = {{ {pool} }}"
    );
    let pools = Config::parse(&text).unwrap().open().unwrap();
    pools.iter().for_each(|(_, pool)| unsafe { pool.free(pool.alloc(MIB, 0).unwrap()) }.unwrap());
    assert_eq!(pools.stats().values().map(|stats| stats.held_bytes).collect::<Vec<_>>(), [MIB, 0]);
}

#[test]
fn a_failing_last_pool_closes_the_others() {
    let device = provider(ProviderKind::Sim);
    let weak = std::sync::Arc::downgrade(&device);
    umpool::register_provider_kind("watched", &[], move |_| Ok(weak.upgrade().unwrap())).unwrap();
    umpool::register_pool_kind("failing", &["code"], |_, settings| {
        Err(umpool::Error::native(ErrorKind::Native, "myOpen", settings["code"].to_size()? as i32, "MY_ERROR"))
    })
    .unwrap();
    let text = "providers.it.kind = 'watched'\npools.a.kind = 'stream'\npools.b = { kind = 'failing', code = 7 }";
    assert_eq!(
        Config::parse(text).unwrap().open().unwrap_err().to_string(),
        "config:3: pool `b`: myOpen: MY_ERROR (7)"
    );
    assert_eq!(std::sync::Arc::strong_count(&device), 1);
    assert!(Config::parse(&text.replace("code", "cod")).unwrap_err().to_string().contains("did you mean `code`"));
    assert!(umpool::register_provider_kind("cuda", &[], |_| unreachable!()).is_err());
}
