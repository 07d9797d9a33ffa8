//! Turns a GGUF file into a [`Program`]: one small file for each family, over shared blocks.

#[cfg(test)]
mod adapter_tests;
mod bert;
mod blocks;
mod cohere2;
mod deepseek2;
mod deepseek4;
mod embedding;
mod falcon_h1;
#[cfg(test)]
mod file_tests;
mod gemma3;
mod gemma4;
mod glm;
mod glm5;
mod gpt_oss;
mod granite;
pub mod heads;
mod kimi_linear;
mod laguna;
mod lfm;
mod llama;
mod mamba;
mod modern_bert;
mod muse;
mod nemotron_h;
mod olmo2;
mod qwen4;
mod qwen_hybrid;
mod qwen_vl;
mod step35;
#[cfg(test)]
mod tests;
mod vision;

pub use bert::SEGMENT_AXIS;
use blocks::lora::Adapters;
pub use blocks::net::{FEATURES, HIDDEN, MEDIA};
use blocks::net::{Layer, Net};
pub use embedding::{Embedding, Pooling, normalise};
pub use vision::{Geometry, Projector, Sizing, TokenLimits};

use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::program::Program;

pub struct Model {
    pub architecture: String,
    pub program: Program,
    /// The context length that the model was trained for.
    pub trained_context: usize,
    /// The tokens that it has embeddings for.
    pub vocabulary: usize,
    /// It attends both ways, keeps nothing and has no logits.
    pub is_encoder: bool,
    /// The length of a row of the input [`MEDIA`].
    pub media_width: usize,
    /// Whether an image's cells attend to each other both ways, and so have to be in one step.
    pub images_see_ahead: bool,
    /// Present if the program has the output [`HIDDEN`].
    pub embedding: Option<Embedding>,
}

/// What a program does beyond what its file implies.
#[derive(Default)]
pub struct Extras<'a> {
    /// It takes the rows of media tokens from the input [`MEDIA`].
    pub images: bool,
    /// It gives embeddings, even if the file does not say how.
    pub embeddings: bool,
    /// In place of the file's.
    pub pooling: Option<Pooling>,
    /// LoRA files, each with its name. The program takes a scale for each.
    pub adapters: &'a [(String, Gguf)],
}

#[derive(Clone, Copy)]
enum Family {
    /// A plain embedding, layers like this, and a plain head. A draft head has one more such layer.
    Layers(Layer),
    Whole(fn(&mut Net) -> Result<()>),
}

use Family::{Layers, Whole};

const FAMILIES: &[(&str, Family)] = &[
    ("llama", Layers(llama::llama)),
    ("mistral3", Layers(llama::llama)),
    ("smollm3", Layers(llama::smollm3)),
    ("seed_oss", Layers(llama::seed_oss)),
    ("phi3", Layers(llama::phi3)),
    ("qwen2", Layers(llama::qwen)),
    ("qwen2moe", Layers(llama::qwen2moe)),
    ("qwen2vl", Whole(qwen_vl::qwen2vl)),
    ("qwen3", Layers(llama::qwen)),
    ("qwen3moe", Layers(llama::qwen)),
    ("qwen3vl", Whole(qwen_vl::qwen3vl)),
    ("qwen3vlmoe", Whole(qwen_vl::qwen3vl)),
    ("qwen3next", Layers(qwen_hybrid::qwen3next)),
    ("qwen35", Layers(qwen_hybrid::qwen35)),
    ("qwen35moe", Layers(qwen_hybrid::qwen35)),
    ("qwen4exp", Whole(qwen4::build)),
    ("gemma2", Whole(gemma3::gemma2)),
    ("gemma3", Whole(gemma3::gemma3)),
    ("gemma4", Whole(gemma4::build)),
    ("gpt-oss", Layers(gpt_oss::layer)),
    ("granite", Whole(granite::build)),
    ("granitemoe", Whole(granite::build)),
    ("granitehybrid", Whole(granite::build)),
    ("glm4", Layers(glm::glm4)),
    ("glm4moe", Layers(glm::glm4moe)),
    ("glm5-next", Whole(glm5::build)),
    ("deepseek2", Layers(deepseek2::layer)),
    ("deepseek4", Whole(deepseek4::build)),
    ("kimi-linear", Layers(kimi_linear::layer)),
    ("minimax-m2", Layers(llama::qwen)),
    ("laguna", Layers(laguna::layer)),
    ("step35", Layers(step35::layer)),
    ("olmo2", Layers(olmo2::layer)),
    ("cohere2", Whole(cohere2::build)),
    ("muse-glimmer", Whole(muse::build)),
    ("lfm2", Whole(lfm::lfm2)),
    ("lfm2moe", Whole(lfm::lfm2)),
    ("lfm3", Layers(lfm::lfm3)),
    ("mamba", Layers(mamba::mamba)),
    ("mamba2", Layers(mamba::mamba2)),
    ("falcon-h1", Layers(falcon_h1::layer)),
    ("nemotron_h", Layers(nemotron_h::layer)),
    ("nemotron_h_moe", Layers(nemotron_h::layer)),
];

