//! From files to running engines: the one way in which the commands and the library load a model.

use std::path::PathBuf;
use std::sync::Arc;

use super::drafts::{Draft, DraftSearch};
use super::replicas;
use crate::engine::{AdapterSet, Companions, DraftOptions, Engine, MAX_ADAPTERS, Source};
use crate::error::{Error, Result, ensure};
use crate::gguf::Gguf;
use crate::models::{Extras, Model, Pooling, TokenLimits, choose_rope_factors};
use crate::placement::budget::{Budget, Workload};
use crate::placement::{DeviceChoice, Devices, Offload, Options, Placement, budget};
use crate::text::Tokenizer;

/// What runs beside a model, where it runs, and in how much memory.
#[derive(Debug, Clone, Default)]
pub struct LoadPlan {
    pub projector: Option<PathBuf>,
    pub image_tokens: TokenLimits,
    pub draft: Option<PathBuf>,
    /// The draft head that the model's repository or folder has as a file of its own.
    pub head: Option<PathBuf>,
    pub drafts: DraftOptions,
    /// LoRA files, each with its first scale.
    pub adapters: Vec<(PathBuf, f32)>,
    /// As [`Extras`] has them.
    pub embeddings: bool,
    pub pooling: Option<Pooling>,
    pub device: DeviceChoice,
    pub offload: Offload,
    pub threads: Option<usize>,
    pub options: Options,
}

/// Running engines, with the file that they came from.
pub struct LoadedModel<E = Engine> {
    pub gguf: Gguf,
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
    /// One for each replica.
    pub engines: Vec<E>,
}

/// The models that are loaded already, as one that is being loaded sees them.
pub trait Neighbours {
    /// Unloads them until there is a place for one more, and it `fits` or is alone. `fits` takes the bytes that are to
    /// stay free on the main device.
    fn make_room(&self, fits: &dyn Fn(u64) -> Result<bool>) -> Result<()>;

    /// The part of the host's free memory that their pools have yet to fill.
    fn promised_host_bytes(&self) -> u64;

    /// The tokens that each sequence could have when this model was last loaded, if its conversations have been kept.
    fn earlier_context(&self) -> Option<usize>;
}

pub fn load(gguf: Gguf, plan: &LoadPlan) -> Result<LoadedModel> {
    load_among(gguf, plan, None)
}

/// Nothing is unloaded for files that cannot be used.
pub fn load_among(gguf: Gguf, plan: &LoadPlan, neighbours: Option<&dyn Neighbours>) -> Result<LoadedModel> {
    open_all(gguf, plan, |target, companions, tokenizer| start(target, companions, tokenizer, plan, neighbours))
}

/// How each replica would be loaded, of which only the files' headers and vectors are read.
pub fn preview(gguf: Gguf, plan: &LoadPlan) -> Result<(Budget, Placement)> {
    let preview_each = |target: Source, companions: &Companions, _: &Arc<Tokenizer>| {
        let other_bytes = projector_bytes(companions)?;
        let preview = |devices: &Devices, options: &Options| {
            let work = Workload { other_bytes, ..companions.workload(target.model, devices, 0) };
            let (budget, draft) = budget::plan(&work, devices, options)?;
            let beside = work.beside(draft.as_ref().map(|draft| &draft.limits));
            let placement = devices.place(work.demand(&budget.limits, &beside))?;
            Ok((budget, placement))
        };
        let wanted = (&plan.device, plan.offload.clone(), plan.threads);
        replicas::start_each(wanted, &target.model.program, &plan.options, 0, preview)
    };
    Ok(open_all(gguf, plan, preview_each)?.engines.swap_remove(0))
}

/// The projector is loaded first, on the main device.
fn projector_bytes(companions: &Companions) -> Result<u64> {
    let Some(file) = companions.projector else { return Ok(0) };
    Ok(file.embedded_tower()?.as_ref().unwrap_or(file).tensor_bytes())
}

