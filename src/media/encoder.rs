//! Runs a projector's programs on an image.

use super::{Image, ImageReader};
use crate::backend::Device;
use crate::error::{Context, Result, ensure};
use crate::gguf::Gguf;
use crate::models::{Model, Projector, TokenLimits};
use crate::placement::Stateless;
use crate::program::{AXES, OpKind, Position};
use crate::storage::identity;
use crate::text::Tokenizer;

/// Rows that need not be in one step, windows or tokens, go about this many at a time.
const STEP_ROWS: usize = 1024;

pub struct Encoder {
    projector: Projector,
    tower: Vec<Stateless>,
    projection: Stateless,
}

impl Encoder {
    pub fn load(
        file: &Gguf,
        limits: TokenLimits,
        model: &Model,
        tokenizer: &Tokenizer,
        device: &dyn Device,
    ) -> Result<(Self, ImageReader)> {
        let projector = Projector::new(file, limits)?;
        let own = projector.projection.output_width();
        let wanted = model.media_width;
        ensure!(own == wanted, "it makes embeddings of width {own}, and the model takes {wanted}: use the model's own");
        let [start, end] = projector.delimiters.map(|text| {
            tokenizer.special(text).context(|| format!("the model has no {text} token: use its own projector"))
        });
        let has_axes = |kind: &OpKind| matches!(kind, OpKind::RopeStore(op) if op.rope.axes.is_some());
        let reader = ImageReader {
            geometry: projector.geometry.clone(),
            delimiters: [start?, end?],
            is_on_grid: model.program.ops.iter().any(|op| has_axes(&op.kind)),
            fingerprint: identity::fingerprint(file.embedded_tower()?.as_ref().unwrap_or(file), "clip"),
        };
        Ok((Self::new(projector, device)?, reader))
    }

    pub(super) fn new(projector: Projector, device: &dyn Device) -> Result<Self> {
        let geometry = &projector.geometry;
        let each = geometry.merge.pow(2);
        let patches = geometry.most_tokens() * each;
        let window = geometry.window.map_or(patches, |side| side.saturating_mul(side).saturating_mul(each));
        let mut tower = Vec::new();
        for stage in &projector.tower {
            let rows = if stage.is_windowed { patches.min(STEP_ROWS.max(window)) } else { patches };
            let spans = if stage.is_windowed { rows / each } else { 1 };
            let loaded = Stateless::load_for_spans(device, &stage.program, rows, spans);
            let tokens = geometry.most_tokens();
            tower.push(
                loaded.map_err(|error| {
                    error.during(format_args!("for images of {tokens} tokens (--image-max-tokens)"))
                })?,
            );
        }
        let projection = Stateless::load(device, &projector.projection, geometry.most_tokens().min(STEP_ROWS))?;
        Ok(Self { projector, tower, projection })
    }

    /// A row for each of the image's media tokens.
    pub fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        let Self { projector, tower, projection } = self;
        let windows = projector.geometry.windows(image.grid);
        let tokens = windows.concat();
        let (mut states, positions) = projector.patches(&image.pixels, image.grid, &tokens);
        let window_rows: Vec<usize> =
            windows.iter().map(|window| window.len() * projector.geometry.merge.pow(2)).collect();
        for (stage, loaded) in projector.tower.iter().zip(tower) {
            let spans = if stage.is_windowed { &window_rows[..] } else { &[positions.len()] };
            states = run_in_steps(loaded, &states, &positions, spans)?;
        }

        let mut in_reading_order: Vec<_> = tokens.iter().zip(states.chunks(states.len() / tokens.len())).collect();
        in_reading_order.sort_by_key(|&(token, _)| token);
        let mut embeddings = Vec::new();
        for run in in_reading_order.chunks(projection.max_rows) {
            let mut merged = Vec::new();
            for (_, states) in run {
                projector.merge(states, &mut merged);
            }
            embeddings.extend(run_in_steps(projection, &merged, &vec![[0; AXES]; run.len()], &[run.len()])?);
        }
        Ok(embeddings)
    }
}

/// `spans` are the numbers of consecutive rows that attend to each other. A step has as many as fit.
fn run_in_steps(
    loaded: &mut Stateless,
    features: &[f32],
    positions: &[Position],
    mut spans: &[usize],
) -> Result<Vec<f32>> {
    let mut results = Vec::new();
    let mut first = 0;
    while !spans.is_empty() {
        let mut count = 1;
        let mut rows = spans[0];
        while spans.get(count).is_some_and(|next| rows + next <= loaded.max_rows) {
            rows += spans[count];
            count += 1;
        }
        let own = features[first * loaded.width..][..rows * loaded.width].to_vec();
        results.extend_from_slice(&loaded.run_spans(own, &positions[first..first + rows], &spans[..count])?.to_host()?);
        first += rows;
        spans = &spans[count..];
    }
    Ok(results)
}
