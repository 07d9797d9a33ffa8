//! The log. A server's is written by a thread of its own, so that a reader who stops holds nothing up.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use crate::error::{Error, Result};

/// Lines are dropped, and counted, while this many wait.
const MOST_WAITING_LINES: usize = 1024;
/// How long the end of the program waits for the last lines to be taken.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Log {
    stderr: Option<Arc<Queue>>,
    file: Option<Arc<Queue>>,
}

impl Log {
    /// For a command that a person watches, whose lines must keep their place among its output.
    pub fn direct() -> Self {
        install(LevelFilter::INFO, BoxMakeWriter::new(io::stderr));
        Self::default()
    }

    /// `file` gets a copy.
    pub fn queued(level: LevelFilter, file: Option<File>) -> Result<Self> {
        let stderr = Queue::start(io::stderr())?;
        let file = file.map(Queue::start).transpose()?;
        match &file {
            Some(file) => install(level, BoxMakeWriter::new(stderr.clone().and(file.clone()))),
            None => install(level, BoxMakeWriter::new(stderr.clone())),
        }
        Ok(Self { stderr: Some(stderr), file })
    }

    /// Ends with the program's error, if it has one.
    pub fn close(self, error: Option<&Error>) {
        let line = error.map(|error| format!("error: {error}\n")).unwrap_or_default();
        match &self.stderr {
            Some(queue) => queue.push(line.into()),
            None => drop(io::stderr().write_all(line.as_bytes())),
        }
        let start = Instant::now();
        for queue in [self.stderr, self.file].into_iter().flatten() {
            while queue.waiting.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

fn install(level: LevelFilter, writer: BoxMakeWriter) {
    let log = tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false).without_time();
    log.log_internal_errors(false).init();
}

struct Queue {
    lines: mpsc::Sender<Vec<u8>>,
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

impl Queue {
    fn start(mut out: impl Write + Send + 'static) -> Result<Arc<Self>> {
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
                    let note = format!(" WARN {dropped} lines of the log were dropped, since nobody was reading it\n");
                    let _ = out.write_all(note.as_bytes());
                }
                own.waiting.fetch_sub(1, SeqCst);
            }
        };
        let started = std::thread::Builder::new().name("log".into()).spawn(work);
        started.map(|_| queue).map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))
    }

    fn push(&self, line: Vec<u8>) {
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
