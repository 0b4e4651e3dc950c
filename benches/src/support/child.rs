//! Runs this program again in another role, for what needs a process of its own.

use std::io::{BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{LazyLock, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

const ROLE: &str = "BENCH_ROLE";

/// What a child does. It talks to its parent in lines of JSON.
pub struct Role {
    pub name: &'static str,
    pub run: fn(),
}

/// The lines from the parent. The child exits when its parent does, however that ends.
static INPUT: LazyLock<Mutex<Receiver<String>>> = LazyLock::new(|| {
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            sender.send(line).unwrap();
        }
        process::exit(0);
    });
    Mutex::new(receiver)
});

/// In a child, plays its role and exits.
pub fn run_if_asked(roles: &[Role]) {
    if let Ok(name) = std::env::var(ROLE) {
        (roles.iter().find(|role| role.name == name).unwrap().run)();
        process::exit(0);
    }
}

/// In a child, the parent's next message.
pub fn receive<T: DeserializeOwned>() -> T {
    serde_json::from_str(&INPUT.lock().unwrap().recv().unwrap()).unwrap()
}

/// In a child, sends the parent a message.
pub fn reply(message: impl Serialize) {
    println!("{}", serde_json::to_string(&message).unwrap());
}

/// A process that is killed when this is dropped.
pub struct Process(pub process::Child);

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if the process is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// This program in a [`Role`].
pub struct Child {
    output: BufReader<ChildStdout>,
    process: Process,
}

impl Child {
    /// Starts the child, and sends it its first message.
    pub fn spawn(role: &Role, message: impl Serialize) -> Self {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .env(ROLE, role.name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut child = Self {
            output: BufReader::new(process.stdout.take().unwrap()),
            process: Process(process),
        };
        child.send(message);
        child
    }

    pub fn send(&mut self, message: impl Serialize) {
        let line = serde_json::to_string(&message).unwrap();
        writeln!(self.process.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> T {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("a child process ended early")
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}
