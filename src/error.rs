//! The one error type: a single line for a person, and a kind for the server to pick a status from.

use std::fmt::Display;

/// Whose fault a failure is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file, flag or request is wrong, and the message says how.
    Invalid,
    /// The prompt does not fit the context.
    ContextExceeded { prompt_tokens: usize, context: usize },
    /// The feature exists in llama-server but is absent or switched off here.
    Unsupported,
    /// Try again later: the queue is full, or the engine is stopping.
    Unavailable,
    /// The device or the disk failed.
    System,
}

/// A failure whose message names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn system(message: impl Display) -> Self {
        Self::new(ErrorKind::System, message)
    }

    /// In llama-server's words, which clients look for.
    pub(crate) fn too_long(prompt_tokens: usize, context: usize) -> Self {
        let message = format_args!(
            "request ({prompt_tokens} tokens) exceeds the available context size ({context} tokens), try increasing it"
        );
        Self::new(ErrorKind::ContextExceeded { prompt_tokens, context }, message)
    }

    /// Says what was being done, keeping the kind.
    pub(crate) fn during(self, what: impl Display) -> Self {
        Self::new(self.kind, format_args!("{what}: {self}"))
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Turns a foreign error or a `None` into an [`ErrorKind::Invalid`] error.
pub(crate) trait Context<T> {
    fn context<M: Display>(self, message: impl FnOnce() -> M) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context<M: Display>(self, message: impl FnOnce() -> M) -> Result<T> {
        self.map_err(|cause| Error::invalid(format_args!("{}: {cause}", message())))
    }
}

impl<T> Context<T> for Option<T> {
    fn context<M: Display>(self, message: impl FnOnce() -> M) -> Result<T> {
        self.ok_or_else(|| Error::invalid(message()))
    }
}

/// Returns an [`ErrorKind::Invalid`] error.
macro_rules! bail {
    ($($message:tt)+) => { return Err($crate::error::Error::invalid(format_args!($($message)+))) };
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds { $crate::error::bail!($($message)+) }
    }};
}

pub(crate) use {bail, ensure};
