//! Modules, which take memory, and kernels, which touch none.

use crate::*;

const MODULE_BYTES: usize = 64 << 20;

calls! {
    fn cuModuleLoadData(driver, out: Out<'_, Handle>) {
        let context = driver.contexts.current()?;
        put(out, driver.memory.add_chunk(MODULE_BYTES, Some(driver.contexts.device_of(context)?), Some(context))?)
    }

    fn cuModuleGetFunction(driver, out: Out<'_, Handle>) {
        put(out, driver.new_handle())
    }

    fn cuLaunchKernel(driver, _kernel: Handle, _a: u32, _b: u32, _c: u32, _d: u32, _e: u32, _f: u32, _shared: u32, stream: Handle) {
        driver.eager_stream(stream).map(|stream| _ = driver.launch(stream, 0..0))
    }
}
