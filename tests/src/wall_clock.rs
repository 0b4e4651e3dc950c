//! A wall clock that a test can step, by libfaketime.

use std::{fs, path::PathBuf};

use crate::Daemon;

/// The wall clock of one node. Its monotonic clocks are left alone, as after a real step.
pub struct WallClock(PathBuf);

impl WallClock {
    /// Takes over a node's clock from its next start on.
    ///
    /// # Panics
    /// If libfaketime is not installed.
    pub fn of(node: &mut Daemon) -> Self {
        let clock = Self(node.config_path().with_extension("clock"));
        clock.set_hours(0);
        let arch = std::env::consts::ARCH;
        let library = format!("/usr/lib/{arch}-linux-gnu/faketime/libfaketimeMT.so.1");
        assert!(fs::exists(&library).unwrap(), "install libfaketime");
        node.set_env("LD_PRELOAD", library);
        node.set_env("FAKETIME_TIMESTAMP_FILE", clock.0.display());
        node.set_env("FAKETIME_NO_CACHE", 1);
        node.set_env("FAKETIME_DONT_FAKE_MONOTONIC", 1);
        clock
    }

    /// Sets the clock this many hours ahead of the true time.
    pub fn set_hours(&self, hours: i32) {
        let draft = self.0.with_extension("draft");
        fs::write(&draft, format!("{hours:+}h")).unwrap();
        fs::rename(&draft, &self.0).unwrap();
    }
}
