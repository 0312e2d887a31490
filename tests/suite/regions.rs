//! Fixed regions, files, and pools inside pools.

use crate::support::*;
use umpool::{Buffer, Config, ErrorKind, ProviderKind, ProviderParams, Region};

fn fixed(region: Region) -> std::sync::Arc<dyn umpool::Provider> {
    ProviderParams::new(ProviderKind::Fixed).region(region).build().unwrap()
}

#[test]
fn every_kind_fills_most_of_a_small_buffer_and_stays_inside_it() {
    for (params, size) in every_kind().flat_map(|params| [(params.clone(), 256 * KIB), (params, 4 * MIB)]) {
        let mut bytes = vec![0u8; size + 1];
        let (inside, start) = (bytes[1..].as_ptr_range(), std::ptr::NonNull::from(&mut bytes[1..]).cast());
        let pool = params.build(fixed(unsafe { Region::from_raw(start, size, None) }.unwrap())).unwrap();
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(1024, 0).ok()).collect();
        assert!(blocks.len() * 1024 >= size / 2, "{params:?} gave {} blocks of {size} bytes", blocks.len());
        assert!(blocks.iter().all(|block| inside.contains(&block.as_ptr().cast_const())));
        assert_eq!(kind_of(pool.alloc(1024, 0)), ErrorKind::OutOfMemory);
        blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
        pool.alloc(size / 2, 0).unwrap();
    }
}

#[test]
fn two_providers_on_one_region_share_its_room() {
    let region = umpool::nest(&on_os(stream_pool()), MIB).unwrap();
    let [first, second] = [region.clone(), region].map(fixed);
    let chunk = first.alloc(MIB, 16).unwrap();
    assert_eq!(kind_of(second.alloc(1, 16)), ErrorKind::OutOfMemory);
    unsafe { first.free(chunk, MIB) }.unwrap();
    assert_eq!(second.alloc(MIB, 16).unwrap(), chunk);
}

#[test]
fn a_config_nests_pools_in_any_order_but_not_in_a_circle() {
    let text = "providers.part = { kind = 'fixed', pool = 'outer', size = '16MiB' }\nproviders.gpu.kind = 'sim'\n\
                pools.inner.provider = 'part'\npools.outer.provider = 'gpu'";
    let pools = Config::parse(&Config::parse(text).unwrap().to_string()).unwrap().open().unwrap();
    assert_eq!((pools.get("inner").unwrap().kind(), pools.stats()["outer"].live_bytes), ("stream", 16 * MIB));
    for (from, to, expected) in [
        ("pool = 'outer'", "pool = 'inner'", "config:3: `inner` is nested in a circle"),
        (", size = '16MiB'", "", "config:1: `size` must be set"),
        ("'fixed'", "'sim'", "`pool` is only for kind fixed"),
    ] {
        let error = Config::parse(&text.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_file_grows_holds_what_is_written_and_serves_one_provider() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("heap");
    let config =
        Config::parse(&format!("providers.disk = {{ kind = 'file', path = {path:?} }}\npools.main.kind = 'proxy'"));
    let (config, length) = (config.unwrap(), || path.metadata().unwrap().len() as usize);
    let pool = config.open_pool("main").unwrap();
    assert_eq!((length(), kind_of(config.open())), (0, ErrorKind::Unavailable));
    let _kept = Buffer::from_slice(&pool, b"in the file").unwrap();
    (0..100).for_each(|_| drop(Buffer::<u8>::zeroed(&pool, MIB).unwrap()));
    assert!(std::fs::read(&path).unwrap().starts_with(b"in the file") && (MIB..2 * MIB).contains(&length()));
    assert_eq!(kind_of(pool.alloc(1 << 46, 0)), ErrorKind::OutOfMemory);
    let absent = ProviderParams::new(ProviderKind::File).path("/absent/heap".into()).build();
    assert_eq!(absent.err().unwrap().to_string(), "/absent/heap: open: ENOENT (2)");
}