const ENCODERS: &[(&str, Family)] = &[
    ("bert", Whole(bert::bert)),
    ("nomic-bert", Whole(bert::nomic)),
    ("modern-bert", Whole(modern_bert::build)),
    ("gemma-embedding", Whole(gemma3::gemma3)),
];

fn family(architecture: &str) -> Result<Family> {
    let (_, family) = FAMILIES.iter().chain(ENCODERS).find(|(name, _)| *name == architecture).context(|| {
        let known: Vec<_> = FAMILIES.iter().chain(ENCODERS).map(|(name, _)| *name).collect();
        format!("unknown architecture {architecture:?}: use a model of {}", known.join(", "))
    })?;
    Ok(*family)
}

pub fn check_architecture(architecture: &str) -> Result<()> {
    family(architecture).map(drop)
}

/// LongRoPE has one set of factors for its original context and one for any longer, which is the default. This notes
/// the choice for sequences of so many tokens in the metadata, where the model and its fingerprint find it.
pub fn choose_rope_factors(gguf: &mut Gguf, context: usize) -> Result<()> {
    if gguf.tensor("rope_factors_short.weight").is_none() {
        return Ok(());
    }
    let architecture: String = gguf.req("general.architecture")?;
    if context <= gguf.req(&format!("{architecture}.rope.scaling.original_context_length"))? {
        gguf.set_override(&format!("{architecture}.{}=bool:true", blocks::rope::SHORT_FACTORS))?;
    }
    Ok(())
}

/// One of a family's layers, if it has nothing else between its embedding and its logits.
fn plain_layer(architecture: &str) -> Option<Layer> {
    match FAMILIES.iter().find(|(name, _)| *name == architecture)? {
        (_, Layers(layer)) => Some(*layer),
        (_, Whole(_)) => None,
    }
}

impl Model {
    pub fn new(gguf: &Gguf) -> Result<Self> {
        Self::with(gguf, &Extras::default())
    }

    pub fn with(gguf: &Gguf, extras: &Extras) -> Result<Self> {
        ensure!(!heads::is_head(gguf), "this is a draft head, not a model: give it with -md beside its model");
        let architecture: String = gguf.req("general.architecture")?;
        let family = family(&architecture)?;
        ensure!(
            !gguf.metadata().any(|(key, _)| key.starts_with("prism.hadamard.")),
            "its weights need a Hadamard transform (prism.hadamard), which is not supported: use another file of the model"
        );
        let mut net = Net::new(gguf, &architecture)?;
        net.takes_images = extras.images;
        net.is_encoder =
            ENCODERS.iter().any(|(name, _)| *name == architecture) || net.opt("attention.causal")? == Some(false);
        ensure!(!(net.is_encoder && extras.images), "an encoder takes no images: give --no-mmproj");
        let pooling = match extras.pooling {
            Some(pooling) => Some(pooling),
            None => embedding::own_pooling(&net)?.or(extras.embeddings.then_some(Pooling::None)),
        };
        net.shows_hidden = pooling.is_some();
        net.adapters = Adapters::new(extras.adapters, gguf)?;
        match family {
            Layers(layer) => net.decoder(layer)?,
            Whole(build) => build(&mut net)?,
        }
        std::mem::take(&mut net.adapters).finish()?;
        let program = std::mem::take(&mut net.ops).finish();
        ensure!(!net.is_encoder || program.cache.groups.is_empty(), "this architecture cannot attend both ways");
        let embedding = pooling.map(|pooling| embedding::build(&mut net, pooling)).transpose()?;
        let trained_context = net.size("context_length")?;
        net.check_model_is_read()?;
        Ok(Self {
            vocabulary: net.weight("token_embd", net.width, None, 1)?.rows,
            program,
            trained_context,
            is_encoder: net.is_encoder,
            media_width: net.media.map_or(net.width, |media| media.width),
            images_see_ahead: net.images_see_ahead,
            embedding,
            architecture,
        })
    }
}
