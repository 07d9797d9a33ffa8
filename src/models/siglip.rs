//! Gemma 3's eyes: a SigLIP encoder over square patches, then pooling and a projection to the text model's width.

use super::blocks::net::{FEATURES, HIDDEN, Join, Net, floats};
use super::blocks::rope;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::program::*;
use crate::quant;
use crate::quant::DType;

/// Patches are averaged in squares of this side unless the file says otherwise.
const POOL: usize = 4;

pub struct Projector {
    /// From all patches, as the [`FEATURES`] of one span, to their [`HIDDEN`] states.
    pub encoder: Program,
    /// The same, from pooled states to embeddings.
    pub projection: Program,
    /// The side of an image, in pixels.
    pub image_size: usize,
    patch_size: usize,
    pool: usize,
    /// For each colour, its mean and standard deviation.
    levels: Vec<(f32, f32)>,
}

impl Projector {
    /// The control tokens around an image.
    pub const DELIMITERS: [&str; 2] = ["<start_of_image>", "<end_of_image>"];

    pub fn exists_for(model: &Gguf) -> bool {
        model.req::<String>("general.architecture").is_ok_and(|architecture| architecture == "gemma3")
    }

    pub fn new(gguf: &Gguf) -> Result<Self> {
        Self::with_heads_padded_to(gguf, 16)
    }

    pub fn with_heads_padded_to(gguf: &Gguf, multiple: usize) -> Result<Self> {
        let kind: Option<String> = gguf.opt("clip.projector_type")?.or(gguf.opt("clip.vision.projector_type")?);
        let kind = kind.context(|| "it is not a projector: give --mmproj the model's mmproj file")?;
        ensure!(kind == "gemma3", "projectors of type {kind:?} are not supported: the known type is gemma3");
        let mut net = Net::vision(gguf)?;
        let image_size = net.size("image_size")?;
        let patch_size = net.size("patch_size")?;
        let pool = net.opt_size("projector.scale_factor")?.unwrap_or(POOL);
        ensure!(
            image_size % (patch_size * pool) == 0,
            "images of {image_size} pixels do not divide into whole patches"
        );
        let levels: Vec<_> =
            net.req::<Vec<f32>>("image_mean")?.into_iter().zip(net.req::<Vec<f32>>("image_std")?).collect();
        ensure!(levels.len() == 3, "image_mean and image_std need three values each");

        let pixels = 3 * patch_size * patch_size;
        let weight =
            matrix(&net, "v.patch_embd", DType::F32, pixels, &net.vector("v.patch_embd.weight", pixels * net.width)?)?;
        let parts = vec![Linear { weight, bias: net.opt_vector("v.patch_embd.bias", net.width)? }];
        let table = net.linear("v.position_embd", net.width, Some((image_size / patch_size).pow(2)))?.weight;
        let x = net.ops.input(FEATURES, pixels);
        let residual =
            Some(net.ops.push(OpKind::Embed(Embed { index: Lookup::Position(0), ..Embed::new(table, 1.0) })));
        let x = net.ops.push(OpKind::Matmul(Matmul { x, norm: None, parts, glu: None, scale: 1.0, residual }));

        let heads = net.size("attention.head_count")?;
        let head_dim = (net.width / heads).next_multiple_of(multiple);
        ensure!(
            net.width % heads == 0 && head_dim <= KvLayer::MAX_HEAD_DIM,
            "{heads} heads do not suit a width of {}",
            net.width
        );
        let x = net.stack(x, |net, _, x| {
            let x = attention(net, x, heads, head_dim)?;
            feed_forward(net, x)
        })?;
        let x = net.layer_norm("v.post_ln", x)?;
        net.ops.expose(HIDDEN, x);
        let encoder = std::mem::take(&mut net.ops).finish();

        let stored = net.tensor("mm.input_projection.weight")?;
        let rows = stored.dims[0];
        let cols = net.width;
        let values = floats(stored, rows * cols)?;
        let transposed: Vec<f32> = (0..rows * cols).map(|index| values[index % cols * rows + index / cols]).collect();
        let weight = matrix(&net, "mm.input_projection", DType::F32, cols, &transposed)?;
        let x = net.ops.input(FEATURES, cols);
        let x = net.project(x, Some(net.rms("mm.soft_emb_norm", cols)?), vec![Linear { weight, bias: None }]);
        net.ops.expose(HIDDEN, x);
        Ok(Self { encoder, projection: net.ops.finish(), image_size, patch_size, pool, levels })
    }

