//! Calls that a program may look up, and that the fake refuses.

macro_rules! refuse {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            crate::NOT_SUPPORTED
        }
    )+};
}

refuse! {
    cuMemPrefetchAsync cuMemAdvise cuMemExportToShareableHandle cuMemImportFromShareableHandle
    cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle cuDeviceGetUuid_v2
}
