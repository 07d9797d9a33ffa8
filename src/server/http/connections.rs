//! Keeps connections below the limit on open files, so that the disk tier and `/health` always have some.
//!
//! When there are too many, the one that has been idle longest is closed. Requests are refused before all are busy, so
//! there is always such a one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

const MOST_CONNECTIONS: usize = 16_384;
/// The files that are left for all else: a quarter of the limit, within these.
const LEAST_OTHER_FILES: usize = 32;
const MOST_OTHER_FILES: usize = 1024;
/// The connections on which only `/health` is served.
const SPARE_CONNECTIONS: usize = 16;
/// How soon a connection is looked for again, if none was idle.
const RETRY: Duration = Duration::from_millis(10);

pub struct Connections {
    room: Arc<Semaphore>,
    pub most_busy: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What closes each, in the order in which they became idle.
    idle: BTreeMap<u64, Arc<Notify>>,
    turns: u64,
    busy: usize,
}

impl Connections {
    /// Raises the process's limit on open files as far as it may.
    pub fn new() -> Arc<Self> {
        let files = raise_file_limit(MOST_CONNECTIONS + MOST_OTHER_FILES);
        let others = (files / 4).clamp(LEAST_OTHER_FILES, MOST_OTHER_FILES);
        let most = files.saturating_sub(others).clamp(2, MOST_CONNECTIONS);
        let most_busy = most - SPARE_CONNECTIONS.min(most / 2);
        Arc::new(Self { room: Arc::new(Semaphore::new(most)), most_busy, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn are_too_busy(&self) -> bool {
        self.state().busy > self.most_busy
    }

    /// Makes room for one more.
    pub async fn admit(self: &Arc<Self>) -> Arc<Connection> {
        let permit = loop {
            if self.room.available_permits() == 0
                && let Some((_, close)) = self.state().idle.pop_first()
            {
                close.notify_one();
            }
            if let Ok(Ok(permit)) = tokio::time::timeout(RETRY, self.room.clone().acquire_owned()).await {
                break permit;
            }
        };
        let close = Arc::new(Notify::new());
        let turn = self.state().rest(&close);
        Arc::new(Connection {
            all: self.clone(),
            close,
            activity: Mutex::new(Activity::Idle { turn }),
            _permit: permit,
        })
    }
}

impl State {
    fn rest(&mut self, close: &Arc<Notify>) -> u64 {
        self.turns += 1;
        self.idle.insert(self.turns, close.clone());
        self.turns
    }
}

pub struct Connection {
    all: Arc<Connections>,
    close: Arc<Notify>,
    activity: Mutex<Activity>,
    _permit: OwnedSemaphorePermit,
}

enum Activity {
    /// It may have sent part of a request's headers.
    Idle { turn: u64 },
    /// A request may begin while the last reply is still being sent.
    Busy { requests: usize },
}

impl Connection {
    /// Returns when the connection is to give way to a new one.
    pub async fn displaced(&self) {
        self.close.notified().await;
    }

    /// It is busy until the result is dropped.
    pub fn begin_request(self: &Arc<Self>) -> OpenRequest {
        let mut activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        match &mut *activity {
            Activity::Idle { turn } => {
                let mut state = self.all.state();
                state.idle.remove(turn);
                state.busy += 1;
                *activity = Activity::Busy { requests: 1 };
            }
            Activity::Busy { requests } => *requests += 1,
        }
        OpenRequest(self.clone())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Ok(Activity::Idle { turn }) = self.activity.get_mut() {
            self.all.state().idle.remove(turn);
        }
    }
}

pub struct OpenRequest(Arc<Connection>);

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock().unwrap_or_else(PoisonError::into_inner);
        if let Activity::Busy { requests: requests @ 2.. } = &mut *activity {
            *requests -= 1;
            return;
        }
        let mut state = self.0.all.state();
        state.busy -= 1;
        *activity = Activity::Idle { turn: state.rest(&self.0.close) };
    }
}

/// Returns the limit that there then is.
#[cfg(unix)]
fn raise_file_limit(wanted: usize) -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit outlives the call.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    // SAFETY: as above.
    let set = |soft| unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: soft, ..limit }) } == 0;
    // macOS refuses more than its own maximum, whatever the hard limit is.
    let mut raised = limit.rlim_max.min(wanted as libc::rlim_t);
    while raised > limit.rlim_cur && !set(raised) {
        raised /= 2;
    }
    raised.max(limit.rlim_cur).try_into().unwrap_or(usize::MAX)
}

#[cfg(not(unix))]
fn raise_file_limit(wanted: usize) -> usize {
    wanted
}
