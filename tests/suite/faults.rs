//! Failing providers and drivers.

use crate::support::sweep::*;
use crate::support::*;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use umpool::sim::{FAULT_CODE, Sim};
use umpool::{ErrorKind, Limit, OwnerStreamReuse, Pool, PoolKind, ProviderKind, ProviderParams, Scope};
use umpool_providers::faults::with_fault;

#[test]
fn any_one_provider_call_may_fail() {
    let pools = every_kind().chain([stream_pool().pages(false), stream_pool().cross_stream_wait(false)]);
    let sooner = [OwnerStreamReuse::WhenDone, OwnerStreamReuse::Wait];
    let pools =
        pools.chain(every_kind().flat_map(|params| sooner.map(|reuse| params.clone().owner_stream_reuse(reuse))));
    for (params, kind) in
        pools.flat_map(|params| [(params.clone(), ErrorKind::Native), (params, ErrorKind::OutOfMemory)])
    {
        for skip in 0.. {
            let device = provider(ProviderKind::Sim);
            let (sim, streams) = (Sim::of(&*device).unwrap(), [1, 2].map(sim_stream));
            sim.fail_call(skip, kind);
            let pool = again(FAULT_CODE, || params.build(device.clone()));
            assert_eq!(exercise(&pool, streams, FAULT_CODE, |stream, block| _ = sim.launch(stream, block, 1)), 1);
            let scope = Scope::new();
            again(FAULT_CODE, || unsafe { pool.begin_capture(streams[1], &scope) });
            sim.begin_capture(&streams[1..]);
            let captured = again(FAULT_CODE, || unsafe { pool.alloc_async(MIB, 0, streams[1]) });
            again(FAULT_CODE, || unsafe { pool.free_async(captured, streams[1]) });
            drop((sim.end_capture(streams[1]), scope));
            again(FAULT_CODE, || pool.end_capture(streams[1]));
            drop(pool);
            let usage = sim.usage();
            assert_eq!(
                (usage.used_bytes, usage.reserved_bytes, usage.events, sim.violations()),
                (0, 0, 0, vec![]),
                "{params:?}, call {skip}"
            );
            if usage.calls <= skip {
                assert!(skip > 20);
                break;
            }
        }
    }
}

#[test]
#[ignore = "needs OpenCL"]
fn any_one_opencl_call_may_fail() {
    let queues: &[&str] = &["clCreateCommandQueueWithProperties", "clRetainCommandQueue"];
    let events: &[&str] = &["clEnqueueMarkerWithWaitList", "clEnqueueBarrierWithWaitList"];
    let pairs = [(&["clSVMAlloc"][..], "clSVMFree"), (queues, "clReleaseCommandQueue"), (events, "clReleaseEvent")];
    // Providers share the context, which takes long to make on a GPU.
    let _context = umpool::DriverContext::opencl(&[opencl_device()]).unwrap();
    sweep(ProviderParams::new(ProviderKind::OpenCl).device(opencl_device()), &stream_pool(), -30, &pairs);
}

