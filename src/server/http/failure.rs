//! A refused or failed request, in each dialect's envelope.

use std::fmt::Display;

use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use crate::error::{Error, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Envelope {
    /// OpenAI's, with the status as its code.
    Llama,
    /// OpenAI's, with a word as its code.
    Responses,
    Anthropic,
    Ollama,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub status: StatusCode,
    message: String,
    /// The sizes of a prompt that is too long and of the context.
    overflow: Option<(usize, usize)>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, overflow) = match error.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, None),
            ErrorKind::ContextExceeded { prompt_tokens, context } => {
                (StatusCode::BAD_REQUEST, Some((prompt_tokens, context)))
            }
            ErrorKind::Unsupported => (StatusCode::NOT_IMPLEMENTED, None),
            ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, None),
            ErrorKind::System => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { status, message: error.to_string(), overflow }
    }
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string(), overflow: None }
    }

    /// Both the path and the message may be as long as a client makes them.
    pub fn log(&self, method: &Method, path: &str) {
        let Self { status, message, .. } = self;
        let line = format!(
            "{method:.20} {path:.200} was refused with {}: {message:.500}",
            status.as_u16(),
            method = method.as_str()
        );
        if *status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{line}");
        } else {
            tracing::info!("{line}");
        }
    }

    pub fn body(&self, envelope: Envelope) -> Value {
        let Self { status, message, overflow } = self;
        let (llama, anthropic) = match status.as_u16() {
            401 => ("authentication_error", "authentication_error"),
            403 => ("permission_error", "permission_error"),
            404 => ("not_found_error", "not_found_error"),
            413 => ("invalid_request_error", "request_too_large"),
            501 => ("not_supported_error", "invalid_request_error"),
            503 => ("unavailable_error", "overloaded_error"),
            500.. => ("server_error", "api_error"),
            _ => ("invalid_request_error", "invalid_request_error"),
        };
        let code = status.as_u16();
        match (envelope, overflow) {
            (Envelope::Llama, None) => json!({"error": {"code": code, "message": message, "type": llama}}),
            (Envelope::Llama, Some((tokens, context))) => json!({"error": {
                "code": code, "message": message, "type": "exceed_context_size_error",
                "n_prompt_tokens": tokens, "n_ctx": context,
            }}),
            (Envelope::Responses, _) => {
                let code = if overflow.is_some() { "context_length_exceeded" } else { llama };
                json!({"error": {"code": code, "message": message, "type": llama, "param": null}})
            }
            (Envelope::Ollama, _) => json!({"error": message}),
            (Envelope::Anthropic, _) => {
                // Claude Code compacts its history only on these words. The reply needs a token too.
                let too_long =
                    |(tokens, context)| format!("prompt is too long: {tokens} tokens > {} maximum", context - 1);
                let message = overflow.map_or_else(|| message.clone(), too_long);
                json!({"type": "error", "error": {"type": anthropic, "message": message}})
            }
        }
    }
}
