//! Cases of what a step can ask for, and of what it can take from another.

use std::sync::Arc;

use super::*;
use crate::Token;
use crate::backend::sequences::Sequences;
use crate::backend::{Backend, Limits};
use crate::check::random::TOKENS;

const WIDTH: usize = 8269;

/// How a script hands one step's results to the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passing {
    /// It waits for each step, and reads its results.
    ThroughHost,
    OnDevice,
}

pub fn all() -> Vec<Case> {
    let shortlist = |(top_k, ties)| wanting(&format!("top {top_k}"), vec![Want::Shortlist(top_k)], ties);
    let mut cases: Vec<Case> = [(1, false), (16, false), (13, true), (5000, false)].map(shortlist).into();
    let score = |token, shortlist| Want::Score { token: Token(token), shortlist };
    cases.extend([
        wanting("top token", vec![Want::Token], true),
        wanting("top scores", vec![score(0, 0), score(WIDTH as u32 - 1, 0), score(4097, 0)], false),
        wanting("top mixed", vec![score(77, 5), Want::Logits, Want::Token, Want::Shortlist(3)], false),
        drawing("top draws from picked runs", Want::Shortlist(16), 16, false),
        drawing("top draws from whole rows", Want::Logits, MOST_TOP_K, false),
        drawing("top draws among ties", Want::Logits, 40, true),
        Case::of("step hidden rows as another program's input", EXACT, Subject::Script(hidden_rows)),
        Case::of("step chained tokens, two in flight", EXACT, Subject::Script(chained_tokens)),
    ]);
    cases
}

fn wanting(name: &str, wants: Vec<Want>, ties: bool) -> Case {
    let build = move |r: &mut Random| {
        let x = if ties { r.table(WIDTH, |rng, _| f32::from(rng.i8(..-64))) } else { r.input(WIDTH) };
        OpKind::GatherRows(x)
    };
    Case { wants, ..Case::new(format!("{name} of {WIDTH}"), 1e-6, &[&[1], &[1, 2], &[10]], build) }
}

fn drawing(name: &str, want: Want, top_k: usize, ties: bool) -> Case {
    let plain = Sampling { top_k: top_k as u32, ..Sampling::GREEDY };
    let mut samplings = vec![
        Sampling::GREEDY,
        plain,
        Sampling { top_p: 0.43, temperature: 0.01, ..plain },
        Sampling { min_p: 0.98, temperature: 1.7, ..plain },
    ];
    if want == Want::Logits {
        samplings.push(Sampling { vocabulary: 14, banned: std::array::from_fn(|token| token as u32 + 2), ..plain });
    }
    Case { samplings, ..wanting(name, vec![want], ties) }
}

fn load(device: &dyn Device, program: &Program) -> Result<Box<dyn Backend>> {
    let limits = Sequences::new(&program.cache, 1, 16, 0).limits(16, 16, CacheType::F16);
    device.load(program, &Limits { poison: true, ..limits })
}

fn step_of(tokens: impl IntoIterator<Item = u32>) -> Step {
    let tokens: Vec<Token> = tokens.into_iter().map(Token).collect();
    let mut step = Step::default();
    step.push(&tokens, 0, Vec::new(), None, tokens.len());
    step
}

/// Two programs multiply by one weight. The second takes rows that the first has kept, after that has been unloaded.
fn hidden_rows(device: &dyn Device, seed: u64, passing: Passing) -> Result<Vec<f32>> {
    let mut r = Random::new(seed);
    let shared = r.linear(DType::F32, 1, 45, 45, false);
    let x = r.input(45);
    let hidden = r.ops.push(OpKind::Matmul(plain(x, vec![shared.clone()])));
    r.ops.expose("hidden", hidden);
    r.ops.push(OpKind::Elementwise(Elementwise::SoftCap { x: hidden, cap: 1.0 }));
    let mut first = load(device, &r.ops.finish())?;

    let mut ops = Builder::default();
    let x = ops.input("rows", 45);
    ops.push(OpKind::Matmul(plain(x, vec![shared])));
    let mut second = load(device, &ops.finish())?;

    let mut step = step_of(0..9);
    step.hidden = [5..9, 1..3].map(|rows| HiddenRows { name: "hidden", rows }).into();
    let mut blocks = first.compute(&step)?.hidden;
    let mut results = first.run(&step_of(20..29))?.to_vec();
    drop(first);
    for block in &mut blocks {
        let rows = block.to_host()?.into_owned();
        results.extend(&rows);
        if passing == Passing::ThroughHost {
            *block = Arc::new(rows);
        }
    }
    blocks.push(Arc::new(vec![0.5; 45]));
    let mut step = step_of([0; 7]);
    let input = |(rows, first_row)| InputRows { name: "rows", first_row, rows };
    step.inputs = blocks.into_iter().zip([3, 0, 2]).map(input).collect();
    results.extend_from_slice(second.run(&step)?);
    Ok(results)
}

/// Decodes three sequences greedily. Each step takes their tokens in another order.
fn chained_tokens(device: &dyn Device, seed: u64, passing: Passing) -> Result<Vec<f32>> {
    let mut r = Random::new(seed);
    let logits = r.input(TOKENS);
    r.ops.push(OpKind::GatherRows(logits));
    let mut backend = load(device, &r.ops.finish())?;
    let mut results = Vec::new();
    let mut redeem = |backend: &mut dyn Backend, ticket| -> Result<Vec<u32>> {
        let found = backend.wait(ticket)?;
        results.extend_from_slice(&found.logits[..TOKENS]);
        results.extend(found.summaries.iter().flat_map(|summary| [summary.best as f32, summary.log_total]));
        Ok(found.summaries.iter().map(|summary| summary.best).collect())
    };
    let wanting = |step| Step { wants: vec![Want::Logits, Want::Token, Want::Token], ..step };
    let mut ticket = backend.submit(&wanting(step_of([3, 14, 15])))?;
    for _ in 0..5 {
        ticket = if passing == Passing::OnDevice {
            let chained = (0..3).map(|row| ChainedToken { row, output: (row + 1) % 3 }).collect();
            let next = backend.submit(&wanting(Step { chained, ..step_of([0; 3]) }))?;
            redeem(&mut *backend, ticket)?;
            next
        } else {
            let best = redeem(&mut *backend, ticket)?;
            backend.submit(&wanting(step_of([best[1], best[2], best[0]])))?
        };
    }
    redeem(&mut *backend, ticket)?;
    Ok(results)
}
