//! `segno run`: a chat in the terminal.

use std::io::{BufRead, IsTerminal, Write};

use super::engine::EngineArgs;
use super::log::{Log, LogArgs};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::fleet::LoadedModel;
use crate::placement::Options;
use crate::{Model, Reply, Sampling};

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
    /// 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature")]
    temp: Option<f32>,
    /// The same seed gives the same reply [default: a random one]
    #[arg(short, long)]
    seed: Option<u32>,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

pub fn run(args: Args, log: &Log) -> Result<()> {
    let (_, LoadedModel { gguf, tokenizer, mut engines, .. }) =
        args.engine.start(Options { slots: 1, ..args.engine.options() })?;
    log.hold();
    let model = Model::new(engines.remove(0), tokenizer, &gguf);
    let sampling =
        Sampling { temperature: args.temp, seed: args.seed, max_tokens: usize::try_from(args.n_predict).ok() };
    let mut history = Vec::from_iter(args.system_prompt.map(|text| ("system", text)));
    let mut converse = |text: &str| {
        let messages: Vec<_> =
            history.iter().map(|(role, text)| (*role, text.as_str())).chain([("user", text)]).collect();
        let answer = stream(model.chat(&messages, &sampling)?)?;
        history.extend([("user", text.to_owned()), ("assistant", answer)]);
        Result::<()>::Ok(())
    };
    if let Some(text) = &args.prompt {
        return converse(text);
    }
    let interactive = std::io::stdin().is_terminal();
    let mut lines = std::io::stdin().lock().split(b'\n');
    loop {
        log.show_held();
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

/// Shows a reply as it comes, and returns it.
fn stream(reply: Reply) -> Result<String> {
    let mut answer = String::new();
    for piece in reply {
        let text = piece?.text;
        // A model's output must not be able to drive the terminal.
        show(&text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', ""))?;
        answer += &text;
    }
    show("\n").map(|()| answer)
}

fn show(text: &str) -> Result<()> {
    let mut out = std::io::stdout().lock();
    out.write_all(text.as_bytes())
        .and_then(|()| out.flush())
        .map_err(|error| Error::system(format_args!("cannot print: {error}")))
}
