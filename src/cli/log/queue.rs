//! Lines that a thread of their own writes, so that a reader who stops holds nothing up.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use tracing::Level;

use super::format::Format;
use crate::error::{Error, Result};

/// Lines are dropped, and counted, while this many wait.
pub const MOST_WAITING_LINES: usize = 1024;

pub struct Queue {
    lines: mpsc::Sender<Vec<u8>>,
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

impl Queue {
    pub fn start(mut out: impl Write + Send + 'static, format: Format) -> Result<Arc<Self>> {
        let (lines, inbox) = mpsc::channel::<Vec<u8>>();
        let queue = Arc::new(Self { lines, waiting: 0.into(), dropped: 0.into() });
        let own = queue.clone();
        let work = move || {
            for line in inbox {
                let _ = out.write_all(&line);
                // By then the reader has caught up.
                if own.waiting.load(SeqCst) == 1
                    && let dropped @ 1.. = own.dropped.swap(0, SeqCst)
                {
                    let note = format!("{dropped} lines of the log were dropped, since nobody was reading it");
                    let _ = out.write_all(format.line(Level::WARN, &note).as_bytes());
                }
                own.waiting.fetch_sub(1, SeqCst);
            }
        };
        let started = std::thread::Builder::new().name("log".into()).spawn(work);
        started.map(|_| queue).map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.load(SeqCst) == 0
    }

    pub fn push(&self, line: Vec<u8>) {
        self.waiting.fetch_add(1, SeqCst);
        let _ = self.lines.send(line);
    }
}

/// Each write is a whole line.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.waiting.load(SeqCst) < MOST_WAITING_LINES {
            self.push(line.to_vec());
        } else {
            self.dropped.fetch_add(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
