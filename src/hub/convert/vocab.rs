//! A transformers tokenizer as GGUF keys.

use std::{collections::HashMap, path::Path};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

use super::{read_json, read_optional, remedy, sentencepiece};
use crate::{
    error::{Context, Result, bail, ensure},
    gguf::Writer,
    text::{TokenKind, fallback_byte, rule_for_patterns},
};

pub struct Vocab {
    texts: Vec<String>,
    kinds: Vec<TokenKind>,
    scores: Vec<f32>,
    method: Method,
    /// tokenizer.json and tokenizer_config.json.
    tokenizer: Json,
    settings: Json,
}

enum Method {
    ByteLevel { rule: &'static str, merges: Vec<String> },
    SentencePiece { space_prefix: bool },
    WordPiece { lowercase: bool, strip_accents: bool },
    Unigram { character_map: Vec<u8>, space_prefix: bool, merge_spaces: bool },
}

impl Vocab {
    /// `size` is the number of embedding rows. Rows without a token get a placeholder.
    pub fn read(folder: &Path, size: usize) -> Result<Self> {
        let mut vocab = Self {
            texts: (0..size).map(|id| format!("[PAD{id}]")).collect(),
            kinds: vec![TokenKind::Unused; size],
            scores: vec![-1e9; size],
            method: Method::SentencePiece { space_prefix: true },
            tokenizer: Json::Null,
            settings: Json::Null,
        };
        let tokenizer = read_json(folder, "tokenizer.json")?;
        let settings = read_json(folder, "tokenizer_config.json")?;
        let proto = read_optional(folder, "tokenizer.model")?;
        match (proto.as_deref().and_then(sentencepiece::parse), proto) {
            _ if tokenizer["model"]["vocab"].is_array() => vocab.read_unigram(&tokenizer)?,
            _ if tokenizer["model"]["max_input_chars_per_word"].is_u64() => vocab.read_wordpiece(&tokenizer)?,
            (Some(model), _) if !is_byte_level(&tokenizer) => vocab.read_proto(model)?,
            _ if tokenizer.is_object() => vocab.read_bpe(&tokenizer)?,
            (_, Some(bytes)) => bail!("tokenizer.model is not a SentencePiece model{}", remedy(&bytes)),
            _ => bail!("{} has neither tokenizer.json nor tokenizer.model: add one", folder.display()),
        }

        for (text, id) in members(&read_json(folder, "added_tokens.json")?) {
            vocab.add(id.as_u64(), Some(text), false);
        }
        let decoder = members(&settings["added_tokens_decoder"]).map(|(id, token)| (id.parse().ok(), token));
        for (id, token) in decoder.chain(items(&tokenizer["added_tokens"]).map(|token| (token["id"].as_u64(), token))) {
            vocab.add(id, token["content"].as_str(), token["special"] == true);
        }
        Ok(Self { tokenizer, settings, ..vocab })
    }

    fn read_proto(&mut self, model: sentencepiece::Model) -> Result<()> {
        ensure!(model.is_bpe, "a unigram tokenizer is converted from tokenizer.json: add that file");
        for (id, (text, score, kind)) in model.pieces.into_iter().enumerate().take(self.texts.len()) {
            self.texts[id] = text;
            self.scores[id] = score;
            self.kinds[id] = kind;
        }
        self.method = Method::SentencePiece { space_prefix: model.space_prefix };
        Ok(())
    }

    fn read_bpe(&mut self, tokenizer: &Json) -> Result<()> {
        let model = &tokenizer["model"];
        let merges = model["merges"]
            .as_array()
            .context(|| "only a BPE, WordPiece or Unigram tokenizer.json can be converted")?;
        let merges = merges.iter().map(|merge| match merge.as_str() {
            Some(line) => line.split_once(' '),
            None => merge[0].as_str().zip(merge[1].as_str()),
        });
        let merges: Vec<_> = merges.collect::<Option<_>>().context(|| "tokenizer.json has a merge that is no pair")?;
        for (text, id) in members(&model["vocab"]) {
            let id = self.row(id.as_u64()).context(|| format!("the token {text:?} has no row in the embeddings"))?;
            self.texts[id] = text.clone();
            self.kinds[id] = TokenKind::Normal;
        }
        if is_byte_level(tokenizer) {
            let merges = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
            self.method = Method::ByteLevel { rule: split_rule(tokenizer)?, merges };
            return Ok(());
        }
        ensure!(model["byte_fallback"] == true, "the tokenizer is neither byte-level nor SentencePiece");
        // A SentencePiece model in BPE form: the earlier a piece is made, the better its score was.
        let ranks: HashMap<_, _> = merges.iter().enumerate().rev().map(|(i, &(a, b))| ([a, b].concat(), i)).collect();
        for ((text, kind), score) in self.texts.iter().zip(&mut self.kinds).zip(&mut self.scores) {
            *score = ranks.get(text).map_or(*score, |&rank| -(rank as f32));
            if fallback_byte(text).is_some() {
                *kind = TokenKind::Byte;
            } else if model["unk_token"] == **text {
                *kind = TokenKind::Unknown;
            }
        }
        self.method = Method::SentencePiece { space_prefix: has_space_prefix(tokenizer) };
        Ok(())
    }

