//! `segno run`: a chat in the terminal.

mod input;
mod repl;
mod screen;
mod session;
mod transcript;

use std::io::IsTerminal;
use std::path::PathBuf;

use self::input::{Input, piped_text};
use self::repl::Repl;
use self::session::Session;
use self::transcript::Transcript;
use super::engine::EngineArgs;
use super::flags::ChatFlags;
use super::log::{Log, LogArgs};
use super::service::{ServicePlan, TemplateArgs};
use crate::error::{Context, Result};
use crate::fleet::Policy;
use crate::placement::Options;
use crate::server::{Features, LocalChat};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, or a repository as OWNER/NAME[:QUANT]
    #[arg(value_name = "MODEL")]
    name: Option<PathBuf>,
    /// Answer this one message, followed by what is piped in, and exit
    #[arg(short, long, allow_hyphen_values = true, value_name = "TEXT")]
    prompt: Option<String>,
    /// The system message
    #[arg(long, visible_alias = "sys", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// An image to send with the first message
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Go on with a conversation that /save or the page wrote
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Go on with the last conversation
    #[arg(long = "continue", conflicts_with = "resume")]
    resume_last: bool,
    /// Keep neither what is typed nor the conversation for later
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    pub log: LogArgs,
    #[command(flatten)]
    flags: ChatFlags,
}

impl Args {
    fn load(&self) -> Result<LocalChat> {
        self.flags.check()?;
        let features = Features {
            context_shift: self.flags.is_on("context-shift"),
            show_special: self.flags.is_on("special"),
            parse_replies: !self.flags.is_on("skip-chat-parsing"),
            ..Features::default()
        };
        let plan = ServicePlan {
            template: self.template.source()?,
            defaults: self.flags.request_defaults()?,
            features,
            aliases: Vec::new(),
            tags: Vec::new(),
            route: Policy::RoundRobin,
        };
        plan.start(&self.engine, Options { slots: 1, ..self.engine.options() }).map(LocalChat::new)
    }
}

pub fn run(mut args: Args, log: &Log) -> Result<()> {
    if let Some(name) = &args.name {
        args.engine.model.source.choose(name);
    }
    let state = crate::folders::state();
    let last_file = state.as_ref().map(|folder| folder.join("last-conversation.json"));
    if args.resume_last {
        let last = last_file.clone().filter(|path| path.exists());
        args.resume = Some(last.context(|| "--continue: no conversation has been kept yet")?);
    }
    let resumed = args.resume.as_deref().map(Transcript::read).transpose()?;
    let mut transcript = resumed.unwrap_or_else(|| Transcript::new(String::new()));
    if let Some(system) = &args.system_prompt {
        transcript.system = system.clone();
    }
    let only_message = args.prompt.as_deref().map(with_piped_text).transpose()?;

    let is_interactive = only_message.is_none() && std::io::stdin().is_terminal();
    let mut session = Session::new(args.load()?, is_interactive)?;
    log.hold();
    session.replace(transcript)?;
    for path in &args.image {
        session.attach(path)?;
    }
    if let Some(text) = only_message {
        return session.say(text);
    }

    let state = state.filter(|_| is_interactive && !args.no_history);
    if let Some(folder) = &state
        && let Err(error) = std::fs::create_dir_all(folder)
    {
        tracing::warn!("cannot make {}: {error}", folder.display());
    }
    let keeps_last = state.is_some();
    let input = if is_interactive { Input::terminal(state.map(|folder| folder.join("history")))? } else { Input::Pipe };
    Repl { session, input, own_file: args.resume, last_file, keeps_last }.run(log)
}

fn with_piped_text(prompt: &str) -> Result<String> {
    let piped = piped_text()?;
    let parts: Vec<_> = [prompt, piped.trim_end()].into_iter().filter(|part| !part.is_empty()).collect();
    Ok(parts.join("\n\n"))
}
