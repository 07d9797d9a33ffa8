//! Sampling settings, under llama-server's names and with its defaults.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Context, Error, Result, bail, ensure};

/// The seed that asks for a random one. Clients write it as -1.
pub const RANDOM_SEED: u32 = u32::MAX;
const MAX_BREAKERS: usize = 64;
const MAX_BREAKER_BYTES: usize = 256;
const MAX_STAGES: usize = 64;

/// Declares each field once, for the struct, its default and its parser. A second name is SGLang's.
macro_rules! params {
    ($($(#[$doc:meta])* $name:ident $(| $alias:ident)?: $type:ty = $default:expr,)*) => {
        #[derive(Debug, Clone, PartialEq, Serialize)]
        pub struct Params {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Params {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Params {
            /// These settings with a request's on top. Other keys and nulls are ignored; an error names its field.
            pub fn overridden(&self, request: &Map<String, Value>) -> Result<Self> {
                let mut params = self.clone();
                let given = |key: &str| request.get_key_value(key).filter(|(_, value)| !value.is_null());
                $(if let Some((key, value)) = given(stringify!($name))$(.or(given(stringify!($alias))))? {
                    params.$name = Field::parse(value).map_err(|error| error.during(key))?;
                })*
                params.normalized()
            }
        }
    };
}

params! {
    seed | sampling_seed: u32 = RANDOM_SEED,
    /// 0 or less picks the likeliest token.
    temperature: f32 = 0.8,
    dynatemp_range: f32 = 0.0,
    dynatemp_exponent: f32 = 1.0,
    /// 0 or less keeps every token.
    top_k: i32 = 40,
    top_p: f32 = 0.95,
    min_p: f32 = 0.05,
    top_n_sigma: f32 = -1.0,
    xtc_probability: f32 = 0.0,
    xtc_threshold: f32 = 0.1,
    typical_p: f32 = 1.0,
    /// -1 looks at the whole context.
    repeat_last_n: i32 = 64,
    repeat_penalty | repetition_penalty: f32 = 1.0,
    presence_penalty: f32 = 0.0,
    frequency_penalty: f32 = 0.0,
    dry_multiplier: f32 = 0.0,
    dry_base: f32 = 1.75,
    dry_allowed_length: usize = 2,
    /// -1 looks at the whole context.
    dry_penalty_last_n: i32 = 64,
    dry_sequence_breakers: Vec<String> = ["\n", ":", "\"", "*"].map(String::from).into(),
    /// 1 or 2 replaces `samplers` with temperature and that version of Mirostat.
    mirostat: i32 = 0,
    mirostat_tau: f32 = 5.0,
    mirostat_eta: f32 = 0.1,
    adaptive_target: f32 = -1.0,
    adaptive_decay: f32 = 0.9,
    ignore_eos: bool = false,
    logit_bias: Vec<Bias> = Vec::new(),
    n_probs: usize = 0,
    min_keep: usize = 0,
    post_sampling_probs: bool = false,
    samplers: Vec<Stage> = STAGES[..9].iter().map(|&(stage, ..)| stage).collect(),
}

impl Params {
    /// The settings of one of a request's completions, which must not all draw alike.
    pub fn for_completion(&self, index: usize) -> Self {
        let seed =
            if self.seed == RANDOM_SEED { RANDOM_SEED } else { self.seed.wrapping_add(index as u32) % RANDOM_SEED };
        Self { seed, ..self.clone() }
    }

    /// Clamps what llama-server clamps, and refuses what has no meaning.
    pub(super) fn normalized(mut self) -> Result<Self> {
        for chance in [&mut self.top_p, &mut self.min_p, &mut self.xtc_probability, &mut self.xtc_threshold] {
            *chance = chance.clamp(0.0, 1.0);
        }
        self.temperature = self.temperature.max(0.0);
        self.top_k = self.top_k.max(0);
        self.mirostat = self.mirostat.clamp(0, 2);
        self.adaptive_target = self.adaptive_target.min(1.0);
        if self.dry_base < 1.0 {
            self.dry_base = Self::default().dry_base;
        }
        ensure!(self.repeat_last_n >= -1, "repeat_last_n: must be -1 or more");
        ensure!(self.dry_penalty_last_n >= -1, "dry_penalty_last_n: must be -1 or more");
        ensure!(self.repeat_penalty > 0.0, "repeat_penalty: must be above 0, and 1 switches it off");
        ensure!((0.0..=0.99).contains(&self.adaptive_decay), "adaptive_decay: must be between 0 and 0.99");
        ensure!(self.samplers.len() <= MAX_STAGES, "samplers: at most {MAX_STAGES} are allowed");
        let mut seen = std::collections::HashSet::new();
        self.dry_sequence_breakers.retain(|breaker| !breaker.is_empty() && seen.insert(breaker.clone()));
        ensure!(
            seen.len() <= MAX_BREAKERS && seen.iter().all(|breaker| breaker.len() <= MAX_BREAKER_BYTES),
            "dry_sequence_breakers: at most {MAX_BREAKERS} distinct strings of {MAX_BREAKER_BYTES} bytes are allowed"
        );
        Ok(self)
    }
}

/// One step of the sampling chain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    TypP,
    TopP,
    MinP,
    Xtc,
    Temperature,
    AdaptiveP,
    Infill,
}

/// Each stage's letter, and its names without `_` or `-`. The first nine are the default chain.
const STAGES: [(Stage, char, &[&str]); 11] = [
    (Stage::Penalties, 'e', &["penalties"]),
    (Stage::Dry, 'd', &["dry"]),
    (Stage::TopNSigma, 's', &["topnsigma"]),
    (Stage::TopK, 'k', &["topk"]),
    (Stage::TypP, 'y', &["typp", "typ", "typical", "typicalp"]),
    (Stage::TopP, 'p', &["topp", "nucleus"]),
    (Stage::MinP, 'm', &["minp"]),
    (Stage::Xtc, 'x', &["xtc"]),
    (Stage::Temperature, 't', &["temperature", "temp"]),
    (Stage::AdaptiveP, 'a', &["adaptivep"]),
    (Stage::Infill, 'i', &["infill"]),
];

/// An amount added to logits. Minus infinity bans.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Bias {
    pub token: Biased,
    pub bias: f32,
}

impl Bias {
    /// About the most tokens that it stands for.
    pub fn size(&self) -> usize {
        match &self.token {
            Biased::Id(_) => 1,
            Biased::Text(text) => 1 + text.len(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Biased {
    Id(i64),
    /// Every token of this text.
    Text(String),
}

/// Clients may write 1 as `1.0`.
pub fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64))
}

trait Field: Sized {
    fn parse(value: &Value) -> Result<Self>;
}

impl Field for bool {
    fn parse(value: &Value) -> Result<Self> {
        value.as_bool().context(|| "must be true or false")
    }
}

impl Field for f32 {
    fn parse(value: &Value) -> Result<Self> {
        // The bound keeps sums and products of settings finite.
        Ok(value.as_f64().context(|| "must be a number")?.clamp(-1e18, 1e18) as f32)
    }
}

impl Field for i64 {
    fn parse(value: &Value) -> Result<Self> {
        integer(value).context(|| "must be an integer")
    }
}

impl Field for i32 {
    fn parse(value: &Value) -> Result<Self> {
        Ok(i64::parse(value)?.clamp(i32::MIN.into(), i32::MAX.into()) as i32)
    }
}

/// Seeds wrap: -1 is [`RANDOM_SEED`], and 64-bit ones are accepted.
impl Field for u32 {
    fn parse(value: &Value) -> Result<Self> {
        value.as_u64().map_or_else(|| Ok(i64::parse(value)? as u32), |seed| Ok(seed as u32))
    }
}

impl Field for usize {
    fn parse(value: &Value) -> Result<Self> {
        usize::try_from(i32::parse(value)?).ok().context(|| "must be 0 or more")
    }
}

impl Field for Vec<String> {
    fn parse(value: &Value) -> Result<Self> {
        Self::deserialize(value).ok().context(|| "must be an array of strings")
    }
}

/// Names in an array, or letters in a string. Clients still list retired samplers, so unknown ones are skipped.
impl Field for Vec<Stage> {
    fn parse(value: &Value) -> Result<Self> {
        let found: Vec<_> = match value.as_str() {
            Some(letters) => letters.chars().map(|letter| STAGES.iter().find(|stage| stage.1 == letter)).collect(),
            None => Vec::<String>::parse(value)?
                .iter()
                .map(|name| name.to_lowercase().replace(['_', '-'], ""))
                .map(|name| STAGES.iter().find(|stage| stage.2.contains(&name.as_str())))
                .collect(),
        };
        if found.contains(&None) {
            tracing::warn!("samplers: unknown names are skipped");
        }
        Ok(found.into_iter().flatten().map(|stage| stage.0).collect())
    }
}

/// `[[token, bias], ...]`, OpenAI's `{"id": bias}`, or the `[{"token", "bias"}, ...]` that replies report.
impl Field for Vec<Bias> {
    fn parse(value: &Value) -> Result<Self> {
        let entry = |token: Biased, bias: &Value| {
            let banned = matches!(bias, Value::Bool(false) | Value::Null);
            Ok(Bias { token, bias: if banned { f32::NEG_INFINITY } else { f32::parse(bias)? } })
        };
        let pair = |item: &Value| {
            let (token, bias) = match item {
                Value::Array(pair) if pair.len() == 2 => (&pair[0], &pair[1]),
                Value::Object(_) => (&item["token"], &item["bias"]),
                _ => bail!("each entry must be [token, bias]"),
            };
            entry(
                token.as_str().map_or_else(|| i64::parse(token).map(Biased::Id), |s| Ok(Biased::Text(s.into())))?,
                bias,
            )
        };
        let key = |key: &String| key.parse().map_or_else(|_| Biased::Text(key.clone()), Biased::Id);
        match value {
            Value::Array(items) => items.iter().map(pair).collect(),
            Value::Object(map) => map.iter().map(|(token, bias)| entry(key(token), bias)).collect(),
            _ => Err(Error::invalid("must be an array of [token, bias] or an object")),
        }
    }
}
