//! The keys that requests carry, in the order in which they come.
//!
//! Each request has its own copy of its key, as it would have in a server.

pub const MILLION: usize = 1_000_000;

/// Twelve bytes and up.
pub fn key(number: usize) -> String {
    format!("user:{number:07}")
}

pub fn distinct(count: usize) -> Vec<String> {
    (0..count).map(key).collect()
}

pub fn hot() -> Vec<String> {
    vec![key(0); 2048]
}

/// The `n`th of 10,000 keys comes with a frequency of 1/n.
pub fn zipf() -> Vec<String> {
    let mut total = 0.0;
    let add = |rank| {
        total += 1.0 / f64::from(rank);
        total
    };
    let cumulative: Vec<f64> = (1..=10_000).map(add).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let draw = |_| {
        let point = rng.f64() * total;
        key(cumulative.partition_point(|&sum| sum < point))
    };
    (0..1 << 17).map(draw).collect()
}

/// Each of a million keys once, in an order unlike that of [`distinct`].
pub fn shuffled_million() -> Vec<String> {
    let mut numbers: Vec<usize> = (0..MILLION).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers.into_iter().map(key).collect()
}