#[test]
#[ignore = "needs OpenCL"]
fn a_refused_opencl_queue_keeps_its_code_and_a_null_one_is_an_error() {
    let params = ProviderParams::new(ProviderKind::OpenCl).device(opencl_device());
    let device = params.build().unwrap();
    for (code, text) in [(-30, "clCreateCommandQueueWithProperties: CL_INVALID_VALUE (-30)"), (0, "null")] {
        with_fault(0, code, || assert!(device.streams().unwrap().create().err().unwrap().to_string().contains(text)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn any_one_gpu_driver_call_may_fail() {
    #[cfg(feature = "cuda")]
    let _turn = cuda::gpu();
    sweep_cuda();
    let device = provider(ProviderKind::Cuda);
    let error = device.alloc(1 << 40, 256).unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string().as_str()),
        (ErrorKind::OutOfMemory, "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY (2)")
    );
}

#[test]
fn frees_succeed_while_the_provider_refuses_everything() {
    for params in every_kind() {
        let (pool, mut rng) = (on_sim(params), fastrand::Rng::with_seed(1));
        let blocks: Vec<_> = (0..3000).map(|_| pool.alloc(any_size(&mut rng, 22), 0).unwrap()).collect();
        sim(&pool).refuse(true);
        blocks.into_iter().for_each(|block| unsafe { pool.free(block) }.unwrap());
        let error = pool.alloc(10 * GIB, 0).unwrap_err();
        assert_eq!((error.kind(), error.native_code(), pool.stats().held_bytes), (ErrorKind::OutOfMemory, Some(2), 0));
    }
}

#[test]
fn a_refusal_is_met_by_trimming_and_other_errors_pass_through() {
    for params in
        every_kind().map(|params| if params.kind() == PoolKind::Stream { params.pages(false) } else { params })
    {
        let pool = params.build(ProviderParams::new(ProviderKind::Sim).size(64 * MIB).build().unwrap()).unwrap();
        [(); 4]
            .map(|()| pool.alloc(MIB, 0).unwrap())
            .into_iter()
            .for_each(|block| unsafe { pool.free(block) }.unwrap());
        unsafe { pool.free(pool.alloc(62 * MIB, 0).unwrap()) }.unwrap();
        pool.trim(0).unwrap();
        sim(&pool).fail_call(0, ErrorKind::Native);
        assert_eq!(pool.alloc(MIB, 0).unwrap_err().to_string(), "simAlloc: SIM_ERROR_INJECTED (999)");
    }
}

#[test]
fn a_handler_may_free_blocks_before_the_error() {
    for params in every_kind() {
        let pool = on_sim(params.limit(Limit::Bytes(16 * MIB)));
        let (spare, weak) = (Mutex::new(Some(pool.alloc(12 * MIB, 0).unwrap().addr())), Arc::downgrade(&pool));
        let handler = move |state: &umpool::OutOfMemory| {
            let pool = weak.upgrade().unwrap();
            assert_eq!((state.requested_bytes, state.live_bytes), (12 * MIB, 12 * MIB));
            assert!(pool.alloc(12 * MIB, 0).is_err());
            spare
                .lock()
                .unwrap()
                .take()
                .inspect(|&spare| unsafe { pool.free(std::ptr::NonNull::with_exposed_provenance(spare)) }.unwrap());
        };
        pool.on_out_of_memory(Arc::new(handler)).unwrap();
        pool.alloc(12 * MIB, 0).unwrap();
        let text = pool.alloc(12 * MIB, 0).unwrap_err().to_string();
        assert!(
            text.contains("asked for 12.00 MiB, with 12.00 MiB live") && text.contains("a limit of 16.00 MiB"),
            "{text}"
        );
    }
}

#[test]
fn a_provider_that_calls_back_into_its_pool_gets_an_error_or_a_correct_call() {
    thread_local!(static IS_INSIDE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    for params in every_kind() {
        let (opened, outcomes) = (Arc::new(OnceLock::<Weak<dyn Pool>>::new()), Arc::new(Mutex::new(Vec::new())));
        let (shared, seen) = (opened.clone(), outcomes.clone());
        let call_back = move |_: &str, _| {
            let Some(pool) = shared.get().and_then(Weak::upgrade).filter(|_| !IS_INSIDE.replace(true)) else { return };
            let stream = sim_stream(1);
            let mut results = vec![pool.trim(0), pool.set_limit(None)];
            for size in [100, MIB] {
                results.push(pool.alloc(size, 0).and_then(|block| unsafe { pool.free(block) }));
                results.push(unsafe { pool.alloc_async(size, 0, stream).and_then(|block| pool.free(block)) });
            }
            pool.reset_peaks();
            assert!(pool.live_blocks().len() <= pool.stats().live_blocks && pool.block_at(1).is_none());
            seen.lock().unwrap().extend(results.into_iter().map(|result| result.map_err(|error| error.to_string())));
            IS_INSIDE.set(false);
        };
        let pool = params.build(wrapped::hooked(provider(ProviderKind::Sim), call_back)).unwrap();
        opened.set(Arc::downgrade(&pool)).unwrap();
        // The first round runs before the locks are biased to this thread, and the second after.
        for _ in 0..2 {
            exercise(&pool, [1, 2].map(sim_stream), 0, |_, _| ());
            (0..200).for_each(|_| unsafe { pool.free(pool.alloc(100, 0).unwrap()) }.unwrap());
        }
        // A free that was refused has left its block live.
        IS_INSIDE.set(true);
        pool.live_blocks().iter().for_each(|block| unsafe { pool.free(at(block.address)) }.unwrap());
        pool.trim(0).unwrap();
        IS_INSIDE.set(false);
        let (outcomes, refusal) = (outcomes.lock().unwrap(), "a provider cannot call the pool that is calling it");
        assert!(outcomes.iter().all(|outcome| outcome.is_ok() || outcome == &Err(refusal.into())), "{outcomes:?}");
        assert!(outcomes.iter().any(Result::is_ok) && outcomes.iter().any(Result::is_err), "{pool:?}");
        assert_eq!(pool.stats().held_bytes, 0);
    }
}
