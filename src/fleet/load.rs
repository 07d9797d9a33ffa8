//! From files to running engines: the one way in which the commands and the library load a model.

use std::path::PathBuf;
use std::sync::Arc;

use super::replicas;
use crate::engine::{Companions, DraftOptions, Engine, Source};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::placement::{DeviceChoice, Devices, Offload, Options};
use crate::text::Tokenizer;

/// What runs beside a model, where it runs, and in how much memory.
#[derive(Debug, Clone, Default)]
pub struct LoadPlan {
    pub projector: Option<PathBuf>,
    pub draft: Option<PathBuf>,
    pub drafts: DraftOptions,
    pub device: DeviceChoice,
    pub offload: Offload,
    pub threads: Option<usize>,
    pub options: Options,
}

/// Running engines, with the file that they came from.
pub struct LoadedModel {
    pub gguf: Gguf,
    pub model: Model,
    pub tokenizer: Arc<Tokenizer>,
    /// One for each replica.
    pub engines: Vec<Engine>,
}

pub fn load(gguf: Gguf, plan: &LoadPlan) -> Result<LoadedModel> {
    let projector = plan.projector.as_deref().map(Gguf::open).transpose()?;
    let model = if projector.is_some() { Model::with_images(&gguf)? } else { Model::new(&gguf)? };
    let open_draft = |path: &PathBuf| Gguf::open(path).and_then(|gguf| Ok((Model::new(&gguf)?, gguf)));
    let draft = plan.draft.as_ref().map(open_draft).transpose();
    let draft = draft.map_err(|error| error.during("cannot use the draft model"))?;
    let tokenizer = Arc::new(Tokenizer::from_gguf(&gguf)?);

    let target = Source { gguf: &gguf, model: &model };
    let companions = Companions {
        draft: draft.as_ref().map(|(model, gguf)| Source { gguf, model }),
        drafts: plan.drafts.clone(),
        projector: projector.as_ref(),
    };
    let start =
        |devices: &Devices, options: &Options| Engine::start(target, &companions, tokenizer.clone(), devices, options);
    let wanted = (&plan.device, plan.offload.clone(), plan.threads);
    let engines = replicas::start_each(wanted, &model.program, &plan.options, start)?;
    Ok(LoadedModel { gguf, model, tokenizer, engines })
}
