//! What the fuzz targets share.

#[path = "../../crdt/tests/support/mod.rs"]
pub mod cluster;

/// One policy of each algorithm.
pub const POLICIES: [&str; 5] = [
    "limit = '30/s'",
    "limit = '30/min'; algorithm = 'fixed-window'",
    "limit = '30/min'; algorithm = 'sliding-window'",
    "limit = '30/s'; algorithm = 'leaky-bucket'; burst = 30",
    "limit = 30; algorithm = 'concurrency'",
];

/// Writes a target's first inputs into the directory that `FUZZ_CORPUS` names.
pub fn seed(inputs: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else {
        return;
    };
    for (number, input) in inputs.into_iter().enumerate() {
        let path = std::path::Path::new(&corpus).join(format!("seed-{number}"));
        std::fs::write(path, input).expect("the corpus can be written");
    }
}
