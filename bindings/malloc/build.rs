//! Link options for the shared library.

fn main() {
    // It must never be unloaded, and its own calls to `malloc` must reach it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-Bsymbolic-functions,-soname,libumpool_malloc.so");
}
