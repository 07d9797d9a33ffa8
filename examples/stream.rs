//! Loads a model and streams its answer: `cargo run --release --example stream -- "Why is the sky blue?"`

use std::io::Write;

use segno::{Model, Options, Sampling};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let question = std::env::args().nth(1).unwrap_or("What is the capital of France?".into());
    let model = Model::from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", &Options::default())?;
    let mut sampling = Sampling::default();
    sampling.max_tokens = Some(200);
    for piece in model.chat(&[("user", &question)], &sampling)? {
        print!("{}", piece?.text);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
