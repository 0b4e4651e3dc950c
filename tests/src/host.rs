//! What the tests need from the machine: the binary, ports and patience.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant},
};

/// Long enough for a heavily loaded machine. A passing test never waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// The `driftgate` binary that cargo built along with the running test.
pub fn binary() -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    let path = test.ancestors().nth(2).expect("a profile directory");
    let path = path.join("driftgate");
    assert!(
        path.exists(),
        "{} is not built: run `cargo test --workspace`, adding `--test cli` to any `--test`",
        path.display()
    );
    path
}

/// A loopback port that is free for TCP and UDP, and that no other test is given while this
/// process lives, so a node can restart on it.
pub fn free_port() -> u16 {
    // Both ranges are below the ephemeral ports. A listener in the second reserves its twin.
    const FIRST: u16 = 12_000;
    const COUNT: u16 = 10_000;
    static RESERVED: Mutex<Vec<TcpListener>> = Mutex::new(Vec::new());

    let start = (std::process::id() * 97 % u32::from(COUNT)) as u16;
    let host = Ipv4Addr::LOCALHOST;
    let mut ports = (0..COUNT).map(|step| FIRST + (start + step) % COUNT);
    let free = ports.find_map(|port| {
        let reservation = TcpListener::bind((host, port + COUNT)).ok()?;
        let unused =
            TcpListener::bind((host, port)).is_ok() && UdpSocket::bind((host, port)).is_ok();
        unused.then_some((port, reservation))
    });
    let (port, reservation) = free.expect("a free port");
    RESERVED.lock().unwrap().push(reservation);
    port
}

/// A [`free_port`] on 127.0.0.1.
pub fn free_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, free_port()).into()
}

/// Polls `condition` until it holds, and panics with `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}