    fn read_wordpiece(&mut self, tokenizer: &Json) -> Result<()> {
        let model = &tokenizer["model"];
        let normaliser = &tokenizer["normalizer"];
        let is_usual = normaliser["type"] == "BertNormalizer"
            && normaliser["handle_chinese_chars"] != false
            && tokenizer["pre_tokenizer"]["type"] == "BertPreTokenizer";
        ensure!(is_usual, "this WordPiece tokenizer does not split text as BERT's does: use a GGUF file of this model");
        let continuation = model["continuing_subword_prefix"].as_str().unwrap_or("##");
        for (text, id) in members(&model["vocab"]) {
            let id = self.row(id.as_u64()).context(|| format!("the token {text:?} has no row in the embeddings"))?;
            self.texts[id] = text.strip_prefix(continuation).map_or(format!("\u{2581}{text}"), String::from);
            self.kinds[id] = TokenKind::Normal;
        }
        let lowercase = normaliser["lowercase"] != false;
        let strip_accents = normaliser["strip_accents"].as_bool().unwrap_or(lowercase);
        self.method = Method::WordPiece { lowercase, strip_accents };
        Ok(())
    }

    fn read_unigram(&mut self, tokenizer: &Json) -> Result<()> {
        let model = &tokenizer["model"];
        ensure!(model["byte_fallback"] != true, "a unigram tokenizer that falls back to bytes cannot be converted");
        for (id, piece) in items(&model["vocab"]).enumerate().take(self.texts.len()) {
            let pair = piece[0].as_str().zip(piece[1].as_f64());
            let (text, score) = pair.context(|| "tokenizer.json has a piece that is not a text with a score")?;
            self.texts[id] = text.into();
            self.scores[id] = score as f32;
            self.kinds[id] = if model["unk_id"] == id { TokenKind::Unknown } else { TokenKind::Normal };
        }
        let mut character_map = Vec::new();
        let mut merge_spaces = false;
        for step in steps(&tokenizer["normalizer"]).into_iter().chain(steps(&tokenizer["pre_tokenizer"])) {
            match step["type"].as_str() {
                Some("Precompiled") => {
                    let map = BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
                    character_map = map.context(|| "tokenizer.json has a character map that is not base64")?;
                }
                Some("WhitespaceSplit" | "Strip") => merge_spaces = true,
                Some("Replace") if step["pattern"]["Regex"] == " {2,}" => merge_spaces = true,
                Some("Metaspace") | None => {}
                Some(other) => bail!("the step {other:?} in tokenizer.json cannot be converted"),
            }
        }
        self.method = Method::Unigram { character_map, space_prefix: has_space_prefix(tokenizer), merge_spaces };
        Ok(())
    }

    fn row(&self, id: Option<u64>) -> Option<usize> {
        usize::try_from(id?).ok().filter(|&id| id < self.texts.len())
    }

    /// An added token beyond the embeddings can never be used, and is dropped.
    fn add(&mut self, id: Option<u64>, text: Option<&str>, special: bool) {
        let (Some(id), Some(text)) = (self.row(id), text) else { return };
        self.texts[id] = text.into();
        self.kinds[id] = match self.kinds[id] {
            kind @ (TokenKind::Unknown | TokenKind::Control) => kind,
            _ if special || (text.starts_with("<|") && text.ends_with("|>")) => TokenKind::Control,
            _ => TokenKind::UserDefined,
        };
    }

