//! Draft heads: small models that guess the next tokens from the hidden states of the model that they were trained for.
//!
//! A head's cell `i` is made from row `i` of its target, and perhaps from the token after that row. So it has as many
//! cells as the target, and its last one yields the first guess.

mod assistant;
mod dflash;
mod eagle3;
mod mtp;
mod selector;

pub use selector::Selector;

use super::Model;
use super::blocks::net::Net;
use crate::Token;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::program::*;

/// One hidden state for each row. As a head's input it is the target's, or for a guessed row the head's own output.
pub const STATE: &str = "state";
/// Whatever else a head reads of its target's rows.
pub const TAPPED: &str = "tapped";
/// For a head that guesses a block: 1 then 0 for a row of the target's, and 0 then 1 for a row of the block.
pub const ROLES: &str = "roles";
/// The axis of a row's position that is the one of its token, and so one more than its cell.
pub const TOKEN_AXIS: usize = 1;

/// How a head gets from one guess to several.
#[derive(Clone)]
pub enum Drafting {
    /// Each guess makes one more cell.
    Chain,
    /// Each guess is computed in the last cell again.
    InPlace,
    /// The last token and then masks are filled in at once.
    Block { mask: Token, is_causal: bool, selector: Option<Selector> },
}

/// What sets one kind of head apart.
trait Kind {
    /// Adds the head's ops.
    fn build(&self, net: &mut Net, target: &Target) -> Result<Traits>;
}

/// All that there is to know of a head beside its ops.
#[derive(Clone)]
pub struct Traits {
    /// As `--spec-type` names it.
    pub name: &'static str,
    /// The outputs that it needs of its target.
    pub taps: Vec<Tap>,
    pub drafting: Drafting,
    /// The most guesses that it can make at once.
    pub longest: usize,
    /// The token of each of its logits, if it has fewer than the target.
    pub tokens: Option<Vec<Token>>,
    /// So many of its ops make the cells of the target's rows.
    stores_end: usize,
}

impl Traits {
    /// For a head whose ops are all added, and whose last store is the one that makes its cells.
    fn chain(name: &'static str, net: &Net, taps: Vec<Tap>) -> Result<Self> {
        let stores = |op: &Op| matches!(&op.kind, OpKind::RopeStore(rope) if rope.store.is_some());
        let last_store = net.ops.ops().iter().rposition(stores).context(|| "its layer does not attend")?;
        ensure!(net.ops.cache().states.is_empty(), "its layer is recurrent");
        Ok(Self {
            name,
            taps,
            drafting: Drafting::Chain,
            longest: usize::MAX,
            tokens: None,
            stores_end: last_store + 1,
        })
    }
}

pub struct Head {
    /// To plan memory and storage by. Its cache lacks the states that last only for a step.
    pub model: Model,
    pub program: Program,
    pub traits: Traits,
}

/// Whether a file has MTP layers, alone or after a model.
pub fn has_mtp(gguf: &Gguf) -> bool {
    gguf.tensors().iter().any(|tensor| tensor.name.ends_with(".nextn.eh_proj.weight"))
}

/// No head can follow a model that has several residual streams.
pub fn has_streams(target: &Model) -> bool {
    target.program.ops.iter().any(|op| matches!(op.kind, OpKind::Streams(Streams::Write { .. })))
}

/// Whether a file has a head and no model.
pub fn is_head(gguf: &Gguf) -> bool {
    let architecture: String = gguf.req("general.architecture").unwrap_or_default();
    let has_layers = || gguf.tensors().iter().any(|tensor| tensor.name.starts_with("blk.0."));
    own_architecture(&architecture).is_some() || (has_mtp(gguf) && !has_layers())
}

fn own_architecture(architecture: &str) -> Option<&'static dyn Kind> {
    match architecture {
        "gemma4-assistant" => Some(&assistant::Assistant),
        "eagle3" => Some(&eagle3::Eagle3),
        "dflash" => Some(&dflash::DFlash),
        _ => None,
    }
}

impl Head {
    pub fn new(gguf: &Gguf, target: &Model) -> Result<Self> {
        let architecture: String = gguf.req("general.architecture")?;
        let kind = own_architecture(&architecture);
        ensure!(kind.is_some() || has_mtp(gguf), "it has no draft head");
        let mut net = Net::draft_head(gguf, &architecture)?;
        ensure!(!has_streams(target), "draft heads for {} are not supported: use a draft model", target.architecture);
        let traits = kind.unwrap_or(&mtp::Mtp).build(&mut net, &Target(target))?;
        if kind.is_some() {
            net.check_head_is_read()?;
        }
        let program = Program { stores_end: Some(traits.stores_end), ..std::mem::take(&mut net.ops).finish() };
        let mut planned = program.clone();
        planned.cache.groups.retain(|&group| group != Group::Recurrent);
        planned.cache.states.clear();
        let Model { trained_context, vocabulary, .. } = *target;
        let model = Model {
            program: planned,
            trained_context,
            vocabulary,
            media_width: 0,
            is_encoder: false,
            images_see_ahead: false,
            embedding: None,
            architecture,
        };
        Ok(Self { model, program, traits })
    }
}