/// Opens a model's companions, and calls `start` with them.
fn open_all<E>(
    mut gguf: Gguf,
    plan: &LoadPlan,
    start: impl Fn(Source, &Companions, &Arc<Tokenizer>) -> Result<Vec<E>>,
) -> Result<LoadedModel<E>> {
    if let Some(context) = plan.options.context {
        choose_rope_factors(&mut gguf, context / if plan.options.unified { 1 } else { plan.options.slots.max(1) })?;
    }
    let projector = plan.projector.as_deref().map(Gguf::open).transpose()?;
    ensure!(plan.adapters.len() <= MAX_ADAPTERS, "a model takes at most {MAX_ADAPTERS} adapters");
    let open_adapter = |(path, _): &(PathBuf, f32)| Ok((path.display().to_string(), Gguf::open(path)?));
    let adapters = plan.adapters.iter().map(open_adapter).collect::<Result<Vec<_>>>()?;
    let mut model = Model::with(
        &gguf,
        &Extras {
            images: projector.is_some(),
            embeddings: plan.embeddings,
            pooling: plan.pooling,
            adapters: &adapters,
        },
    )?;
    let tokenizer = Arc::new(Tokenizer::from_gguf(&gguf)?);
    let is_asked_for = plan.draft.is_some() || plan.drafts.named_model().is_some();
    let search = DraftSearch { options: &plan.drafts, target: &model, tokenizer: &tokenizer };
    let found = match &plan.draft {
        Some(path) => search.named(path).map(Some),
        None => search.own(plan.head.as_deref(), &gguf),
    };
    let pass_over = |error: &Error| tracing::warn!("the model runs without its draft head: {error}");
    let draft = if is_asked_for { found? } else { found.inspect_err(pass_over).unwrap_or_default() };
    let plain = model.program.clone();
    if let Some(Draft::Head(_, head)) = &draft {
        model.program = plain.with_taps(&head.traits.taps);
    }

    let mut companions = Companions {
        draft: draft.as_ref().map(|draft| draft.source(&gguf)),
        drafts: plan.drafts.clone(),
        projector: projector.as_ref(),
        image_tokens: plan.image_tokens,
        adapters: Arc::new(AdapterSet::new(adapters.iter().map(|(_, file)| file).zip(&plan.adapters))?),
    };
    let engines = match start(Source { gguf: &gguf, model: &model }, &companions, &tokenizer) {
        // The head may be what does not fit.
        Err(error) if draft.is_some() && !is_asked_for => {
            model.program = plain;
            companions.draft = None;
            let engines = start(Source { gguf: &gguf, model: &model }, &companions, &tokenizer)?;
            pass_over(&error);
            engines
        }
        started => started?,
    };
    Ok(LoadedModel { gguf, model, tokenizer, engines })
}

/// Makes room for each replica, and starts it.
fn start(
    target: Source,
    companions: &Companions,
    tokenizer: &Arc<Tokenizer>,
    plan: &LoadPlan,
    neighbours: Option<&dyn Neighbours>,
) -> Result<Vec<Engine>> {
    let model = target.model;
    let start =
        |devices: &Devices, options: &Options| Engine::start(target, companions, tokenizer.clone(), devices, options);
    let wanted = || (&plan.device, plan.offload.clone(), plan.threads);
    let promised = || neighbours.map_or(0, |neighbours| neighbours.promised_host_bytes());
    let mut options = plan.options.clone();
    if let Some(neighbours) = neighbours {
        let shares = if options.unified { 1 } else { options.slots };
        options.context = options.context.or(neighbours.earlier_context().map(|context| context * shares));
        let projector_bytes = projector_bytes(companions)?;
        neighbours.make_room(&|margin| {
            let has_room = |devices: &Devices, options: &Options| {
                let other_bytes = margin.saturating_add(projector_bytes);
                budget::has_room(&Workload { other_bytes, ..companions.workload(model, devices, 0) }, devices, options)
            };
            Ok(!replicas::start_each(wanted(), &model.program, &options, promised(), has_room)?.contains(&false))
        })?;
    }
    replicas::start_each(wanted(), &model.program, &options, promised(), start)
}