    /// The patches along one side.
    fn side(&self) -> usize {
        self.image_size / self.patch_size
    }

    pub fn patches(&self) -> usize {
        self.side().pow(2)
    }

    /// The cells that an image takes in a prompt.
    pub fn tokens(&self) -> usize {
        (self.side() / self.pool).pow(2)
    }

    /// The encoder's input, `[patch][colour][y][x]`, from RGB pixels.
    pub fn cut(&self, pixels: &[u8]) -> Vec<f32> {
        let size = self.patch_size;
        let side = self.side();
        let value = |index: usize| {
            let patch = index / (3 * size * size);
            let colour = index / (size * size) % 3;
            let inside = index % (size * size);
            let y = patch / side * size + inside / size;
            let x = patch % side * size + inside % size;
            let (mean, deviation) = self.levels[colour];
            (f32::from(pixels[3 * (y * self.image_size + x) + colour]) / 255.0 - mean) / deviation
        };
        (0..pixels.len()).map(value).collect()
    }

    /// The projection's input, from the encoder's output.
    pub fn pool(&self, features: &[f32]) -> Vec<f32> {
        let width = self.encoder.output_width();
        let side = self.side();
        let pool = self.pool;
        let mut pooled = vec![0.0; self.tokens() * width];
        for (patch, features) in features.chunks(width).enumerate() {
            let token = patch / side / pool * (side / pool) + patch % side / pool;
            for (sum, x) in pooled[token * width..].iter_mut().zip(features) {
                *sum += x / (pool * pool) as f32;
            }
        }
        pooled
    }
}

/// A weight that the file does not hold in this form.
fn matrix(net: &Net, name: &str, dtype: DType, cols: usize, values: &[f32]) -> Result<Weight> {
    let mut bytes = Vec::new();
    quant::encode(dtype, values, &mut bytes)?;
    Ok(Weight { name: net.full_name(name), dtype, rows: values.len() / cols, cols, matrices: vec![bytes.into()] })
}

/// Follows each run of `from` values with zeros up to `to`.
fn pad(values: &[f32], from: usize, to: usize) -> Vec<f32> {
    values.chunks(from).flat_map(|run| run.iter().copied().chain(std::iter::repeat_n(0.0, to - from))).collect()
}

/// SigLIP's heads of 72 are padded with zeros to a size that the attention kernels take.
fn attention(net: &mut Net, x: View, heads: usize, head_dim: usize) -> Result<View> {
    let width = net.width;
    let own_dim = net.width / heads;
    let padded = heads * head_dim;
    let projection = |net: &Net, name: &str, run: usize, cols: usize| {
        let Linear { mut weight, bias } = net.linear(name, width, Some(width))?;
        if head_dim > own_dim {
            let values = pad(&net.vector(&format!("{name}.weight"), width * width)?, own_dim * run, head_dim * run);
            weight = matrix(net, name, DType::F16, cols, &values)?;
        }
        let bias = bias.map(|bias| if weight.rows == width { bias } else { pad(&bias, own_dim, head_dim).into() });
        Result::<_>::Ok(Linear { weight, bias })
    };
    let parts =
        ["attn_q", "attn_k", "attn_v"].iter().map(|name| projection(net, name, width, width)).collect::<Result<_>>()?;
    let normalised = net.layer_norm("ln1", x)?;
    let [q, k, v] = net.project(normalised, None, parts).split([padded; 3]);
    let keys = Store { k, v, k_norm: None, v_norm: None };
    let scale = (own_dim as f32).sqrt().recip();
    let op = SelfAttend { q, keys, q_norm: None, rope: rope::none(), head_dim, scale, reach: None };
    let mixed = net.ops.push(OpKind::SelfAttend(op));
    let parts = vec![projection(net, "attn_out", 1, padded)?];
    Ok(net.ops.push(OpKind::Matmul(Matmul { x: mixed, norm: None, parts, glu: None, scale: 1.0, residual: Some(x) })))
}

fn feed_forward(net: &mut Net, x: View) -> Result<View> {
    // Early files have the two names the wrong way round.
    let [up, down] =
        if net.linear("ffn_up", net.width, None).is_ok() { ["ffn_up", "ffn_down"] } else { ["ffn_down", "ffn_up"] };
    let normalised = net.layer_norm("ln2", x)?;
    let raised = net.project(normalised, None, vec![net.linear(up, net.width, None)?]);
    let hidden = net.activate(raised, Activation::Gelu);
    net.join(down, hidden, Join::to(x))
}
