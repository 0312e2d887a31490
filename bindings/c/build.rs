//! Link options for the shared library.

use std::path::PathBuf;

/// The API promise keeps this number as it is.
const SONAME: &str = "libumpool.so.1";

fn main() {
    // Exiting threads and `fork` call back into the library, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,{SONAME}");
    // A program that links to the library in Cargo's folder then asks for that name there.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(folder) = out.ancestors().nth(3) {
        let _ = std::os::unix::fs::symlink("libumpool.so", folder.join(SONAME));
    }
}
