//! A whole program on the `jemalloc` pool.

#[global_allocator]
static GLOBAL: umpool::GlobalPool = umpool::GlobalPool::new();

fn main() {
    let words = || (0..100_000).map(|number| number.to_string()).collect::<Vec<_>>();
    let lists = [(); 4].map(|()| std::thread::spawn(words)).map(|thread| thread.join());
    println!("{} lists are in {} blocks", lists.len(), GLOBAL.stats().live_blocks);
}
