//! From an input's hidden states to its embedding or its score: the pooling, and a small program after it.

use super::blocks::net::{FEATURES, HIDDEN, Net};
use crate::error::{Result, bail, ensure};
use crate::program::{Activation, Program};

/// As `--pooling` names them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Pooling {
    /// A vector for each token
    None,
    Mean,
    /// The first token's
    Cls,
    Last,
    /// A score from the model's classifier
    Rank,
}

#[derive(Clone)]
pub struct Embedding {
    /// Never [`Pooling::Rank`], which comes to one of the others and a classifier.
    pub pooling: Pooling,
    /// From pooled rows as [`FEATURES`] to [`HIDDEN`].
    pub head: Option<Program>,
    /// The length of the vector that comes of it all.
    pub width: usize,
    pub score: Option<Score>,
    /// How many texts of one input the model tells apart.
    pub segments: usize,
}

/// What a reranker's score is of its classifier's logits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Score {
    FirstLogit,
    /// Of "yes" against "no".
    FirstProbability,
}

impl Score {
    pub fn of(self, logits: &[f32]) -> f32 {
        match self {
            Self::FirstLogit => logits[0],
            Self::FirstProbability => logits.iter().map(|logit| (logit - logits[0]).exp()).sum::<f32>().recip(),
        }
    }
}

/// Scales a vector to a norm of 1, as llama-server's `embd_normalize` says: -1 not at all, 0 to a largest magnitude
/// of 32,760, and from 1 on by that p-norm.
pub fn normalise(values: &mut [f32], norm: i64) {
    let sizes = values.iter().map(|value| f64::from(value.abs()));
    let length = match norm {
        ..0 => return,
        0 => sizes.fold(0.0, f64::max) / 32_760.0,
        2 => sizes.map(|size| size * size).sum::<f64>().sqrt(),
        _ => sizes.map(|size| size.powf(norm as f64)).sum::<f64>().powf((norm as f64).recip()),
    };
    for value in values.iter_mut().filter(|_| length > 0.0) {
        *value = (f64::from(*value) / length) as f32;
    }
}

fn stated(net: &Net, key: &str) -> Result<Option<Pooling>> {
    Ok(match net.opt::<i32>(key)? {
        None | Some(-1) => None,
        Some(0) => Some(Pooling::None),
        Some(1) => Some(Pooling::Mean),
        Some(2) => Some(Pooling::Cls),
        Some(3) => Some(Pooling::Last),
        Some(4) => Some(Pooling::Rank),
        Some(other) => bail!("the file's {key} is {other}, which is not a known pooling: give --pooling"),
    })
}

/// The pooling that the file states or implies. A decoder that states none is not made for embeddings.
pub fn own_pooling(net: &Net) -> Result<Option<Pooling>> {
    let has_classifier = net.has("cls.output") || net.has("cls");
    let implied = if has_classifier { Pooling::Rank } else { Pooling::Mean };
    Ok(stated(net, "pooling_type")?.or(net.is_encoder.then_some(implied)))
}

/// `net` has finished its own program.
pub fn build(net: &mut Net, pooling: Pooling) -> Result<Embedding> {
    let features = net.ops.input(FEATURES, net.width);
    let is_modern = net.architecture == "modern-bert";
    let mut x = features;
    let segments = if net.has("token_types") { net.weight("token_types", net.width, None, 1)?.rows } else { 1 };
    let mut embedding = Embedding { pooling, head: None, width: 0, score: None, segments };
    if pooling == Pooling::Rank {
        ensure!(net.has("cls") || net.has("cls.output"), "the model has no classifier to rank with: use a reranker");
        if net.has("cls") {
            let usual = if is_modern { Activation::GeluErf } else { Activation::Tanh };
            x = net.project(x, None, vec![net.linear("cls", x.width, None)?]);
            x = net.activate(x, net.activation("classifier.activation")?.unwrap_or(usual));
        }
        if net.has("cls.norm") {
            x = net.layer_norm("cls.norm", x)?;
        }
        if net.has("cls.output") {
            x = net.project(x, None, vec![net.linear("cls.output", x.width, None)?]);
        }
        embedding.pooling = match stated(net, "classifier.pooling_type")? {
            Some(Pooling::None | Pooling::Rank) => bail!("the file's classifier.pooling_type gives no single vector"),
            Some(stated) => stated,
            None if !net.is_encoder => Pooling::Last,
            None if is_modern => Pooling::Mean,
            None => Pooling::Cls,
        };
        embedding.score =
            Some(if net.is_encoder || x.width == 1 { Score::FirstLogit } else { Score::FirstProbability });
    } else {
        for name in ["dense_2", "dense_3"] {
            if net.has(name) {
                x = net.project(x, None, vec![net.linear(name, x.width, None)?]);
            }
        }
    }
    embedding.width = x.width;
    if x != features {
        net.ops.expose(HIDDEN, x);
        embedding.head = Some(std::mem::take(&mut net.ops).finish());
    }
    Ok(embedding)
}
