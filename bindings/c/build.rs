//! Link options for the shared library.

fn main() {
    // Exiting threads and `fork` call back into the library, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libumpool.so");
}
