//! A program under construction, with checked access to the file's sizes and tensors.

use std::ops::Range;

use super::ledger::Ledger;
use super::lora::Adapters;
use crate::error::{Context, Result, bail, ensure};
use crate::gguf::{FromValue, Gguf, Tensor};
use crate::program::*;
use crate::quant::{self, DType};

/// The input from which a model takes the rows of its media tokens.
pub const MEDIA: &str = "media";
/// The output that has each row's last hidden state, after the final norm.
pub const HIDDEN: &str = "hidden";
/// The input of a program that takes rows of floats in place of tokens.
pub const FEATURES: &str = "features";

pub struct Net<'a> {
    gguf: &'a Gguf,
    pub architecture: &'a str,
    pub ops: Builder,
    /// The width of the residual stream.
    pub width: usize,
    pub eps: f32,
    pub layers: usize,
    /// Tensor names are looked up inside this layer.
    layer: Option<usize>,
    /// What comes before a layer's number in its tensors' names.
    layer_prefix: &'static str,
    /// Whether a row's embedding may come from an image.
    pub takes_images: bool,
    /// Whether an image's cells attend to the later ones of the same image, on some layer.
    pub images_see_ahead: bool,
    /// The input [`MEDIA`], once the tokens are embedded.
    pub media: Option<View>,
    /// Whether attention goes both ways and keeps nothing. Such a model has no logits.
    pub is_encoder: bool,
    /// Whether the program has the output [`HIDDEN`].
    pub shows_hidden: bool,
    pub adapters: Adapters,
    ledger: Ledger,
}

/// One of a family's layers: from its number and the residual stream to the stream after it.
pub type Layer = fn(&mut Net, usize, View) -> Result<View>;

/// A block's last product joins the residual stream as `residual + scale * y`.
#[derive(Clone, Copy)]
pub struct Join {
    pub residual: Option<View>,
    pub scale: f32,
}

impl Join {
    pub const NONE: Self = Self { residual: None, scale: 1.0 };

    pub fn to(residual: View) -> Self {
        Self { residual: Some(residual), scale: 1.0 }
    }
}

impl<'a> Net<'a> {
    pub fn new(gguf: &'a Gguf, architecture: &'a str) -> Result<Self> {
        Self::open(gguf, architecture, "blk")?.with_plausible_layers()
    }

    /// A draft head, whose file need not have the layers of its model.
    pub fn draft_head(gguf: &'a Gguf, architecture: &'a str) -> Result<Self> {
        Self::open(gguf, architecture, "blk")
    }

    /// The image encoder in a projector's file.
    pub fn vision(gguf: &'a Gguf) -> Result<Self> {
        Self::open(gguf, "clip.vision", "v.blk")?.with_plausible_layers()
    }

    fn open(gguf: &'a Gguf, architecture: &'a str, layer_prefix: &'static str) -> Result<Self> {
        let mut net = Self {
            gguf,
            architecture,
            ops: Builder::default(),
            width: 0,
            eps: 0.0,
            layers: 0,
            layer: None,
            layer_prefix,
            takes_images: false,
            images_see_ahead: false,
            media: None,
            is_encoder: false,
            shows_hidden: false,
            adapters: Adapters::default(),
            ledger: Ledger::default(),
        };
        net.width = net.size("embedding_length")?;
        net.eps = match net.opt("attention.layer_norm_rms_epsilon")?.or(net.opt("attention.layer_norm_epsilon")?) {
            Some(eps) => eps,
            None => net.req("attention.layer_norm_rms_epsilon")?,
        };
        // Draft heads are stored as extra layers at the end.
        let drafts = net.opt("nextn_predict_layers")?.unwrap_or(0);
        net.layers = net.size("block_count")?.saturating_sub(drafts);
        Ok(net)
    }

    fn with_plausible_layers(self) -> Result<Self> {
        let Self { gguf, architecture, layers, .. } = self;
        let plausible = (1..=gguf.tensors().len()).contains(&layers);
        ensure!(plausible, "{architecture}.block_count does not match the file's tensors: convert the model again");
        Ok(self)
    }

