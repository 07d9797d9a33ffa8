//! The log: its flags, and where its lines go.

mod format;
mod queue;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

use self::format::Format;
use self::queue::{MOST_WAITING_LINES, Queue};
use super::flags::switch;
use crate::error::{Context, Error, Result};

/// How long the end of the program waits for the last lines to be taken.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Log")]
pub struct LogArgs {
    /// Write the log to this file too
    #[arg(long, env = "LLAMA_ARG_LOG_FILE", value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// 0 logs nothing, 1 errors, 2 warnings too, and 3 every request
    #[arg(long, visible_alias = "lv", alias = "log-verbosity", env = "LLAMA_ARG_LOG_VERBOSITY", default_value_t = 3)]
    verbosity: u32,
    /// Log nothing
    #[arg(long, value_parser = switch)]
    log_disable: bool,
    /// Start each line with the date and time
    #[arg(long, env = "LLAMA_ARG_LOG_TIMESTAMPS", value_parser = switch)]
    log_timestamps: bool,
    #[arg(long, overrides_with = "log_timestamps", hide = true)]
    no_log_timestamps: bool,
    /// Write each line as a JSON object; a server writes them to standard output
    #[arg(long, env = "LLAMA_ARG_LOG_JSONL", value_parser = switch)]
    log_jsonl: bool,
    #[arg(long, overrides_with = "log_jsonl", hide = true)]
    no_log_jsonl: bool,
    #[arg(long, env = "LLAMA_ARG_LOG_PREFIX", value_parser = switch, default_value_t = true, hide = true)]
    log_prefix: bool,
    /// Leave out each line's level
    #[arg(long, overrides_with = "log_prefix")]
    no_log_prefix: bool,
}

impl LogArgs {
    fn level(&self) -> LevelFilter {
        let levels = [LevelFilter::OFF, LevelFilter::ERROR, LevelFilter::WARN, LevelFilter::INFO];
        levels[if self.log_disable { 0 } else { self.verbosity.min(3) as usize }]
    }

    fn format(&self) -> Format {
        Format {
            is_json: self.log_jsonl && !self.no_log_jsonl,
            has_time: self.log_timestamps && !self.no_log_timestamps,
            has_level: self.log_prefix && !self.no_log_prefix,
            ..Format::default()
        }
    }
}

#[derive(Default)]
pub struct Log {
    format: Format,
    /// A server's standard error, or with JSON lines its standard output.
    stream: Option<Arc<Queue>>,
    file: Option<Arc<Queue>>,
    held: Arc<Held>,
}

impl Log {
    /// For a command that a person watches, whose lines must keep their place among its output.
    pub fn direct() -> Self {
        let log = Self::default();
        log.install(LevelFilter::INFO, BoxMakeWriter::new(io::stderr));
        log
    }

    pub fn for_server(args: &LogArgs) -> Result<Self> {
        let mut log = Self::open(args)?;
        let out: Box<dyn Write + Send> =
            if log.format.is_json { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
        let stream = Queue::start(out, log.format)?;
        log.install(args.level(), BoxMakeWriter::new(stream.clone()));
        log.stream = Some(stream);
        Ok(log)
    }

    /// As [`Self::direct`], until [`Self::hold`].
    pub fn for_chat(args: &LogArgs) -> Result<Self> {
        let log = Self::open(args)?;
        let held = log.held.clone();
        let direct = io::stderr.with_filter(move |_| held.lines().is_none());
        log.install(args.level(), BoxMakeWriter::new(direct.or_else(log.held.clone().with_max_level(Level::WARN))));
        Ok(log)
    }

    fn open(args: &LogArgs) -> Result<Self> {
        let format = args.format();
        let start = |path: &PathBuf| {
            Queue::start(File::create(path).context(|| format!("cannot write {}", path.display()))?, format)
        };
        Ok(Self { format, file: args.log_file.as_ref().map(start).transpose()?, ..Self::default() })
    }

    fn install(&self, level: LevelFilter, writer: BoxMakeWriter) {
        let writer = match &self.file {
            Some(file) => BoxMakeWriter::new(writer.and(file.clone())),
            None => writer,
        };
        let log = tracing_subscriber::fmt().log_internal_errors(false).with_max_level(level);
        log.event_format(self.format).with_writer(writer).init();
    }

    /// From now on only the file gets every line. Warnings and errors wait for [`Self::show_held`].
    pub fn hold(&self) {
        self.held.lines().get_or_insert_default();
    }

    pub fn show_held(&self) {
        let lines = self.held.lines().as_mut().map(std::mem::take).unwrap_or_default();
        // Even writing nothing would wait for a stream that nobody reads.
        if !lines.is_empty() {
            let _ = io::stderr().write_all(&lines.concat());
        }
    }

    /// Ends with the program's error, if it has one.
    pub fn close(self, error: Option<&Error>) {
        self.show_held();
        if let Some(error) = error {
            let logged = self.format.line(Level::ERROR, &error.to_string());
            let plain = format!("error: {error}\n");
            if let Some(file) = &self.file {
                file.push(logged.clone().into());
            }
            match &self.stream {
                Some(stream) if self.format.is_json => stream.push(logged.into()),
                Some(stream) => stream.push(plain.into()),
                None => drop(io::stderr().write_all(plain.as_bytes())),
            }
        }
        let start = Instant::now();
        for queue in [self.stream, self.file].into_iter().flatten() {
            while !queue.is_empty() && start.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

/// The lines that wait for a pause in a chat, once it has begun.
#[derive(Default)]
struct Held(Mutex<Option<Vec<Vec<u8>>>>);

impl Held {
    fn lines(&self) -> MutexGuard<'_, Option<Vec<Vec<u8>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each write is a whole line.
impl Write for &Held {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Some(lines) = self.lines().as_mut().filter(|lines| lines.len() < MOST_WAITING_LINES) {
            lines.push(line.to_vec());
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
