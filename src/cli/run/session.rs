//! A conversation with the model: what of it fits the context, and each reply.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use tokio::runtime::Runtime;

use super::screen::{Printer, note};
use super::transcript::{Entry, Speaker, Transcript};
use crate::engine::Finish;
use crate::error::{Context, Error, Result, bail, ensure};
use crate::media::Image;
use crate::server::{ChatInput, LocalChat};
use crate::text::chat::{Message, ReplyPart, Role};
use crate::text::inserts;

const MAX_IMAGE_BYTES: u64 = 32 << 20;
/// A reply gets at least this part of the context, unless `-n` asks for less or one message leaves less.
const REPLY_SHARE: usize = 4;

pub struct Session {
    chat: LocalChat,
    runtime: Runtime,
    /// Whether Ctrl-C stops a reply, and not the program.
    is_interactive: bool,
    pub transcript: Transcript,
    /// The images for the next message, as data URLs.
    attached: Vec<String>,
    /// The images that have been read, by their data URLs.
    images: HashMap<String, Image>,
    /// How many messages at the start of the branch the model no longer sees.
    left_out: usize,
}

impl Session {
    pub fn new(chat: LocalChat, is_interactive: bool) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Ok(Self {
            chat,
            runtime: runtime.map_err(|error| Error::system(format_args!("cannot start a thread: {error}")))?,
            is_interactive,
            transcript: Transcript::new(String::new()),
            attached: Vec::new(),
            images: HashMap::new(),
            left_out: 0,
        })
    }

    /// Goes on with another conversation. One that this model cannot read leaves the present one as it is.
    pub fn replace(&mut self, transcript: Transcript) -> Result<()> {
        let mut images = HashMap::new();
        for url in transcript.branch().into_iter().flat_map(|entry| &entry.images) {
            let file = url.split_once(";base64,").and_then(|(_, digits)| STANDARD.decode(digits).ok());
            let file = file.context(|| "an image of the conversation is damaged")?;
            images.insert(url.clone(), self.read_image(&file)?);
        }
        self.transcript = transcript;
        self.images = images;
        self.attached.clear();
        self.left_out = 0;
        Ok(())
    }

    pub fn attach(&mut self, path: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", path.display());
        let about = std::fs::metadata(path).context(unreadable)?;
        let is_small_file = about.is_file() && about.len() <= MAX_IMAGE_BYTES;
        ensure!(is_small_file, "{} is not a file of at most {} MiB", path.display(), MAX_IMAGE_BYTES >> 20);
        let file = std::fs::read(path).context(unreadable)?;
        let image = self.read_image(&file).map_err(|error| error.during(path.display()))?;
        let kind = image::guess_format(&file).context(unreadable)?.to_mime_type();
        let url = format!("data:{kind};base64,{}", STANDARD.encode(file));
        self.images.insert(url.clone(), image);
        self.attached.push(url);
        Ok(())
    }

    fn read_image(&self, file: &[u8]) -> Result<Image> {
        ensure!(self.chat.takes_images(), "this model reads no images: give its projector with --mmproj");
        self.chat.read_image(file)
    }

    /// A message that is refused is not kept, so it cannot spoil the next one.
    pub fn say(&mut self, text: String) -> Result<()> {
        let mut question = Entry::new(Speaker::User, text);
        question.images = std::mem::take(&mut self.attached);
        self.transcript.push(question);
        let asked = self.transcript.current;
        let outcome = self.answer();
        if outcome.is_err() && self.transcript.current == asked {
            self.transcript.pop();
        }
        outcome
    }

    /// Answers the last message again. The earlier reply stays in the transcript, as a branch.
    pub fn retry(&mut self) -> Result<()> {
        let before = self.transcript.current;
        let question = self.transcript.last_question().context(|| "there is no message to answer yet")?;
        self.transcript.current = Some(question);
        let outcome = self.answer();
        if self.transcript.current == Some(question) {
            self.transcript.current = before;
        }
        outcome
    }

    pub fn undo(&mut self) -> Result<()> {
        let question = self.transcript.last_question().context(|| "there is no message to take back")?;
        self.transcript.current = self.transcript.messages[question].parent;
        Ok(())
    }

    fn answer(&mut self) -> Result<()> {
        let input = self.fit()?;
        let mut reply = Entry::new(Speaker::Assistant, String::new());
        let mut printer = Printer::default();
        let show = |part| match part {
            ReplyPart::Reasoning(text) => {
                reply.reasoning += &text;
                printer.reasoning(&text);
                Ok(())
            }
            ReplyPart::Text(text) => {
                reply.text += &text;
                printer.answer(&text)
            }
            ReplyPart::Call(_) | ReplyPart::Arguments { .. } => bail!("the model called a tool, and it has none"),
        };
        let outcome = self.runtime.block_on(async {
            tokio::select! {
                biased;
                Ok(()) = tokio::signal::ctrl_c(), if self.is_interactive => Ok(None),
                finish = self.chat.reply(input, show) => finish.map(Some),
            }
        });
        if outcome.is_err() && reply.is_empty() {
            return outcome.map(drop);
        }
        let (ending, words) = match &outcome {
            Ok(Some(Finish::End | Finish::Stop(_))) => (None, None),
            Ok(Some(Finish::MaxTokens)) => (Some("limit"), Some("The reply reached the limit that -n sets.")),
            Ok(Some(Finish::ContextFull)) => (Some("context"), Some("The reply filled the context, which -c sets.")),
            Ok(None) => (Some("stopped"), Some("Stopped.")),
            Err(_) => (Some("interrupted"), None),
        };
        reply.ending = ending.map(String::from);
        self.transcript.push(reply);
        printer.finish()?;
        if let Some(words) = words {
            note(words);
        }
        outcome.map(drop)
    }

    /// The branch, less its oldest turns if they leave no room for a reply. A cut goes down to half of the context,
    /// since everything after it is computed again.
    fn fit(&mut self) -> Result<ChatInput> {
        let branch = self.transcript.branch();
        let context = self.chat.context();
        let room = (context / REPLY_SHARE).min(self.chat.most_reply_tokens().unwrap_or(usize::MAX));
        let count = |start: usize| self.chat.count_tokens(&self.input(&branch[start..]));
        let last = branch.len() - 1;
        let mut start = if self.left_out <= last { self.left_out } else { 0 };
        if count(start)? + room.max(1) > context {
            let least = count(last)?;
            ensure!(
                least < context,
                "the message was not sent: it takes {least} tokens, and the context, which -c sets, holds {context}"
            );
            let starts: Vec<_> = (start..last).filter(|&index| branch[index].role == Speaker::User).collect();
            let first_fit = starts.partition_point(|&index| !count(index).is_ok_and(|tokens| tokens <= context / 2));
            let cut = starts.get(first_fit).copied().unwrap_or(last);
            if cut > start {
                note(format_args!("The context is full, so the model no longer sees the first {cut} messages."));
            }
            start = cut;
        }
        let input = self.input(&branch[start..]);
        self.left_out = start;
        Ok(input)
    }

    fn input(&self, entries: &[&Entry]) -> ChatInput {
        let mut input = ChatInput::default();
        if !self.transcript.system.is_empty() {
            input.messages.push(Message::new(Role::System, &self.transcript.system));
        }
        for entry in entries.iter().filter(|entry| entry.role == Speaker::User || !entry.is_empty()) {
            let mut content = String::new();
            for url in &entry.images {
                content += &inserts::marker(input.images.len());
                input.images.push(self.images[url].clone());
            }
            let role = if entry.role == Speaker::User { Role::User } else { Role::Assistant };
            let message = Message::new(role, content + &entry.text);
            input.messages.push(Message { reasoning: entry.reasoning.clone(), ..message });
        }
        input
    }
}
