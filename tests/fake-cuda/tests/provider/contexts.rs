//! Second and green contexts on one device.

use crate::fake::*;
use umpool::{Client, MemoryKind, OwnerStreamReuse, Stream};

const SIZE: usize = 8 * MIB;

#[test]
fn each_context_has_default_streams_of_its_own() {
    on_fake(1, 1, || {
        let (contexts, legacy) = ([primary(0), second(0), green(0)], Stream::from_raw(1 as _));
        let cases = [(Stream::DEFAULT, false), (Stream::DEFAULT, true), (legacy, true), (Stream::PER_THREAD, false)];
        for (params, (handle, attach)) in every_kind().flat_map(|params| cases.map(|case| (params.clone(), case))) {
            let (pool, contexts) = (open(params, 0), &contexts[..if handle == Stream::PER_THREAD { 2 } else { 3 }]);
            for &context in contexts.iter().step_by(2).filter(|_| attach) {
                within(context, || unsafe { pool.attach(handle, None) }.unwrap());
            }
            for &context in contexts.iter().cycle().take(9) {
                within(context, || unsafe {
                    let block = pool.alloc_async(SIZE, 0, handle).unwrap();
                    assert!(is_ordered(block, SIZE, handle) && launch(handle, block, SIZE), "{pool:?}");
                    pool.free_async(block, handle).unwrap();
                });
            }
            assert_empties(&pool);
        }
    });
}

#[test]
fn a_thread_with_no_context_gets_the_pools_default_stream() {
    on_fake(2, 1, || {
        let pool = open(stream_pool(), 1);
        let block = unsafe { pool.alloc_async(SIZE, 0, Stream::DEFAULT) }.unwrap();
        assert!(within(primary(1), || launch(Stream::DEFAULT, block, SIZE)));
        unsafe { pool.free_async(block, Stream::DEFAULT) }.unwrap();
        assert!(!is_pending(pool.alloc(SIZE, 0).unwrap(), SIZE) && is_pending(block, SIZE));
        pool.trim(0).unwrap();
    });
}

#[test]
fn the_per_thread_stream_of_a_green_context_is_refused_by_name() {
    on_fake(1, 1, || {
        let pool = open(stream_pool(), 0);
        let error = within(green(0), || unsafe { pool.alloc_async(SIZE, 0, Stream::PER_THREAD) }).unwrap_err();
        assert!(error.to_string().starts_with("the current context has no per-thread stream"), "{error}");
    });
}

#[test]
fn clearing_covers_every_context_that_the_pool_has_seen_and_green_ones_unseen() {
    on_fake(1, 1, || {
        let (seen, client) = (second(0), Client::new());
        let [own, other] = [(); 2].map(|()| stream(primary(0), false));
        for (params, &reuse) in
            every_kind().flat_map(|params| OwnerStreamReuse::ALL.iter().map(move |reuse| (params.clone(), reuse)))
        {
            let pool = open(params.owner_stream_reuse(reuse), 0);
            within(seen, || {
                unsafe { pool.free_owned(pool.alloc_owned(1, 0, Stream::DEFAULT, client).unwrap()) }.unwrap()
            });
            for reader in [seen, green(0)].map(|context| stream(context, false)) {
                for taker in [own, other] {
                    let block = unsafe { pool.alloc_owned(SIZE, 0, taker, client) }.unwrap();
                    assert!(is_ordered(block, SIZE, taker) && launch(reader, block, SIZE));
                    unsafe { pool.free_owned(block) }.unwrap();
                }
                assert_empties(&pool);
            }
        }
    });
}

#[test]
fn a_pool_outlives_the_contexts_that_have_used_it() {
    on_fake(1, 1, || {
        let own = stream(primary(0), false);
        for (params, make) in every_kind().flat_map(|params| [second, green].map(|make| (params.clone(), make))) {
            let (pool, context) = (open(params.owner_stream_reuse(OwnerStreamReuse::WhenDone), 0), make(0));
            within(context, || unsafe {
                let blocks = [
                    pool.alloc_async(SIZE, 0, Stream::DEFAULT),
                    pool.alloc_owned(SIZE, 0, Stream::DEFAULT, Client::new()),
                ];
                let [ordered, owned] = blocks.map(Result::unwrap);
                assert!(launch(Stream::DEFAULT, ordered, SIZE) && launch(Stream::DEFAULT, owned, SIZE));
                pool.free_owned(owned).unwrap();
                pool.free_owned(pool.alloc_owned(4 * SIZE, 0, own, Client::new()).unwrap()).unwrap();
                pool.free_async(ordered, Stream::DEFAULT).unwrap();
            });
            destroy(context);
            let block = unsafe { pool.alloc_async(SIZE, 0, own) }.unwrap();
            assert!(is_ordered(block, SIZE, own));
            unsafe { pool.free_async(block, own) }.unwrap();
            assert_empties(&pool);
        }
    });
}

#[test]
fn memory_that_the_host_can_touch_waits_for_every_device_and_does_not_pile_up() {
    on_fake(2, 1, || {
        let ([own, far], client) = ([0, 1].map(|device| stream(primary(device), false)), Client::new());
        for (params, memory) in every_kind()
            .flat_map(|params| [MemoryKind::Host, MemoryKind::Managed].map(|memory| (params.clone(), memory)))
        {
            let pool = open_on(params, 0, memory);
            for _ in 0..100 {
                let block = unsafe { pool.alloc_owned(64 * MIB, 0, own, client) }.unwrap();
                assert!(!is_pending(block, 64 * MIB) && launch(far, block, 64 * MIB));
                unsafe { pool.free_owned(block) }.unwrap();
            }
            assert!(pool.stats().peak_held_bytes < 1200 * MIB, "{pool:?}: {:?}", pool.stats());
            assert_empties(&pool);
        }
    });
}
