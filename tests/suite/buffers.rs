//! Owned buffers, and attempts to misuse them from safe code.

use crate::support::*;
use std::sync::Arc;
use umpool::{Buffer, Context, ErrorKind, Platform, ProviderKind};

#[test]
fn a_buffer_outlives_everything_that_made_it() {
    let context = Context::new(&Platform::new(ProviderKind::Os).unwrap(), &[0]).unwrap();
    let original = context.host_pool().unwrap();
    let (clone, provider) = (original.clone(), Arc::downgrade(original.provider()));
    let mut buffer = Buffer::from_slice(&clone, &[1u64, 2]).unwrap();
    drop((context, original, clone));
    buffer.map().unwrap()[1] = 5;
    assert_eq!((buffer.to_vec().unwrap(), provider.strong_count()), (vec![1, 5], 1));
    drop(buffer);
    assert_eq!(provider.strong_count(), 0);
}

#[test]
fn device_memory_is_never_a_slice() {
    let mut buffer = Buffer::<u8>::zeroed(&on_sim(stream_pool()), 64).unwrap();
    assert_eq!(buffer.map().err().unwrap().kind(), ErrorKind::Unsupported);
    assert_eq!(kind_of(buffer.to_vec()), ErrorKind::Unsupported);
}

#[test]
fn ranges_lengths_and_alignments_are_checked() {
    for pool in every_kind().map(on_os) {
        let mut buffer = Buffer::<u32>::zeroed_aligned(&pool, 4, 8192).unwrap();
        assert_eq!(buffer.as_ptr().addr().get() % 8192, 0);
        assert!(
            buffer.write(3, &[1, 2]).is_err()
                && buffer.write(usize::MAX, &[1]).is_err()
                && buffer.read(5, &mut []).is_err()
        );
        assert!(
            Buffer::<u64>::zeroed(&pool, usize::MAX / 4).is_err()
                && Buffer::<u64>::zeroed_aligned(&pool, 1, 3).is_err()
        );
        assert_eq!(Buffer::<u16>::from_slice(&pool, &[]).unwrap().to_vec().unwrap().len(), 0);
        assert_eq!(Buffer::<()>::from_slice(&pool, &[(); 3]).unwrap().map().unwrap().len(), 3);
        std::mem::forget(buffer.map().unwrap());
        drop(buffer);
        assert_eq!(pool.stats().live_blocks, 0);
    }
}
