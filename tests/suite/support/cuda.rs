//! Streams, graphs and two kernels, straight on the driver.

use cudarc::driver::{CudaContext, result, sys};
use cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};
use std::ffi::{CString, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use umpool::Stream;

/// The device, for one test at a time: a capture or a device-wide wait in one would disturb another.
pub struct Gpu {
    pub context: Arc<CudaContext>,
    kernels: [usize; 2],
    wrong: u64,
    /// Whether to launch with programmatic dependent launch.
    pub overlaps_launches: bool,
}

pub struct Graph(sys::CUgraph, sys::CUgraphExec);

pub fn raw(stream: Stream) -> sys::CUstream {
    stream.as_raw().cast()
}

pub fn gpu() -> MutexGuard<'static, Gpu> {
    static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
    let mut gpu = GPU
        .get_or_init(|| Mutex::new(Gpu::new(CudaContext::new(0).unwrap())))
        .lock()
        .unwrap_or_else(|poisoned| poisoned.into_inner());
    gpu.context.bind_to_thread().unwrap();
    gpu.overlaps_launches = false;
    gpu.saw_wrong_data();
    gpu
}

/// A second context on the device, which becomes current.
pub fn private_context() -> Arc<CudaContext> {
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> i32;
    let mut handle = std::ptr::null_mut();
    unsafe {
        assert_eq!(sys::culib().get::<Create>(b"cuCtxCreate_v2").unwrap()(&mut handle, 0, 0), 0);
        CudaContext::from_raw_context(0, 0, handle).unwrap()
    }
}

impl Gpu {
    /// The kernels, loaded in this context.
    pub fn new(context: Arc<CudaContext>) -> Self {
        context.bind_to_thread().unwrap();
        let (major, minor) = context.compute_capability().unwrap();
        let options = CompileOptions { options: vec![format!("-arch=compute_{major}{minor}")], ..Default::default() };
        let ptx = CString::new(compile_ptx_with_opts(include_str!("kernels.cu"), options).unwrap().to_src()).unwrap();
        let module = unsafe { result::module::load_data(ptx.as_ptr().cast()) }.unwrap();
        let kernels = [c"fill", c"check"]
            .map(|name| unsafe { result::module::get_function(module, name.into()) }.unwrap() as usize);
        let gpu =
            Self { context, kernels, wrong: unsafe { result::malloc_sync(4) }.unwrap(), overlaps_launches: false };
        gpu.saw_wrong_data();
        gpu
    }

    fn launch(&self, kernel: usize, stream: Stream, block: NonNull<u8>, size: usize, value: u32, delay_ms: u32) {
        let words = size / 4;
        let mut arguments: [*const c_void; 5] = [
            (&raw const block).cast(),
            (&raw const words).cast(),
            (&raw const value).cast(),
            (&raw const delay_ms).cast(),
            (&raw const self.wrong).cast(),
        ];
        unsafe {
            let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
            attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            // A small grid leaves room for other streams to run alongside.
            let config = sys::CUlaunchConfig {
                gridDimX: 32,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: 256,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: raw(stream),
                attrs: &mut attribute,
                numAttrs: self.overlaps_launches as u32,
            };
            sys::cuLaunchKernelEx(&config, self.kernels[kernel] as _, arguments.as_mut_ptr().cast(), null_mut())
                .result()
                .unwrap();
        }
    }

    /// Queues a kernel that waits, and then sets each word.
    pub fn fill(&self, stream: Stream, block: NonNull<u8>, size: usize, value: u32, delay_ms: u32) {
        self.launch(0, stream, block, size, value, delay_ms);
    }

    /// Queues a kernel that waits, and then compares each word.
    pub fn check(&self, stream: Stream, block: NonNull<u8>, size: usize, value: u32, delay_ms: u32) {
        self.launch(1, stream, block, size, value, delay_ms);
    }

    /// Waits for the device, and says whether any check since the last call failed.
    pub fn saw_wrong_data(&self) -> bool {
        let mut wrong = [0u32];
        self.context.synchronize().unwrap();
        unsafe { result::memcpy_dtoh_sync(&mut wrong, self.wrong).and(result::memset_d8_sync(self.wrong, 0, 4)) }
            .unwrap();
        self.context.synchronize().unwrap();
        wrong[0] != 0
    }

    pub fn stream(&self) -> Stream {
        Stream::from_raw(result::stream::create(result::stream::StreamKind::NonBlocking).unwrap().cast())
    }

    pub fn destroy(&self, stream: Stream) {
        unsafe { result::stream::destroy(raw(stream)) }.unwrap();
    }

    pub fn begin_capture(&self, stream: Stream) {
        unsafe { result::stream::begin_capture(raw(stream), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) }
            .unwrap();
    }

    pub fn is_capturing(&self, stream: Stream) -> bool {
        unsafe { result::stream::is_capturing(raw(stream)) }.unwrap()
            != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    pub fn end_capture(&self, stream: Stream) -> Graph {
        let (graph, mut executable) = (unsafe { result::stream::end_capture(raw(stream)) }.unwrap(), null_mut());
        unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0) }.result().unwrap();
        Graph(graph, executable)
    }
}

impl Graph {
    pub fn launch(&self, stream: Stream) {
        unsafe { result::graph::launch(self.1, raw(stream)) }.unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        unsafe { result::graph::exec_destroy(self.1).and(result::graph::destroy(self.0)) }.unwrap();
    }
}
