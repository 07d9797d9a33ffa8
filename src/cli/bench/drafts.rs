//! `segno bench drafts`: a whole engine's decode rate with drafts and without, in turns.

use std::sync::mpsc;

use super::table;
use crate::Token;
use crate::bench::statistics::median;
use crate::cli::engine::EngineArgs;
use crate::engine::{DraftOptions, Event, Request, Timings};
use crate::error::{Error, Result, ensure};
use crate::fleet::{self, LoadPlan, LoadedModel};
use crate::placement::Options;
use crate::sample::{Bias, Biased, Params, Sampler};

/// So much higher than the others, a logit is all but certain to be chosen before them.
const PREFERENCE: f32 = 100.0;

#[derive(Debug, clap::Args)]
#[group(id = "drafts")]
#[command(after_help = "A file from `segno synth --head` has random weights, so say how much is accepted: \
                        --spec-draft-n-max 3 --spec-synth-len 3.1 accepts 70% of the drafted tokens.")]
pub struct Args {
    /// Random tokens in each prompt
    #[arg(short = 'p', long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    n_prompt: u32,
    /// Tokens in each reply
    #[arg(short = 'n', long, default_value_t = 128, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    n_gen: u32,
    /// Keep prompts and replies to the vocabulary's first N tokens, as real text nearly does
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    first_tokens: Option<u32>,
    /// Timed turns, after one untimed turn
    #[arg(short, long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repetitions: u32,
    #[command(flatten)]
    engine: EngineArgs,
}

fn decode(loaded: &LoadedModel, prompt: &[Token], length: usize, params: &Params) -> Result<Timings> {
    let sampler = Sampler::new(params, &loaded.tokenizer, None, prompt)?;
    let request = Request { max_tokens: Some(length), ..Request::new(prompt.to_vec(), sampler) };
    let (sink, events) = mpsc::channel();
    let _submission = loaded.engines[0].submit(request, move |event| drop(sink.send(event)))?;
    for event in events {
        match event {
            Event::Done { timings, .. } => return Ok(timings),
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
    Err(Error::system("the engine has stopped"))
}

/// The first token comes from the prompt's last step.
fn rate(timings: &Timings) -> f64 {
    (timings.generated - 1) as f64 / timings.generation_time.as_secs_f64()
}

pub fn run(args: &Args) -> Result<()> {
    let length = args.n_gen as usize;
    let options = Options { context: Some(args.n_prompt as usize + length + 1), slots: 1, ..args.engine.options() };
    let files = args.engine.model.source.files()?;
    let (gguf, plan) = args.engine.plan(&files, options)?;
    let drafted = fleet::load(gguf, &plan)?;
    ensure!(drafted.engines[0].drafts(), "nothing to measure: drafts are off");
    let plain_plan = LoadPlan { draft: None, head: None, drafts: DraftOptions::off(), ..plan };
    let plain = fleet::load(args.engine.model.open(&files.path)?, &plain_plan)?;

    let mut rng = fastrand::Rng::with_seed(0);
    let vocabulary = drafted.tokenizer.vocab_size().min(drafted.model.vocabulary) as u32;
    let used = args.first_tokens.unwrap_or(vocabulary);
    ensure!(used <= vocabulary, "--first-tokens is {used}, and the model has {vocabulary}");
    let prefer = |token: u32| Bias { token: Biased::Id(token.into()), bias: PREFERENCE };
    let logit_bias = (0..args.first_tokens.unwrap_or(0)).map(prefer).collect();
    let mut params = Params { logit_bias, ignore_eos: true, ..Params::default() };
    let mut turns = Vec::new();
    for turn in 0..=args.repetitions {
        let prompt: Vec<_> = (0..args.n_prompt).map(|_| Token(rng.u32(..used))).collect();
        let length = if turn == 0 { length.min(8) } else { length };
        params.seed = turn;
        let pair = (decode(&plain, &prompt, length, &params)?, decode(&drafted, &prompt, length, &params)?);
        turns.extend((turn > 0).then_some(pair));
    }
    let middle = |of: fn(&(Timings, Timings)) -> f64| format!("{:.2}", median(turns.iter().map(of).collect()));
    let total = |of: fn(&Timings) -> usize| turns.iter().map(|(_, timings)| of(timings)).sum::<usize>();
    table::markdown_header(&["drafts", "plain t/s", "drafted t/s", "ratio", "accepted", "of"], 1)?;
    table::markdown_row(&[
        drafted.engines[0].draft_kinds().to_owned(),
        middle(|(plain, _)| rate(plain)),
        middle(|(_, drafted)| rate(drafted)),
        middle(|(plain, drafted)| rate(drafted) / rate(plain)),
        total(|timings| timings.accepted).to_string(),
        total(|timings| timings.drafted).to_string(),
    ])
}
