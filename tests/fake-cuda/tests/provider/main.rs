//! The real CUDA provider, on the fake driver.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each test owns the blocks and streams that it passes")]

#[macro_use]
mod fake;

mod captures;
mod contexts;
mod interop;
mod moving;
mod peers;
#[path = "../../../suite/support/sweep.rs"]
mod sweep;

use fake::*;

/// The other tests would prove nothing on a driver that lets anything pass.
#[test]
fn the_fake_enforces_its_rules() {
    on_fake(2, 1, || {
        let (pool, [near, far]) = (open(stream_pool(), 0), [0, 1].map(|device| stream(primary(device), false)));
        let block = pool.alloc(MIB, 0).unwrap();
        assert!(launch(near, block, MIB) && !launch(far, block, MIB));
        assert_eq!(call!(cuCtxSynchronize()), 201);
        assert!(capture(near, || assert_eq!(within(primary(0), || call!(cuCtxSynchronize())), 900)).is_none());

        let gone = second(0);
        let event: usize = within(gone, || get!(|out| cuEventCreate(out, 0)));
        assert_eq!(call!(cuEventRecord(event, near.as_raw())), 400);
        destroy(gone);
        call!(cuEventQuery(event));
        assert_eq!(violations(), "a dead event is used");

        unsafe { pool.free(block) }.unwrap();
        assert!(pool.trim(0).is_err() && violations().contains("released under pending work"));
        within(primary(0), || call!(cuCtxSynchronize()));
    });
}

#[test]
fn any_one_driver_call_may_fail() {
    on_fake(2, 2, || {
        primary(1);
        sweep::sweep_cuda();
    });
}