    pub fn describe(self, folder: &Path, writer: &mut Writer) -> Result<()> {
        let config = read_json(folder, "config.json")?;
        let generation = read_json(folder, "generation_config.json")?;
        let ids = |list: &Json| -> Vec<usize> {
            std::iter::once(list).chain(items(list)).filter_map(|id| self.row(id.as_u64())).collect()
        };
        let role = |role: &str| {
            let named = &self.settings[format!("{role}_token")];
            let text = named.as_str().or(named["content"].as_str());
            let spelled = text.and_then(|text| self.texts.iter().position(|known| known == text));
            spelled.or(ids(&config[format!("{role}_token_id")]).first().copied())
        };
        let is_unigram = matches!(self.method, Method::Unigram { .. });
        let mut other_endings = ids(&generation["eos_token_id"]).into_iter().filter(|&id| Some(id) != role("eos"));
        for (key, id) in [
            ("bos", role("bos")),
            ("eos", role("eos")),
            (
                "unknown",
                role("unk").or(self.kinds.iter().position(|&kind| kind == TokenKind::Unknown).filter(|_| is_unigram)),
            ),
            ("cls", role("cls")),
            ("seperator", role("sep")),
            ("padding", role("pad")),
            ("eot", other_endings.next_back()),
            ("eom", other_endings.next_back()),
        ] {
            if let Some(id) = id {
                writer.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
            }
        }

        // What tokenizer.json wraps a text in is what transformers does, whatever the settings say.
        let wrapping = steps(&self.tokenizer["post_processor"]).into_iter().find_map(|step| step["single"].as_array());
        let is_roberta =
            steps(&self.tokenizer["post_processor"]).iter().any(|step| step["type"] == "RobertaProcessing");
        let pair = steps(&self.tokenizer["post_processor"]).into_iter().find_map(|step| step["pair"].as_array());
        // RoBERTa writes `<s> A </s> </s> B </s>`, which is one token more than BERT does.
        if is_roberta || is_unigram {
            writer.set("tokenizer.ggml.add_sep_token", is_roberta || pair.is_some_and(|parts| parts.len() == 6));
        }
        let adds = |key: &str, end: Option<&Json>, default: bool| match end {
            Some(end) => end.get("SpecialToken").is_some(),
            None => is_roberta || self.settings[key].as_bool().unwrap_or(default),
        };
        let is_sentencepiece = matches!(self.method, Method::SentencePiece { .. });
        let add_bos = adds("add_bos_token", wrapping.and_then(|parts| parts.first()), is_sentencepiece);
        writer.set("tokenizer.ggml.add_bos_token", add_bos);
        writer
            .set("tokenizer.ggml.add_eos_token", adds("add_eos_token", wrapping.and_then(|parts| parts.last()), false));

        let stated = &self.settings["chat_template"];
        if let Some(file) = read_optional(folder, "chat_template.jinja")? {
            writer
                .set("tokenizer.chat_template", String::from_utf8(file).context(|| "cannot read chat_template.jinja")?);
        } else if let Some(template) = stated.as_str() {
            writer.set("tokenizer.chat_template", template);
        } else {
            for (name, template) in
                items(stated).filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str()))
            {
                let suffix = if name == "default" { String::new() } else { format!(".{name}") };
                writer.set(&format!("tokenizer.chat_template{suffix}"), template);
            }
        }

        match self.method {
            Method::ByteLevel { rule, merges } => {
                writer.set("tokenizer.ggml.model", "gpt2");
                writer.set("tokenizer.ggml.pre", rule);
                writer.set("tokenizer.ggml.merges", merges);
            }
            Method::WordPiece { lowercase, strip_accents } => {
                writer.set("tokenizer.ggml.model", "bert");
                writer.set("tokenizer.ggml.normalizer.lowercase", lowercase);
                writer.set("tokenizer.ggml.normalizer.strip_accents", strip_accents);
            }
            Method::Unigram { character_map, space_prefix, merge_spaces } => {
                writer.set("tokenizer.ggml.model", "t5");
                writer.set("tokenizer.ggml.scores", self.scores);
                writer.set("tokenizer.ggml.add_space_prefix", space_prefix);
                writer.set("tokenizer.ggml.remove_extra_whitespaces", merge_spaces);
                if !character_map.is_empty() {
                    writer.set("tokenizer.ggml.precompiled_charsmap", character_map);
                }
            }
            Method::SentencePiece { space_prefix } => {
                writer.set("tokenizer.ggml.model", "llama");
                writer.set("tokenizer.ggml.scores", self.scores);
                let space_prefix = self.settings["add_prefix_space"].as_bool().unwrap_or(space_prefix);
                writer.set("tokenizer.ggml.add_space_prefix", space_prefix);
            }
        }
        writer.set("tokenizer.ggml.tokens", self.texts);
        writer.set("tokenizer.ggml.token_type", self.kinds.iter().map(|&kind| kind as i32).collect::<Vec<_>>());
        Ok(())
    }
}

fn items(json: &Json) -> impl Iterator<Item = &Json> {
    json.as_array().into_iter().flatten()
}

fn members(json: &Json) -> impl Iterator<Item = (&String, &Json)> {
    json.as_object().into_iter().flatten()
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened.
fn steps(stage: &Json) -> Vec<&Json> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None => vec![stage],
    }
}

fn has_space_prefix(tokenizer: &Json) -> bool {
    let prepends = |step: &Json| {
        step["type"] == "Prepend"
            || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never" && step["add_prefix_space"] != false)
    };
    steps(&tokenizer["normalizer"]).into_iter().chain(steps(&tokenizer["pre_tokenizer"])).any(prepends)
}

fn is_byte_level(tokenizer: &Json) -> bool {
    steps(&tokenizer["pre_tokenizer"]).iter().any(|step| step["type"] == "ByteLevel")
}

/// Recognises the pre-tokenizer by what it does, so that any model that shares a known one converts.
fn split_rule(tokenizer: &Json) -> Result<&'static str> {
    let unknown = || "the pre-tokenizer in tokenizer.json is not a known one: use a GGUF file of this model";
    let mut patterns = Vec::new();
    for step in steps(&tokenizer["pre_tokenizer"]) {
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("Split"), Some(pattern)) => patterns.push(Some(pattern)),
            (Some("Digits"), _) if step["individual_digits"] == true => patterns.push(Some(r"\p{N}")),
            (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                patterns.extend((step["use_regex"] != false).then_some(None));
            }
            _ => bail!("{}", unknown()),
        }
    }
    rule_for_patterns(&patterns, tokenizer["model"]["ignore_merges"] == true).context(unknown)
}
