//! Where messages come from: a line editor on a terminal, or else the lines of a pipe.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::screen::note;
use crate::error::{Context, Error, Result, ensure};
use crate::server::decode_text;

const MOST_HISTORY_ENTRIES: usize = 1000;
const MAX_PIPED_BYTES: u64 = 32 << 20;

pub enum Input {
    Terminal { editor: Box<DefaultEditor>, history: Option<PathBuf> },
    Pipe,
}

fn unreadable(error: ReadlineError) -> Error {
    Error::system(format_args!("cannot read the terminal: {error}"))
}

impl Input {
    /// `history` is the file that keeps what was typed, for later chats.
    pub fn terminal(history: Option<PathBuf>) -> Result<Self> {
        let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().max_history_size(MOST_HISTORY_ENTRIES).map_err(unreadable)?;
        let mut editor = DefaultEditor::with_config(config.behavior(behavior).build()).map_err(unreadable)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        if let Some(path) = history.as_ref().filter(|path| path.exists())
            && let Err(error) = editor.load_history(path)
        {
            tracing::warn!("cannot read {}: {error}", path.display());
        }
        Ok(Self::Terminal { editor: Box::new(editor), history })
    }

    pub fn is_terminal(&self) -> bool {
        matches!(self, Self::Terminal { .. })
    }

    /// A message or a command, until the input ends.
    pub fn next(&mut self) -> Result<Option<String>> {
        let Self::Terminal { editor, history } = self else {
            let line = io::stdin().lock().split(b'\n').next().transpose().context(|| "cannot read the input")?;
            return Ok(line.map(|line| String::from_utf8_lossy(&line).trim_start_matches('\u{FEFF}').trim().into()));
        };
        let mut text = String::new();
        loop {
            match editor.readline(if text.is_empty() { "> " } else { ". " }) {
                Ok(line) => text += &line,
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => {
                    note("Ctrl-D or /exit leaves.");
                    text.clear();
                    continue;
                }
                Err(error) => return Err(unreadable(error)),
            }
            let Some(begun) = text.strip_suffix('\\') else { break };
            text = format!("{begun}\n");
        }
        editor.add_history_entry(&text).map_err(unreadable)?;
        if let Some(path) = history
            && let Err(error) = editor.append_history(path)
        {
            tracing::warn!("cannot write {}: {error}", path.display());
            *history = None;
        }
        Ok(Some(text))
    }

    /// Nobody can agree through a pipe.
    pub fn confirm(&mut self, question: &str) -> bool {
        let Self::Terminal { editor, .. } = self else { return false };
        let answer = editor.readline(&format!("{question} [y/N] ")).unwrap_or_default();
        matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
    }
}

/// All of standard input, unless that is a terminal.
pub fn piped_text() -> Result<String> {
    let mut bytes = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin().take(MAX_PIPED_BYTES + 1).read_to_end(&mut bytes).context(|| "cannot read the input")?;
    }
    ensure!(bytes.len() as u64 <= MAX_PIPED_BYTES, "the input is larger than {} MiB", MAX_PIPED_BYTES >> 20);
    decode_text(&bytes).context(|| "the input is not UTF-8 text; an image goes after --image")
}
