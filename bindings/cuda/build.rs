//! Link options for the shared library.

fn main() {
    // It must never be unloaded, and the address that it takes of one of its calls must be its own.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-Bsymbolic,-soname,libumpool_cuda.so");
}
