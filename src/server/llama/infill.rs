//! `/infill`: code between a prefix and a suffix, in the repository-level layout of Qwen2.5-Coder's report.

use super::completion;
use super::tokens::sequence;
use crate::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::server::Service;
use crate::server::http::exchange::{Exchange, Reply};

/// The tokens that stand before the prefix, the suffix and the middle.
fn marks(service: &Service) -> Result<[Token; 3]> {
    let fim = service.tokenizer.fim();
    let (Some(before), Some(after), Some(middle)) = (fim.prefix, fim.suffix, fim.middle) else {
        return Err(Error::new(ErrorKind::Unsupported, "this model has no fill-in-the-middle tokens"));
    };
    Ok([before, after, middle])
}

/// The prompt for what stands between two texts.
pub fn between(service: &Service, prefix: &[Token], suffix: &[Token]) -> Result<Vec<Token>> {
    let [before, after, middle] = marks(service)?;
    let mut halves = [[&[before], prefix].concat(), [&[after], suffix].concat()];
    if service.features.suffix_first {
        halves.reverse();
    }
    Ok([service.tokenizer.added_bos().as_slice(), &halves.concat(), &[middle]].concat())
}

pub fn infill(exchange: &Exchange) -> Result<Reply> {
    let body = exchange.body();
    let settings = exchange.settings()?;
    let service = &exchange.service;
    let tokenizer = &service.tokenizer;
    let fim = service.tokenizer.fim();
    marks(service)?;
    let encode = |text: &str| tokenizer.encode(text, false, false);
    let required = |name| match body.get(name) {
        field if field.is_null() => Err(field.invalid("is required")),
        field => sequence(&field, tokenizer, false, false),
    };
    let prefix = required("input_prefix")?;
    let suffix = required("input_suffix")?;
    let line = encode(body.get("prompt").text()?);

    let mut extra = fim.repository.map_or(Vec::new(), |token| [vec![token], encode("myproject\n")].concat());
    let heading = |name: &str| fim.file_separator.map(|token| [vec![token], encode(&format!("{name}\n"))].concat());
    for chunk in body.get("input_extra").items()? {
        let name = chunk.get("filename").opt()?.unwrap_or("tmp");
        extra.extend(heading(name).unwrap_or_else(|| encode("\n\n--- snippet ---\n\n")));
        extra.extend(encode(chunk.get("text").req()?));
    }
    extra.extend(heading("filename").unwrap_or_default());

    // Three quarters of the window are for what precedes the cursor, and other files get what the context has left.
    let context = service.engines.context();
    let window = service.features.infill_window.min(context * 3 / 4);
    let prefix = &prefix[prefix.len().saturating_sub(window / 4 * 3)..];
    let suffix = &suffix[..suffix.len().min((window / 4).saturating_sub(line.len() + 2))];
    let reserved = settings.max_tokens.unwrap_or(0).saturating_mul(2).saturating_add(window + 8);
    let extra = &extra[extra.len().saturating_sub(context.saturating_sub(reserved))..];

    let prompt = between(service, &[prefix, &line].concat(), suffix)?;
    completion::start(exchange, settings, vec![[extra, &prompt].concat()])
}
