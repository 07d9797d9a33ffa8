//! The downloads that a server's clients have started.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result, ensure};
use crate::hub::{Companion, Pull};

const MOST_RUNNING: usize = 8;
/// Between two reports of progress.
const REPORT_PAUSE: Duration = Duration::from_millis(250);

/// For each file that has been begun, the bytes that are there and its size.
pub type Progress = BTreeMap<String, (u64, u64)>;

#[derive(Clone)]
pub struct Download {
    pull: Arc<Pull>,
    pub companions: Vec<Companion>,
    pub progress: Progress,
    /// Otherwise it has failed or been paused.
    pub is_running: bool,
    is_to_stop: bool,
}

pub enum Report {
    Progress(Progress),
    Finished,
    Stopped,
    Failed(Error),
}

/// Those that have not finished, by the model's name.
#[derive(Default)]
pub struct Downloads {
    all: Mutex<BTreeMap<String, Download>>,
    ended: Condvar,
}

impl Downloads {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Download>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn all(&self) -> BTreeMap<String, Download> {
        self.lock().clone()
    }

    /// `arrived` is called once the files are there, while it still counts as running.
    pub fn start(
        self: &Arc<Self>,
        name: &str,
        pull: Pull,
        companions: Vec<Companion>,
        arrived: impl FnOnce() + Send + 'static,
        report: impl Fn(Report) + Send + 'static,
    ) -> Result<()> {
        let mut all = self.lock();
        ensure!(all.get(name).is_none_or(|other| !other.is_running), "model '{name}' is already downloading");
        let running = all.values().filter(|other| other.is_running).count();
        ensure!(running < MOST_RUNNING, "{MOST_RUNNING} models are downloading already: wait for one");
        let pull = Arc::new(pull);
        let download =
            Download { pull: pull.clone(), companions, progress: Progress::new(), is_running: true, is_to_stop: false };
        let downloads = self.clone();
        let own_name = name.to_owned();
        let work = move || {
            let outcome = downloads.run(&own_name, &pull, &report).map(|()| arrived());
            report(downloads.end(&own_name, outcome));
        };
        let thread = std::thread::Builder::new().name("download".into()).spawn(work);
        thread.map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))?;
        all.insert(name.into(), download);
        Ok(())
    }

    fn run(&self, name: &str, pull: &Pull, report: &impl Fn(Report)) -> Result<()> {
        let reported = std::cell::Cell::new(None::<Instant>);
        let watch = |file: &str, done: u64, size: u64| {
            let mut all = self.lock();
            let download = all.get_mut(name).expect("it is kept while it runs");
            download.progress.insert(file.into(), (done, size));
            if done == size || reported.get().is_none_or(|time| time.elapsed() >= REPORT_PAUSE) {
                reported.set(Some(Instant::now()));
                report(Report::Progress(download.progress.clone()));
            }
            !download.is_to_stop
        };
        pull.run(&watch).map(drop)
    }

    fn end(&self, name: &str, outcome: Result<()>) -> Report {
        let mut all = self.lock();
        self.ended.notify_all();
        let download = all.get_mut(name).expect("it is kept while it runs");
        download.is_running = false;
        match outcome {
            Ok(()) => {
                all.remove(name);
                Report::Finished
            }
            Err(_) if download.is_to_stop => Report::Stopped,
            Err(error) => Report::Failed(error),
        }
    }

    /// Has it stop, with its files kept. Returns whether it was running.
    pub fn pause(&self, name: &str) -> bool {
        let mut all = self.lock();
        all.get_mut(name).filter(|download| download.is_running).map(|download| download.is_to_stop = true).is_some()
    }

    /// Stops it, and deletes the files that are not whole. Returns whether there was such a download.
    pub fn cancel(&self, name: &str) -> bool {
        self.pause(name);
        let is_ending = |all: &mut BTreeMap<String, Download>| all.get(name).is_some_and(|one| one.is_running);
        let mut all = self.ended.wait_while(self.lock(), is_ending).unwrap_or_else(PoisonError::into_inner);
        all.remove(name).map(|download| download.pull.discard_partial_files()).is_some()
    }
}