/// The model that a head drafts for.
struct Target<'a>(&'a Model);

impl Target<'_> {
    fn width(&self) -> Result<usize> {
        Ok(self.embedding()?.0.table.cols)
    }

    fn check_width(&self, width: usize) -> Result<()> {
        let own = self.width()?;
        ensure!(width == own, "it is for a model whose hidden states have {width} values, and this one's have {own}");
        Ok(())
    }

    fn embedding(&self) -> Result<(&Embed, BufferId)> {
        let is_main = |op: &&Embed| op.table.name == "token_embd.weight";
        let mut embeds = self.0.program.ops.iter().filter_map(|op| match &op.kind {
            OpKind::Embed(embed) => Some(embed).filter(is_main).zip(Some(op.out)),
            _ => None,
        });
        embeds.next().context(|| "the model has no embedding to share")
    }

    fn logits(&self) -> Result<&Matmul> {
        let is_output = |op: &Matmul| ["output.weight", "token_embd.weight"].contains(&&*op.parts[0].weight.name);
        let found = self.0.program.ops.iter().rev().find_map(|op| match &op.kind {
            OpKind::Matmul(op) if is_output(op) => Some(op),
            _ => None,
        });
        found.context(|| "the model has no output matrix to share")
    }

    /// The state after the final norm.
    fn last_state(&self) -> Result<Tap> {
        let logits = self.logits()?;
        Ok(Tap { name: STATE, views: vec![logits.x], norm: logits.norm.clone() })
    }

    /// What enters each of the layers that the head's file names.
    fn layer_inputs(&self, net: &Net) -> Result<Tap> {
        let program = &self.0.program;
        let layers = program.ops.last().map_or(0, |op| op.layer);
        let mut views = Vec::new();
        for layer in net.req::<Vec<u32>>("target_layers")?.into_iter().map(|layer| layer as usize) {
            ensure!(layer <= layers, "it reads layer {layer}, and the model has {layers}");
            let ends_earlier = |op: &&Op| op.layer + 1 == layer && !matches!(op.kind, OpKind::GatherRows(_));
            let buffer = program.ops.iter().rfind(ends_earlier).map_or(self.embedding()?.1, |op| op.out);
            let width = program.buffer(buffer).width;
            ensure!(width == self.width()?, "the model has several residual streams");
            views.push(View { buffer, offset: 0, width });
        }
        ensure!(views.len() > 1, "it names too few of the model's layers");
        Ok(Tap { name: TAPPED, views, norm: None })
    }

    /// Looks a row's token up in the head's own table of this name, or else in the target's.
    fn embed(&self, net: &mut Net, own: &str, scale: f32) -> Result<View> {
        let table = match net.has(own) {
            true => own_matrix(net, own, Some(self.0.vocabulary))?.weight,
            false => self.embedding()?.0.table.clone(),
        };
        ensure!(table.cols == net.width, "it has no embedding of its own, and the model's is of another width");
        Ok(net.ops.push(OpKind::Embed(Embed::new(table, scale))))
    }

    /// The head's own output matrix of this name, or else the target's.
    fn output(&self, net: &Net, own: &str) -> Result<Linear> {
        let output = if net.has(own) { own_matrix(net, own, None)? } else { self.logits()?.parts[0].clone() };
        ensure!(output.weight.cols == net.width, "it has no output matrix, and the model's is of another width");
        Ok(output)
    }

    /// The token of each of so many logits, if the file has a table of them.
    fn reduced_vocabulary(&self, net: &Net, logits: usize) -> Result<Option<Vec<Token>>> {
        let vocabulary = self.0.vocabulary;
        let Some(table) = net.opt_vector("d2t", logits)? else {
            ensure!(logits == vocabulary, "it has {logits} tokens, and the model has {vocabulary}");
            return Ok(None);
        };
        let is_known = table.iter().all(|token| (0.0..vocabulary as f32).contains(token));
        ensure!(is_known, "it names tokens beyond the model's {vocabulary}");
        Ok(Some(table.iter().map(|&token| Token(token as u32)).collect()))
    }
}

/// A matrix with a row for each token, under a name that none of the target's has.
fn own_matrix(net: &Net, name: &str, rows: Option<usize>) -> Result<Linear> {
    let mut linear = net.linear(name, net.width, rows)?;
    linear.weight.name.insert_str(0, "draft.");
    Ok(linear)
}

/// Writes keys and values to a layer of the cache, and computes nothing else.
fn store(net: &mut Net, layer: usize, rope: Rope, keys: Store) {
    let KvLayer { head_dim, kv_heads: heads, .. } = net.ops.cache().layers[layer];
    let q = keys.k;
    let op =
        RopeStore { q, q_stride: head_dim, heads, q_norm: None, rope, temperature: None, layer, store: Some(keys) };
    net.ops.push(OpKind::RopeStore(op));
}
