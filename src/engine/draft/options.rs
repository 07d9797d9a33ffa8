//! What the user has said about drafts.

use super::Synthetic;

/// The most tokens in one draft.
pub const MAX_DRAFT: usize = 64;
const USUAL_MODEL_DRAFT: usize = 8;
const USUAL_NGRAM_DRAFT: usize = 32;
/// A GPU's kernels for up to eight rows give each the bits that it has alone.
const USUAL_GPU_DRAFT: usize = 7;

/// The name of drafts from the context.
pub const NGRAM: &str = "ngram-simple";
/// The name of drafts from a whole small model.
pub const SIMPLE: &str = "draft-simple";
pub const MTP: &str = "draft-mtp";

#[derive(Debug, Clone, Default)]
pub struct DraftOptions {
    /// As `--spec-type` names them. Without any choice, all that there are.
    pub kinds: Option<Vec<&'static str>>,
    /// The longest draft. If it is given, a draft is cut short only where it is all but sure to fail.
    pub most: Option<usize>,
    /// Shorter drafts are not checked.
    pub least: usize,
    /// A draft model stops before a token to which it gives less than this.
    pub least_probability: f32,
    pub synthetic: Option<Synthetic>,
}

impl DraftOptions {
    pub fn off() -> Self {
        Self { kinds: Some(Vec::new()), ..Self::default() }
    }

    pub fn allows(&self, kind: &str) -> bool {
        self.kinds.as_ref().is_none_or(|kinds| kinds.contains(&kind))
    }

    /// The kind of model or head that has been asked for by name.
    pub fn named_model(&self) -> Option<&'static str> {
        self.kinds.iter().flatten().copied().find(|&kind| kind != NGRAM)
    }

    fn limit(&self, usual: usize, is_on_host: bool) -> usize {
        self.most.unwrap_or(if is_on_host { usual } else { usual.min(USUAL_GPU_DRAFT) }.max(self.least))
    }

    pub fn longest_from_model(&self, is_on_host: bool) -> usize {
        self.limit(USUAL_MODEL_DRAFT, is_on_host)
    }

    pub fn longest_from_context(&self, is_on_host: bool) -> usize {
        if self.allows(NGRAM) { self.limit(USUAL_NGRAM_DRAFT, is_on_host) } else { 0 }
    }

    /// The longest draft that can occur.
    pub fn longest(&self, with_model: bool, is_on_host: bool) -> usize {
        self.longest_from_context(is_on_host).max(if with_model { self.longest_from_model(is_on_host) } else { 0 })
    }
}
