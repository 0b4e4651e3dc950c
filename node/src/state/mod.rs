//! The state file, which carries long quotas over a restart of every node.

mod format;

use std::{
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, BufWriter, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{error, info, warn};

use self::format::{Damage, Writer};
use crate::{Error, clock, core::Core, status::Cause};

/// How often a busy node saves, unless its table is so large that this would cost too much.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);

/// The pause after a save, as a multiple of the time that it took.
const REST_FACTOR: u32 = 30;

/// How often a node that admits nothing saves, for the sake of refunds and resets.
const QUIET_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct StateFile {
    path: PathBuf,
    core: Arc<Core>,
    /// The lock that keeps other nodes out. Held during a save, and `None` after the last one.
    lock: Mutex<Option<File>>,
    set_aside: Option<String>,
    unsaved: Mutex<Option<String>>,
}

impl StateFile {
    /// Takes the file for this node, and loads it into the table.
    pub(crate) fn open(path: &Path, core: Arc<Core>) -> Result<Self, Error> {
        let mut file = Self {
            path: path.to_owned(),
            core,
            lock: Mutex::default(),
            set_aside: None,
            unsaved: Mutex::default(),
        };
        let opened = file.take_lock().and_then(|()| file.load());
        opened.map_err(|source| Error::StateFile {
            path: path.to_owned(),
            source,
        })?;
        Ok(file)
    }

    fn take_lock(&mut self) -> io::Result<()> {
        let lock = private().create(true).open(self.sibling("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another node is using it"),
            TryLockError::Error(error) => error,
        })?;
        *self.lock.get_mut() = Some(lock);
        Ok(())
    }

    fn load(&mut self) -> io::Result<()> {
        match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Ok(found) if !found.is_file() => return Err(io::Error::other("it is not a file")),
            other => other?,
        };
        if let Err(damage) = self.import(&fs::read(&self.path)?) {
            let aside = self.sibling(&format!("damaged-{}", clock::unix_time().as_micros()));
            fs::rename(&self.path, &aside)?;
            let cause = format!(
                "the state file was not loaded, because {damage}; it is kept as {}",
                aside.display()
            );
            error!("{cause}");
            self.set_aside = Some(cause);
        }
        Ok(())
    }

    fn import(&self, bytes: &[u8]) -> Result<(), Damage> {
        let (saved_at, saved) = format::read(bytes)?;
        let (now, age) = (clock::now(), clock::unix_time().saturating_sub(saved_at));
        let (mut keys, mut without_policy) = (0u64, 0u64);
        for key in saved {
            match self.core.table.import(now, &key?, age) {
                true => keys += 1,
                false => without_policy += 1,
            }
        }
        info!(keys, without_policy, ?age, "loaded the state file");
        Ok(())
    }

    pub(crate) async fn keep_saved(self: Arc<Self>) {
        let mut saved = (Instant::now(), self.activity());
        let mut rest = BUSY_INTERVAL;
        loop {
            tokio::time::sleep(rest).await;
            let (start, activity) = (Instant::now(), self.activity());
            if activity == saved.1 && start - saved.0 < QUIET_INTERVAL {
                continue;
            }
            let file = self.clone();
            if let Ok(true) = tokio::task::spawn_blocking(move || file.save(false)).await {
                saved = (start, activity);
            }
            rest = (start.elapsed() * REST_FACTOR).clamp(BUSY_INTERVAL, QUIET_INTERVAL * 2);
        }
    }

    /// Changes whenever a spend is made here or heard of.
    fn activity(&self) -> (u64, u64) {
        let decisions = self.core.table.stats().decisions;
        let allowed = decisions.iter().map(|counts| counts.allowed).sum();
        (allowed, self.core.meters.received.limiter_frames())
    }

    /// Saves for the last time, and lets another node have the file.
    pub(crate) fn close(&self) {
        self.save(true);
    }

    fn save(&self, last: bool) -> bool {
        let mut lock = self.lock.lock();
        if lock.is_none() {
            return false;
        }
        let failure = self.write().err().map(|error| {
            format!(
                "cannot write the state file {}: {error}",
                self.path.display()
            )
        });
        lock.take_if(|_| last);
        let mut unsaved = self.unsaved.lock();
        match &failure {
            Some(cause) if last || unsaved.is_none() => warn!("{cause}"),
            None if unsaved.is_some() => info!("the state file can be written again"),
            _ => {}
        }
        *unsaved = failure;
        unsaved.is_none()
    }

    /// A crash at any point leaves the old file or the new one, whole.
    fn write(&self) -> io::Result<()> {
        let draft = self.sibling("tmp");
        // Left by a crash, if it is there at all. Creating it anew is what makes it private.
        let _ = fs::remove_file(&draft);
        let file = private().create_new(true).open(&draft)?;
        let mut writer = Writer::new(BufWriter::new(file))?;
        let table = &self.core.table;
        for shard in 0..table.shards() {
            writer.keys(&table.export(clock::now(), shard))?;
        }
        // Dated at its end, so that no key is credited with more refill than it has had.
        writer
            .finish(clock::unix_time())?
            .into_inner()?
            .sync_all()?;
        fs::rename(&draft, &self.path)?;
        #[cfg(unix)]
        if let Some(directory) = std::path::absolute(&self.path)?.parent() {
            File::open(directory)?.sync_all()?;
        }
        Ok(())
    }

    pub(crate) fn troubles(&self) -> Vec<(Cause, String)> {
        let causes = [self.set_aside.clone(), self.unsaved.lock().clone()];
        let causes = causes.into_iter().flatten();
        causes.map(|cause| (Cause::StateFile, cause)).collect()
    }

    fn sibling(&self, extension: &str) -> PathBuf {
        self.path.with_added_extension(extension)
    }
}

/// Keys may be API secrets, so only the node's own user may read them.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}
