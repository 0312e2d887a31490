//! No call of the pool spoils a capture that it can know of.

use crate::fake::*;
use std::sync::Arc;
use umpool::{Client, OwnerStreamReuse, Pool, Scope, Stream};

/// Grows the pool on two streams of a client, which leaves memory to be cleared.
fn grow(pool: &Arc<dyn Pool>, streams: [Stream; 2]) {
    let client = Client::new();
    for (size, stream) in (1..8).map(|step| step * 16 * MIB).zip(streams.into_iter().cycle()) {
        unsafe { pool.free_owned(pool.alloc_owned(size, 0, stream, client).unwrap()) }.unwrap();
    }
}

#[test]
fn by_default_a_client_grows_beside_a_capture_that_nobody_announced() {
    on_fake(1, 1, || {
        for (params, is_blocking) in every_kind().flat_map(|params| [(params.clone(), false), (params, true)]) {
            let (pool, [captured, other]) =
                (open(params, 0), [is_blocking, false].map(|flag| stream(primary(0), flag)));
            assert!(capture(captured, || grow(&pool, [Stream::DEFAULT, other])).is_some(), "{pool:?}");
            assert_empties(&pool);
        }
    });
}

#[test]
fn an_announced_capture_in_any_context_that_can_reach_a_pool_keeps_it_from_clearing() {
    on_fake(2, 2, || {
        let streams = [(); 2].map(|()| stream(primary(0), false));
        for (device, context) in [(0, primary(0)), (0, second(0)), (0, green(0)), (1, primary(1))] {
            let (told, captured) = (open(stream_pool(), device), stream(context, false));
            for &reuse in OwnerStreamReuse::ALL {
                let pool = open(stream_pool().owner_stream_reuse(reuse), 0);
                unsafe { told.begin_capture(captured, &Scope::new()) }.unwrap();
                let graph = capture(captured, || {
                    grow(&pool, streams);
                    pool.trim(0).unwrap();
                });
                told.end_capture(captured).unwrap();
                assert!(graph.is_some() && pool.stats().held_bytes > 0);
                assert_empties(&pool);
            }
        }
    });
}

#[test]
fn a_trim_spares_a_blocking_streams_capture_and_clears_nothing_if_it_spoils_another() {
    on_fake(1, 1, || {
        for is_blocking in [true, false] {
            let (pool, [captured, own]) =
                (open(stream_pool(), 0), [is_blocking, false].map(|flag| stream(primary(0), flag)));
            let block = unsafe { pool.alloc_owned(2 * MIB, 0, own, Client::new()) }.unwrap();
            assert!(launch(own, block, MIB) && unsafe { pool.free_owned(block) }.is_ok());
            let graph = capture(captured, || assert_eq!(pool.trim(0).is_ok(), is_blocking));
            assert_eq!((graph.is_some(), pool.stats().held_bytes), (is_blocking, 2 * MIB));
            assert_empties(&pool);
        }
    });
}

#[test]
fn a_graph_of_any_context_keeps_its_memory_until_it_is_destroyed() {
    on_fake(1, 1, || {
        for (params, context) in every_kind().flat_map(|params| [primary, second].map(|make| (params.clone(), make(0))))
        {
            let pool = open(params, 0);
            let temporary = || unsafe {
                pool.free_async(pool.alloc_async(MIB, 0, Stream::PER_THREAD).unwrap(), Stream::PER_THREAD)
            };
            let graph = within(context, || capture(Stream::PER_THREAD, || temporary().unwrap())).unwrap();
            pool.trim(0).unwrap();
            assert!(pool.stats().held_bytes >= MIB && call!(cuGraphDestroy(graph)) == 0);
            assert_empties(&pool);
        }
    });
}

/// The machine's number of devices only tells the cases apart.
#[test]
fn an_old_nccl_gets_one_warning_that_names_the_setting() {
    let cases = [(22705, None, true, 1), (22803, None, true, 0), (22705, Some("0"), true, 0), (22705, None, false, 0)];
    for (case, (version, setting, pages, warnings)) in (1..).zip(cases) {
        on_fake(case, 1, || {
            let folder = tempfile::tempdir().unwrap();
            let (source, library) = (folder.path().join("nccl.c"), folder.path().join("nccl.so"));
            std::fs::write(&source, format!("int ncclGetVersion(int *out) {{ *out = {version}; return 0; }}")).unwrap();
            let mut compiler = std::process::Command::new("cc");
            assert!(
                compiler
                    .args(["-shared", "-Wl,-soname,libnccl.so.2", "-o"])
                    .args([&library, &source])
                    .status()
                    .unwrap()
                    .success()
            );
            let _loaded = unsafe { libloading::Library::new(&library) }.unwrap();
            setting.inspect(|value| unsafe { std::env::set_var("NCCL_GRAPH_REGISTER", value) });

            let (pool, captured) = (open(stream_pool().pages(pages), 0), stream(primary(0), false));
            for _ in 0..2 {
                let temporary = || unsafe { pool.free_async(pool.alloc_async(MIB, 0, captured).unwrap(), captured) };
                capture(captured, || temporary().unwrap()).unwrap();
            }
            let logged = logged();
            assert_eq!(logged.len(), warnings);
            assert!(logged.iter().all(|text| text.contains("NCCL 2.27.5") && text.contains("NCCL_GRAPH_REGISTER=0")));
        });
    }
}
