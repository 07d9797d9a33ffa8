//! The loop of a chat, and the commands that start with a slash.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::input::Input;
use super::screen::{Printer, note, print};
use super::session::Session;
use super::transcript::{Speaker, Transcript};
use crate::cli::log::Log;
use crate::error::{Context, ErrorKind, Result, bail, ensure};

const HELP: &str = "\
/clear            Start a new conversation, with the same system prompt
/system [TEXT]    Show or set the system prompt; /system - removes it
/image FILE       Send an image with the next message
/retry            Answer the last message again
/undo             Take back the last message and its reply
/save FILE        Save the conversation
/resume [FILE]    Go on with a saved conversation, or with the last one
/exit             Leave, as Ctrl-D does

Ctrl-C stops a reply. Alt-Enter, or \\ and Enter, starts a new line. Up and Ctrl-R find earlier messages.
A message that starts with a space is never a command.
";

pub struct Repl {
    pub session: Session,
    pub input: Input,
    /// The file that the conversation came from or went to, which `/save` replaces without asking.
    pub own_file: Option<PathBuf>,
    /// The file that keeps the last conversation.
    pub last_file: Option<PathBuf>,
    /// Whether each reply goes to `last_file`.
    pub keeps_last: bool,
}

impl Repl {
    pub fn run(mut self, log: &Log) -> Result<()> {
        let is_terminal = self.input.is_terminal();
        if is_terminal {
            note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.");
            self.show_conversation()?;
        }
        loop {
            log.show_held();
            if is_terminal {
                note("");
            }
            let Some(text) = self.input.next()? else { return Ok(()) };
            match self.handle(&text) {
                Ok(ControlFlow::Break(())) => return Ok(()),
                Ok(ControlFlow::Continue(())) => {}
                Err(error) if is_terminal && error.kind() != ErrorKind::System => note(format_args!("error: {error}")),
                Err(error) => return Err(error),
            }
        }
    }

    fn handle(&mut self, text: &str) -> Result<ControlFlow<()>> {
        let (name, argument) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let argument = argument.trim();
        match (name, argument) {
            ("", "") => {}
            ("/exit" | "/quit" | "/bye", "") => return Ok(ControlFlow::Break(())),
            ("/help" | "/?", "") => print(HELP)?,
            ("/clear", "") => {
                self.session.replace(Transcript::new(self.session.transcript.system.clone()))?;
                self.own_file = None;
                note("A new conversation begins.");
            }
            ("/system", _) => self.system(argument),
            ("/image", _) => {
                self.session.attach(&path(name, argument)?)?;
                note("The image goes with the next message.");
            }
            ("/retry", "") => self.change(Session::retry)?,
            ("/undo", "") => {
                self.change(Session::undo)?;
                note("The last message and its reply are taken back.");
            }
            ("/save", _) => self.save(path(name, argument)?)?,
            ("/resume", "") => {
                let last = self.last_file.clone().filter(|path| path.exists());
                self.resume(&last.context(|| "no conversation has been kept yet")?)?;
            }
            ("/resume", _) => self.resume(&path(name, argument)?)?,
            _ if self.input.is_terminal() && is_command(name) => {
                bail!("{:.40} is not a command: /help lists them", text.lines().next().unwrap_or_default())
            }
            _ => self.change(|session| session.say(text.into()))?,
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Changes the conversation, and keeps it even if the change fails halfway.
    fn change(&mut self, change: impl FnOnce(&mut Session) -> Result<()>) -> Result<()> {
        let outcome = change(&mut self.session);
        let transcript = &self.session.transcript;
        if let Some(path) = self.last_file.as_ref().filter(|_| self.keeps_last && !transcript.messages.is_empty())
            && let Err(error) = transcript.write(path)
        {
            tracing::warn!("the conversation is not kept for --continue: {error}");
            self.keeps_last = false;
        }
        outcome
    }

    fn system(&mut self, text: &str) {
        let system = &mut self.session.transcript.system;
        match text {
            "" => {}
            "-" => system.clear(),
            _ => *system = text.into(),
        }
        if system.is_empty() {
            note("There is no system prompt.");
        } else {
            note(format_args!("The system prompt is: {system}"));
        }
    }

    fn save(&mut self, path: PathBuf) -> Result<()> {
        let name = path.display();
        let is_free = !path.exists() || self.own_file.as_ref() == Some(&path);
        ensure!(is_free || self.input.confirm(&format!("Replace {name}?")), "{name} exists, and is left as it is");
        self.session.transcript.write(&path)?;
        note(format_args!("Saved in {name}."));
        self.own_file = Some(path);
        Ok(())
    }

    fn resume(&mut self, path: &Path) -> Result<()> {
        self.session.replace(Transcript::read(path)?)?;
        self.own_file = Some(path.into());
        if self.input.is_terminal() { self.show_conversation() } else { Ok(()) }
    }

    fn show_conversation(&self) -> Result<()> {
        for entry in self.session.transcript.branch() {
            if entry.role == Speaker::User {
                print(&format!("\n> {}{}\n", "[image] ".repeat(entry.images.len()), entry.text))?;
                continue;
            }
            let mut printer = Printer::default();
            printer.reasoning(&entry.reasoning);
            printer.answer(&entry.text)?;
            printer.finish()?;
        }
        Ok(())
    }
}

/// `/word` is, and `/usr/bin` is not.
fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic))
}

/// A path as it is typed, or as a terminal writes that of a dropped file: in quotes, or with escaped spaces.
fn path(command: &str, typed: &str) -> Result<PathBuf> {
    ensure!(!typed.is_empty(), "{command} needs a file's name");
    let unquoted = ['\'', '"'].into_iter().find_map(|quote| typed.strip_prefix(quote)?.strip_suffix(quote));
    let text = unquoted.map_or_else(|| typed.replace("\\ ", " "), String::from);
    Ok(match text.strip_prefix("~/").zip(dirs::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => text.into(),
    })
}
