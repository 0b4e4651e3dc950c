//! The application behind the gateways.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::SystemTime;

/// Answers each request with the request itself, its head in lower case.
pub struct Application {
    pub address: SocketAddr,
    served: Arc<AtomicUsize>,
}

impl Application {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let served = Arc::new(AtomicUsize::new(0));
        let count = Arc::clone(&served);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let count = Arc::clone(&count);
                thread::spawn(move || echo(&stream, &count));
            }
        });
        Self { address, served }
    }

    pub fn served(&self) -> usize {
        self.served.load(Relaxed)
    }
}

fn echo(mut stream: &TcpStream, count: &AtomicUsize) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        if reader.read_line(&mut request)? == 0 {
            return Ok(());
        }
    }
    request.make_ascii_lowercase();
    let length = request
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader
        .take(length.unwrap_or(0))
        .read_to_string(&mut request)?;
    count.fetch_add(1, Relaxed);
    let head = format!(
        "HTTP/1.1 200 OK\r\ndate: {}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        httpdate::fmt_http_date(SystemTime::now()),
        request.len()
    );
    stream.write_all((head + &request).as_bytes())
}
