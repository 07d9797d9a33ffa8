//! The CUDA driver, as far as it is modelled. Any other entry point is absent from the library.

mod api;
mod context;

#[cfg(test)]
pub use context::{Context, LaunchConfig, Work};

/// A `CUresult` other than success.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    InvalidHandle = 400,
    IllegalState = 401,
    NotFound = 500,
    NotReady = 600,
    LaunchFailed = 719,
    NotSupported = 801,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
}

/// A failed call. `cuGetErrorString` gives the message of the calling thread's last one.
#[derive(Debug, Clone)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Code {
    fn because(self, message: impl ToString) -> Refusal {
        Refusal { code: self, message: message.to_string() }
    }

    fn unless(self, holds: bool, message: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.because(message)) }
    }
}

type Result<T> = std::result::Result<T, Refusal>;
