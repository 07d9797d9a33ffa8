//! The marks around a model's reasoning and around its answer.

use super::form::tag_length;

/// In a family with channels, a reply is several messages. This starts each but the first,
pub const TURN: &str = "<|start|>assistant";
/// and this ends the header that says whom a message is for.
pub const MESSAGE: &str = "<|message|>";
/// Models like to put JSON between two of these.
pub const FENCE: &str = "```";

/// The marks that open and close reasoning, that open the answer, and that are only dropped. These are the families
/// whose marks are no pair of XML tags, and those whose templates may name their tags without writing them.
const KNOWN: [(&str, &str, &str, &[&str]); 12] = [
    ("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>", &[]),
    (" to=self<|message|>", "<|eom|>", " to=user<|message|>", &[]),
    ("<|channel>thought", "<channel|>", "", &["<|channel>"]),
    ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", &["<|END_RESPONSE|>"]),
    ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", &["<|END_TEXT|>"]),
    (
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        &["<|close|>response<|sep|>", "<|close|>message<|sep|>"],
    ),
    ("<|content_thinking|>", "<|end_message|>", "<|content_text|>", &["<|message_model|>"]),
    ("<|think|>", "<|end|>", "<|content|>", &["<|begin|>assistant"]),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "", &["[END FINAL RESPONSE]"]),
    ("<think>", "</think>", "", &[]),
    ("[THINK]", "[/THINK]", "", &[]),
    ("<seed:think>", "</seed:think>", "", &[]),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tags {
    pub open: String,
    pub close: String,
    /// What opens the answer, if anything does.
    pub answer: &'static str,
    /// Marks that mean nothing to a client.
    pub frames: &'static [&'static str],
    /// A plain line with which every answer starts, as Functionary's `all` does. Or nothing.
    pub first_line: String,
    pub has_channels: bool,
    /// Whether the template names them. If not, they are the usual ones, and count only at the start of a reply.
    pub are_named: bool,
}

impl Tags {
    /// From a template's source and what it writes, and the text before and after the reasoning of a turn.
    pub fn of(texts: &str, around_reasoning: Option<(&str, &str)>) -> Self {
        let is_named = |(open, close, answer, _): &&(&str, &str, &str, _)| {
            let has = |mark: &str| texts.contains(mark.trim());
            has(answer) && (has(open) || close.contains('/') && has(close))
        };
        let known = KNOWN.iter().find(is_named);
        let pair = around_reasoning.and_then(|(before, after)| {
            let close = &after.trim_start()[..tag_length(after.trim_start())?];
            let open = format!("<{}", close.strip_prefix("</")?);
            before.trim_end().ends_with(&open).then(|| (open, close.to_owned()))
        });
        let are_named = known.is_some() || pair.is_some();
        let &(open, close, answer, frames) = known.unwrap_or(&("<think>", "</think>", "", &[]));
        let (open, close) = pair.unwrap_or((open.into(), close.into()));
        Self {
            has_channels: open.ends_with(MESSAGE),
            open,
            close,
            answer,
            frames,
            first_line: String::new(),
            are_named,
        }
    }

    pub fn marks(&self) -> impl Iterator<Item = &str> {
        let own = [self.open.as_str(), &self.close, self.answer].into_iter().filter(|mark| !mark.is_empty());
        own.chain(self.frames.iter().copied())
    }

    /// Whether no answer would quote them.
    pub fn are_unmistakable(&self) -> bool {
        self.open.contains('|')
    }

    /// What stands before a tool's name in a header.
    pub fn namespace(&self) -> &'static str {
        if self.open.starts_with("<|channel|>") { "functions." } else { "" }
    }

    /// All of their markup, for finding the control tokens in it.
    pub fn markup(&self) -> String {
        let headers = [TURN, "<|constrain|>"].into_iter().filter(|_| self.has_channels);
        self.marks().chain(headers).collect()
    }
}