    pub fn file(&self) -> &'a Gguf {
        self.gguf
    }

    /// Threads the residual stream through every layer.
    pub fn stack(
        &mut self,
        mut x: View,
        mut layer: impl FnMut(&mut Self, usize, View) -> Result<View>,
    ) -> Result<View> {
        for index in 0..self.layers {
            self.ops.layer = index;
            x = self.in_layer(index, |net| layer(net, index, x))?;
        }
        self.ops.layer = self.layers;
        Ok(x)
    }

    /// Looks keys and tensors up in one layer, which may be a draft head's.
    pub fn in_layer<T>(&mut self, index: usize, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.layer.replace(index);
        let built = build(self);
        self.layer = outer;
        built
    }

    /// A model that is an embedding, its layers and the logits, with no scale on any.
    pub fn decoder(&mut self, layer: Layer) -> Result<()> {
        let x = self.embed("token_embd", self.width, 1.0)?;
        let x = self.stack(x, layer)?;
        self.head(x, 1.0)
    }

    /// Fails if the file has a tensor or a setting that the model has not looked at, and that may matter.
    pub fn check_model_is_read(&self) -> Result<()> {
        self.ledger.check_keys(self.gguf, self.architecture)?;
        let heads = self.layers..self.size("block_count")?;
        self.ledger.check_tensors(self.gguf, |name| super::ledger::is_beside_model(name, &heads))
    }

    pub fn check_head_is_read(&self) -> Result<()> {
        self.ledger.check_tensors(self.gguf, |name| super::ledger::is_beside_model(name, &(0..0)))
    }

    pub fn check_tower_is_read(&self) -> Result<()> {
        self.ledger.check_tensors(self.gguf, super::ledger::is_beside_tower)
    }

    /// Accounts for tensors that converters write though the model does not use them.
    pub fn ignore(&self, names: &[&str]) {
        for name in names {
            self.take(name);
        }
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn opt<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        self.ledger.note(self.key(key));
        self.gguf.opt(&self.key(key))
    }

    pub fn req<T: FromValue>(&self, key: &str) -> Result<T> {
        self.ledger.note(self.key(key));
        self.gguf.req(&self.key(key))
    }

    /// This layer's value of a key that holds one value, or one for each layer.
    pub fn per_layer<T: Copy>(&self, key: &str) -> Result<Option<T>>
    where
        Vec<T>: FromValue,
    {
        let Some(values) = self.opt::<Vec<T>>(key)? else { return Ok(None) };
        let index = if values.len() == 1 { 0 } else { self.layer.unwrap_or(0) };
        let value = values.get(index).context(|| format!("{} has no value for layer {index}", self.key(key)))?;
        Ok(Some(*value))
    }

    /// A size, where zero means absent. Sizes fit 32 bits, so that the product of two cannot overflow.
    pub fn opt_size(&self, key: &str) -> Result<Option<usize>> {
        Ok(self.per_layer::<i32>(key)?.and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.opt_size(key)?.context(|| format!("{} is missing or not positive: convert the model again", self.key(key)))
    }

    /// A factor, where zero means absent.
    pub fn factor(&self, key: &str) -> Result<Option<f32>> {
        Ok(self.opt::<f32>(key)?.filter(|&factor| factor != 0.0))
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.gguf.tensor(&self.full_name(name))
    }

    /// As `find`, for a tensor that is then used.
    fn take(&self, name: &str) -> Option<&'a Tensor> {
        self.ledger.note(self.full_name(name));
        self.find(name)
    }

    pub fn full_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.to_owned(), |layer| format!("{}.{layer}.{name}", self.layer_prefix))
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.take(name).context(|| format!("tensor {} is missing: convert the model again", self.full_name(name)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(&format!("{name}.weight")).is_some()
    }

    pub fn has_bias(&self, name: &str) -> bool {
        self.find(&format!("{name}.bias")).is_some()
    }

    /// The tensor of this full name as `length` floats, whatever its shape.
    pub fn vector(&self, name: &str, length: usize) -> Result<Vector> {
        floats(self.tensor(name)?, length)
    }

    pub fn opt_vector(&self, name: &str, length: usize) -> Result<Option<Vector>> {
        self.take(name).map(|tensor| floats(tensor, length)).transpose()
    }

    /// A tensor that all layers share.
    pub fn shared_tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.ledger.note(name.to_owned());
        self.gguf.tensor(name)
    }

    /// The number of values in `NAME.weight`, or zero without it.
    pub fn length_of(&self, name: &str) -> usize {
        self.find(&format!("{name}.weight")).map_or(0, |tensor| tensor.dims.iter().product())
    }

    pub fn rms(&self, name: &str, width: usize) -> Result<Rms> {
        // One of Falcon-H1's norms has no suffix.
        let name = if self.find(name).is_some() { name.to_owned() } else { format!("{name}.weight") };
        Ok(Rms { weight: self.vector(&name, width)?, eps: self.eps })
    }

    /// A norm without weights.
    pub fn plain_rms(&self, width: usize) -> Rms {
        Rms { weight: vec![1.0; width].into(), eps: self.eps }
    }

    /// `NAME.weight`, with `NAME.scale` and `NAME.bias` if there are any. Without `rows`, the file decides how many there are.
    pub fn linear(&self, name: &str, cols: usize, rows: Option<usize>) -> Result<Linear> {
        self.stacked(name, cols, rows, 1)
    }

    pub fn stacked(&self, name: &str, cols: usize, rows: Option<usize>, experts: usize) -> Result<Linear> {
        let linear = self.unscaled(name, cols, rows, experts)?;
        let for_each_row = |scales: Vector| scales.iter().flat_map(|&scale| vec![scale; linear.weight.rows]).collect();
        let scales = self.opt_vector(&format!("{name}.scale"), experts)?.map(for_each_row);
        Ok(Linear { scales, ..linear })
    }

    /// Like [`Net::stacked`], for a tensor whose `NAME.scale` is something else.
    pub fn unscaled(&self, name: &str, cols: usize, rows: Option<usize>, experts: usize) -> Result<Linear> {
        let weight = self.weight(name, cols, rows, experts)?;
        let bias = self.opt_vector(&format!("{name}.bias"), experts * weight.rows)?;
        Ok(Linear { weight, scales: None, bias })
    }

    /// `NAME.weight` alone.
    pub fn weight(&self, name: &str, cols: usize, rows: Option<usize>, experts: usize) -> Result<Weight> {
        let tensor = self.tensor(&format!("{name}.weight"))?;
        let dim = |axis: usize| tensor.dims.get(axis).copied().unwrap_or(1);
        let rows = rows.unwrap_or(dim(1).max(1));
        let found = [0, 1, 2, 3].map(dim);
        let wanted = [cols, rows, experts, 1];
        ensure!(
            found == wanted,
            "tensor {} has shape {:?} where the metadata implies {:?}: convert the model again",
            tensor.name,
            tensor.dims,
            &wanted[..if experts > 1 { 3 } else { 2 }]
        );
        let size = rows * tensor.dtype.row_bytes(cols);
        let matrices = (0..experts).map(|expert| tensor.data.slice(expert * size..(expert + 1) * size)).collect();
        Ok(Weight { name: tensor.name.clone(), dtype: tensor.dtype, rows, cols, matrices })
    }

    /// The look-up of a table that has a row for each token.
    pub fn lookup(&mut self, name: &str, width: usize, scale: f32) -> Result<Embed> {
        let table = self.weight(name, width, None, 1)?;
        let layer = self.layer.take();
        let embedding = self.weight("token_embd", self.width, None, 1);
        self.layer = layer;
        let tokens = embedding?.rows;
        ensure!(table.rows == tokens, "tensor {} has {} rows for {tokens} tokens", table.name, table.rows);
        Ok(Embed::new(table, scale))
    }

    pub fn embed(&mut self, name: &str, width: usize, scale: f32) -> Result<View> {
        let mut op = self.lookup(name, width, scale)?;
        if self.takes_images {
            // An image may bring further rows, which the first layers add.
            let further = self.opt_size("n_deepstack_layers")?.unwrap_or(0).min(self.layers);
            self.media = Some(self.ops.input(MEDIA, (1 + further) * width));
            op.media = self.media.map(|media| media.columns(0, width));
        }
        self.adapters.embed(&mut self.ops, op)
    }

    /// These runs of a matrix's rows as a weight of their own, which its adapters follow.
    pub fn rows_of(&mut self, from: &Linear, runs: &[Range<usize>]) -> Linear {
        let selected = select_rows(from, runs);
        self.adapters.select_rows(&from.weight.name, runs, &selected.weight.name);
        selected
    }

    /// The first and the second half of each matrix's rows.
    pub fn halves(&mut self, both: &Linear) -> Result<[Linear; 2]> {
        let rows = both.weight.rows;
        ensure!(rows.is_multiple_of(2), "tensor {} has an odd number of rows", both.weight.name);
        Ok([0..rows / 2, rows / 2..rows].map(|half| self.rows_of(both, &[half])))
    }

    /// A weight that the file does not hold in this form: a stack of so many matrices.
    pub fn derived(&self, name: &str, dtype: DType, [cols, stacked]: [usize; 2], values: &[f32]) -> Result<Linear> {
        let encode = |matrix: &[f32]| {
            let mut bytes = Vec::new();
            quant::encode(dtype, matrix, &mut bytes).map(|()| bytes.into())
        };
        let each = values.len() / stacked;
        let matrices = values.chunks(each).map(encode).collect::<Result<_>>()?;
        Ok(Linear::new(Weight { name: self.full_name(name), dtype, rows: each / cols, cols, matrices }))
    }

    /// Every product of a model comes through here, so that adapters can add to it.
    pub fn matmul(&mut self, op: Matmul) -> View {
        self.adapters.matmul(&mut self.ops, op)
    }

    /// The parts' products with `norm(x)`, side by side.
    pub fn project(&mut self, x: View, norm: Option<Rms>, parts: Vec<Linear>) -> View {
        self.matmul(Matmul { x, norm, parts, glu: None, scale: 1.0, residual: None })
    }

    /// The same for tensors of these names and numbers of rows, with a view of each one's result.
    pub fn project_each<const N: usize>(
        &mut self,
        x: View,
        norm: Option<Rms>,
        shapes: [(&str, usize); N],
    ) -> Result<[View; N]> {
        let parts = shapes.iter().map(|&(name, rows)| self.linear(name, x.width, Some(rows))).collect::<Result<_>>()?;
        Ok(self.project(x, norm, parts).split(shapes.map(|(_, rows)| rows)))
    }

    /// Projects `x` back to the residual stream's width.
    pub fn join(&mut self, name: &str, x: View, Join { residual, scale }: Join) -> Result<View> {
        let parts = vec![self.linear(name, x.width, Some(self.width))?];
        Ok(self.matmul(Matmul { x, norm: None, parts, glu: None, scale, residual }))
    }

    /// `scale * (residual + norm(x))`
    pub fn norm(&mut self, name: &str, x: View, residual: Option<View>, scale: f32) -> Result<View> {
        let rms = self.rms(name, x.width)?;
        Ok(self.ops.push(OpKind::Norm(Norm { residual, scale, ..Norm::new(x, rms) })))
    }

    /// LayerNorm, with a bias if the file has one.
    pub fn layer_norm(&mut self, name: &str, x: View) -> Result<View> {
        let rms = self.rms(name, x.width)?;
        let bias = self.opt_vector(&format!("{name}.bias"), x.width)?;
        Ok(self.ops.push(OpKind::Norm(Norm { centred: true, bias, ..Norm::new(x, rms) })))
    }

    pub fn activate(&mut self, x: View, activation: Activation) -> View {
        self.ops.push(OpKind::Elementwise(Elementwise::Activate { x, activation }))
    }

    pub fn multiply(&mut self, x: View, factors: View) -> View {
        self.ops.elementwise(Elementwise::Multiply { x, factors })
    }

    /// `x * sigmoid(gates)`, with one gate or one for each value.
    pub fn gate(&mut self, x: View, gates: View) -> View {
        self.ops.push(OpKind::Streams(Streams::Read { x, gates: Some(gates), count: 1, floor: 0.0, scale: 1.0 }))
    }

    /// The activation that a key names as transformers does.
    pub fn activation(&self, key: &str) -> Result<Option<Activation>> {
        let Some(name) = self.opt::<String>(key)? else { return Ok(None) };
        Ok(Some(match name.as_str() {
            "gelu" | "geglu" => Activation::GeluErf,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::Gelu,
            "silu" | "swish" | "swiglu" => Activation::Silu,
            "tanh" => Activation::Tanh,
            _ => {
                bail!("{} is {name:?}: the known activations are gelu, gelu_pytorch_tanh, silu and tanh", self.key(key))
            }
        }))
    }

    /// The final norm and the logits.
    pub fn head(&mut self, x: View, scale: f32) -> Result<()> {
        self.logits(x, Some(self.rms("output_norm", self.width)?), scale)
    }

    /// The logits of `norm(x)`. Without an output matrix, the embedding serves.
    pub fn logits(&mut self, mut x: View, mut norm: Option<Rms>, scale: f32) -> Result<()> {
        if self.shows_hidden {
            x = norm.take().map_or(x, |rms| self.ops.push(OpKind::Norm(Norm::new(x, rms))));
            self.ops.expose(HIDDEN, x);
        }
        if self.is_encoder {
            self.ignore(&["output.weight"]);
            return Ok(());
        }
        let tied = Linear::new(self.weight("token_embd", self.width, None, 1)?);
        let part = if self.has("output") { self.linear("output", self.width, Some(tied.weight.rows))? } else { tied };
        let x = self.matmul(Matmul { x, norm, parts: vec![part], glu: None, scale, residual: None });
        if let Some(cap) = self.factor("final_logit_softcapping")? {
            self.ops.push(OpKind::Elementwise(Elementwise::SoftCap { x, cap }));
        }
        Ok(())
    }
}

