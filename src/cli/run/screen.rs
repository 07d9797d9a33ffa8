//! What a chat prints. Answers go to standard output; reasoning and notes go to standard error, dimmed on a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Reasoning,
    Answer,
}

/// One reply, while it is printed.
#[derive(Default)]
pub struct Printer {
    section: Option<Section>,
}

impl Printer {
    pub fn reasoning(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        match self.section.replace(Section::Reasoning) {
            Some(Section::Reasoning) => {}
            Some(Section::Answer) => aside("\n\n[reasoning]\n"),
            None => aside("[reasoning]\n"),
        }
        aside(text);
    }

    pub fn answer(&mut self, text: &str) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if self.section.replace(Section::Answer) == Some(Section::Reasoning) {
            aside("\n[end of reasoning]\n\n");
        }
        print(text)
    }

    pub fn finish(self) -> Result<()> {
        if self.section == Some(Section::Reasoning) {
            aside("\n");
        }
        print("\n")
    }
}

/// A line from segno itself.
pub fn note(text: impl Display) {
    aside(&format!("{text}\n"));
}

pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = out.write_all(printable(text).as_bytes()).and_then(|()| out.flush());
    written.map_err(|error| Error::system(format_args!("cannot print: {error}")))
}

fn aside(text: &str) {
    let has_styles = io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    let text = if has_styles { format!("\x1b[2m{}\x1b[0m", printable(text)) } else { printable(text) };
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Neither a model nor a file may drive the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}
