//! The requests to stop.

use std::io;
use std::time::Duration;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::Instant;

/// Signals this close together are one request. `timeout` signals both its child and its whole group, and so does the
/// shell of a terminal that closes.
const ECHO: Duration = Duration::from_secs(1);

pub struct Signals {
    #[cfg(unix)]
    kinds: Vec<Signal>,
    last: Option<Instant>,
}

impl Signals {
    pub async fn next(&mut self) {
        loop {
            self.receive().await;
            if self.last.is_none_or(|last| last.elapsed() >= ECHO) {
                self.last = Some(Instant::now());
                return;
            }
        }
    }
}

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        let mut kinds = vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        // Under `nohup` the server is meant to outlive its terminal.
        if !is_ignored(libc::SIGHUP) {
            kinds.push(signal(SignalKind::hangup())?);
        }
        Ok(Self { kinds, last: None })
    }

    async fn receive(&mut self) {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            let has_come = self.kinds.iter_mut().any(|kind| kind.poll_recv(context).is_ready());
            if has_come { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, which outlives the call. With no new action, nothing is changed.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self { last: None })
    }

    async fn receive(&mut self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}