pub fn floats(tensor: &Tensor, length: usize) -> Result<Vector> {
    let found: usize = tensor.dims.iter().product();
    let name = &tensor.name;
    ensure!(found == length, "tensor {name} has {found} values where the metadata implies {length}: convert it again");
    Ok(tensor.floats().into())
}

/// The given runs of each matrix's rows, as a weight of its own. One run is a view; several are copied.
pub fn select_rows(from: &Linear, runs: &[Range<usize>]) -> Linear {
    let Weight { dtype, rows, cols, .. } = from.weight;
    let bytes = |run: &Range<usize>| run.start * dtype.row_bytes(cols)..run.end * dtype.row_bytes(cols);
    let matrices = from.weight.matrices.iter().map(|matrix| match runs {
        [run] => matrix.slice(bytes(run)),
        _ => runs.iter().flat_map(|run| &matrix[bytes(run)]).copied().collect::<Vec<u8>>().into(),
    });
    let pick = |vector: &Vector| {
        vector.chunks(rows).flat_map(|values| runs.iter().flat_map(|run| &values[run.clone()])).copied().collect()
    };
    let name = format!("{}[{}..]", from.weight.name, runs[0].start);
    let weight = Weight { name, dtype, rows: runs.iter().map(Range::len).sum(), cols, matrices: matrices.collect() };
    Linear { weight, scales: from.scales.as_ref().map(pick), bias: from.bias.as_ref().map(pick) }
}

/// Widens a norm's weights for one head to `heads` of them.
pub fn repeat(rms: Rms, heads: usize) -> Rms {
    Rms { weight: rms.weight.repeat(heads).into(), eps: rms.eps }
}
