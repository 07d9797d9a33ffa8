//! `segno run`: a chat in the terminal.

use std::io::{BufRead, IsTerminal, Write};
use std::sync::mpsc;

use serde_json::{Value, json};

use super::engine::{EngineArgs, Started};
use crate::engine::{Event, Options, Request};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::sample::{Params, Sampler};
use crate::text::{Chat, ChatTemplate};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Answer this one message and exit
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system message
    #[arg(long, visible_alias = "sys", value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// The most tokens in a reply; -1 sets no limit
    #[arg(short = 'n', long, alias = "predict", default_value_t = -1, allow_negative_numbers = true, value_name = "N")]
    n_predict: i64,
    /// 0 always takes the likeliest token
    #[arg(long, alias = "temperature", default_value_t = Params::default().temperature)]
    temp: f32,
    /// The same seed gives the same reply [default: a random one]
    #[arg(short, long)]
    seed: Option<u32>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<()> {
    let started = args.engine.start(&Options { slots: 1, ..args.engine.options() })?;
    let template = ChatTemplate::from_gguf(&started.gguf, &started.tokenizer)?;
    let defaults = Params::default();
    let params = Params { temperature: args.temp, seed: args.seed.unwrap_or(defaults.seed), ..defaults };
    let mut messages: Vec<_> = args.system_prompt.iter().map(|text| message("system", text)).collect();
    let mut converse = |text: &str| {
        messages.push(message("user", text));
        let answer = reply(&started, &template, &params, &messages, usize::try_from(args.n_predict).ok());
        match &answer {
            Ok(answer) => messages.push(message("assistant", answer)),
            Err(_) => drop(messages.pop()),
        }
        answer.map(drop)
    };
    if let Some(text) = &args.prompt {
        return converse(text);
    }
    let interactive = std::io::stdin().is_terminal();
    let mut lines = std::io::stdin().lock().split(b'\n');
    loop {
        if interactive {
            show("\n> ")?;
        }
        let Some(line) = lines.next().transpose().context(|| "cannot read the input")? else { return Ok(()) };
        let outcome = match String::from_utf8_lossy(&line).trim_start_matches('\u{FEFF}').trim() {
            "" => Ok(()),
            "/exit" => return Ok(()),
            text => converse(text),
        };
        match outcome {
            Err(error) if interactive && error.kind() != ErrorKind::System => tracing::error!("{error}"),
            outcome => outcome?,
        }
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Streams the reply to the terminal, and returns it.
fn reply(
    with: &Started,
    template: &ChatTemplate,
    params: &Params,
    messages: &[Value],
    most: Option<usize>,
) -> Result<String> {
    let prompt = template.render(&Chat { messages, add_generation_prompt: true, ..Chat::default() })?.tokens;
    let sampler = Sampler::new(params, &with.tokenizer, None, &prompt)?;
    let (sink, events) = mpsc::channel();
    let request = Request { max_tokens: most, ..Request::new(prompt, sampler) };
    let _submission = with.engines[0].submit(request, move |event| drop(sink.send(event)))?;
    let mut answer = String::new();
    for event in events {
        match event {
            Event::Token { text, .. } | Event::Done { text, .. } => {
                // A model's output must not be able to drive the terminal.
                show(&text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', ""))?;
                answer += &text;
            }
            Event::Progress { .. } => {}
            Event::Failed(error) => return Err(error),
        }
    }
    show("\n").map(|()| answer)
}

fn show(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(text.as_bytes())
        .and_then(|()| out.flush())
        .map_err(|error| Error::system(format_args!("cannot print: {error}")))
}
